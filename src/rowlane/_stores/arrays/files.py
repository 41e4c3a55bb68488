"""The mapped files of rows in place, and the watch over them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowlane._errors import FileError, file_error
from rowlane._formats.identity import Stamp, fits_stamp, is_as_stamped
from rowlane._formats.source_file import changed_since_opening
from rowlane._records.container import BLOCK_BYTES
from rowlane._system.mapping import MappedFiles, ask_for_huge_pages
from rowlane._system.watch import CANARY_BYTES, Watch, canaries_at

SECONDS_A_FILE = 50e-6


class Shard(NamedTuple):
    """A local file, as it was when it was opened."""

    path: str
    name: str
    stamp: Stamp
    rows: int
    canary_stop: int
    """Where some bytes end that are likely to differ in any other version of it."""

    def is_unchanged(self) -> bool:
        return is_as_stamped(self.path, self.stamp)


class ShardFiles:
    """They hold no descriptors, so they are watched by their paths."""

    def __init__(self, shards: Sequence[Shard], nbytes: int) -> None:
        """`nbytes` of them hold the rows."""
        self.shards, self.nbytes, sizes = shards, nbytes, [one.stamp.size for one in shards]
        try:
            self._mapped = mapped = MappedFiles(sizes)
        except OSError as error:
            raise file_error("map", shards[0].name, error, "Use dataset.pack(names).") from error
        self.bytes = mapped.bytes
        self.extents = np.stack([mapped.starts, sizes], 1).astype(np.int64)
        expected = b"".join([*map(self._map, range(len(shards))), mapped.expected_canary])
        ask_for_huge_pages(self.bytes)
        stops = self.extents[:, 0] + [one.canary_stop for one in shards]
        canaries = canaries_at(np.append(stops - CANARY_BYTES, mapped.canary), expected)
        paths = [one.path for one in shards]
        self._watch = Watch(paths, canaries, lambda at: shards[at].is_unchanged(), SECONDS_A_FILE)
        self._failure, self._read_bytes = "", 0

    def _map(self, number: int) -> bytes:
        """Returns its canary."""
        shard = self.shards[number]
        try:
            descriptor = os.open(shard.path, os.O_RDONLY)
            try:
                canary = os.pread(descriptor, CANARY_BYTES, shard.canary_stop - CANARY_BYTES)
                if fits_stamp(os.fstat(descriptor), shard.stamp):
                    self._mapped.map(number, descriptor)
                    return canary
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise file_error("map", shard.name, error) from error
        raise changed_since_opening(shard.name)

    def check_unchanged(self, *, of_all: bool = False) -> None:
        if failure := self._failure or self._look(of_all):
            self._failure = failure
            raise FileError(
                f"{failure} while its rows were in use. Open the files again. Give new shards new "
                "names, or use dataset.pack(names), whose rows are a copy."
            )

    def _look(self, of_all: bool) -> str:
        if (doubted := self._watch.doubted(of_all=of_all)) is None:
            doubted = [at for at, one in enumerate(self.shards) if not one.is_unchanged()]
            if not doubted:  # a writer's own mapping need not set the time
                others = ", or a file beside it," * (len(self.shards) > 1)
                return f"{self.shards[0].name!r}{others} changed or became unreadable"
        return f"{self.shards[doubted[0]].name!r} changed or vanished" if doubted else ""

    def verify_block(self, extent: int, block: int) -> None:
        """They have no checksums, so it only notes that one more was read ahead."""
        self._read_bytes += BLOCK_BYTES

    @property
    def were_read(self) -> bool:
        return self._read_bytes >= self.nbytes

    def __reduce__(self) -> tuple[object, ...]:
        return ShardFiles, (self.shards, self.nbytes)
