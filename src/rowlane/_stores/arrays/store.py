"""The store of `Dataset.in_place`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rowlane._compile.native import Native
from rowlane._features.fitted import Features
from rowlane._lazy import cached_property
from rowlane._stores import digests, pieces
from rowlane._stores.arrays import cpu
from rowlane._stores.arrays.files import ShardFiles
from rowlane._stores.store import DeviceStore, Store
from rowlane._system.mapping import TooManyFilesError
from rowlane._system.memory import Array, address
from rowlane._types import TorchDevice

GUESSES_A_SHARD = 8
CHECKED_BYTES = 64


class ArrayStore(Store):
    def __init__(
        self,
        features: Features,
        files: ShardFiles,
        places: Mapping[str, Array],
        joins: Sequence[int] = (),
    ) -> None:
        """Each feature has a `RowsInFile` for each shard, which must lie within it.

        `joins` are the rows at which others were concatenated.
        """
        self.files, self._places, self._joins = files, places, joins
        self._firsts = np.cumsum([0, *(one.rows for one in files.shards)])
        super().__init__(features, int(self._firsts[-1]), files.nbytes, {})

    def _arrays(self, name: str) -> Array:
        arrays = np.empty(len(self.files.shards), cpu.ARRAY)
        offsets, strides, are_swapped = self._places[name].T
        arrays["origin"] = self.files.extents[:, 0] + offsets - self._firsts[:-1] * strides
        arrays["stride"], arrays["is_swapped"] = strides, are_swapped
        return arrays

    @cached_property
    def native(self) -> Native:
        stops, each = self._firsts[1:], [self._arrays(one.feature) for one in self.values]
        bits = (self.rows // (GUESSES_A_SHARD * len(stops))).bit_length()
        guesses = stops.searchsorted(np.arange(0, self.rows, 1 << bits), "right")
        described = [
            (address(arrays), one.row_bytes, one.item_size, arrays["is_swapped"].any())
            for arrays, one in zip(each, self.values, strict=True)
        ]
        columns = np.array(described, cpu.COLUMN)
        plan = address(stops), address(guesses), bits, address(columns), len(columns)
        kept = stops, guesses, columns, each, self.files
        return Native(cpu.take, np.array([plan], cpu.PLAN), *kept)

    def _select(self, names: Sequence[str]) -> Store:
        features = Features({name: self.features[name] for name in names})
        places = {name: self._places[name] for name in names}
        return ArrayStore(features, self.files, places, self._joins)

    def check(self) -> None:
        self.files.check_unchanged()

    def check_every_file(self) -> None:
        self.files.check_unchanged(of_all=True)

    @property
    def bounds(self) -> list[int]:
        return [0, *self._joins, self.rows]

    @property
    def file_starts(self) -> list[int]:
        return list(self._firsts[:-1].tolist())

    @cached_property
    def checksum(self) -> str:
        """Of a few bytes amid every shard, so that ranks notice shards which a sample misses."""
        rows = np.diff(self._firsts)
        starts, parts = self.files.extents[:, 0] - address(self.files.bytes), [rows]
        with self.reading():
            for one in self.values if self.rows else ():
                offsets, strides, _ = self._places[one.feature].T
                size = min(one.row_bytes, CHECKED_BYTES)
                middles = starts + offsets + rows // 2 * strides + (one.row_bytes - size) // 2
                parts.append(self.files.bytes[middles[rows > 0, None] + np.arange(size)])
        return digests.of_bytes(*parts)

    @property
    def is_verified(self) -> bool:
        return self.files.were_read

    @property
    def containers(self) -> list[pieces.Mapped]:
        return [self.files]

    def record_pieces(self, ranges: Array) -> set[pieces.Piece]:
        shards, starts, stops = pieces.cut(self._firsts, ranges)
        starts, stops = starts - self._firsts[shards], stops - self._firsts[shards]
        found = set[pieces.Piece]()
        for one in self.values:
            offsets, strides, _ = self._places[one.feature][shards].T
            low, high = offsets + starts * strides, offsets + (stops - 1) * strides + one.row_bytes
            found |= pieces.covering(self.files.extents[shards, 0], low, high)
        return found

    def on_device(self, device: TorchDevice) -> DeviceStore:
        from rowlane._stores.arrays.device import StagedArrays

        return StagedArrays(self, device)

    def copied_to(self, device: TorchDevice) -> DeviceStore:
        from rowlane._stores.arrays.device import ResidentArrays

        return ResidentArrays(self, device)

    def __reduce__(self) -> tuple[object, ...]:
        return ArrayStore, (self.features, self.files, self._places, self._joins)


def joined(stores: Sequence[ArrayStore], features: Features) -> ArrayStore | None:
    """It maps the files again, so that they share one take and one watch. None without room."""
    shards = [shard for one in stores for shard in one.files.shards]
    try:
        files = ShardFiles(shards, sum(one.rows * one.row_bytes for one in stores))
    except TooManyFilesError:
        return None
    places = {name: np.concatenate([one._places[name] for one in stores]) for name in features}
    sizes = np.concatenate([np.diff(one.bounds) for one in stores])
    return ArrayStore(features, files, places, sizes.cumsum()[:-1].tolist())
