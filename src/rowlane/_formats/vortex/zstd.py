"""Strings in zstd frames. Only the frames with a wanted row are decompressed, on idle threads."""

from __future__ import annotations

import ctypes
import itertools
import threading
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rowlane._decode.columns import Planned, bitmap, checked_text, positions
from rowlane._decode.lifting import Lifter
from rowlane._decode.plan import DamagedError
from rowlane._decode.run import ChunkPlan, RowNumbers, evaluate
from rowlane._formats.vortex.cpu import strings as cpu
from rowlane._formats.vortex.cpu.compressed import Frame
from rowlane._formats.vortex.cpu.nodes import Outline
from rowlane._queue.parallel import map_parts
from rowlane._system.memory import frozen
from rowlane._system.recycling import pooled
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    from zstandard import ZstdDecompressor

_local = threading.local()


class Frames(Planned):
    """They hold the strings that are not null."""

    def __init__(self, kind: pa.DataType, outline: Outline, lift: Lifter) -> None:
        super().__init__(kind, outline.length)
        shared, *frames = (Frame(outline.data, number) for number in range(outline.size + 1))
        self._dictionary = ctypes.string_at(shared.data, shared.size)
        self._frames = [pa.foreign_buffer(one.data, one.size, lift.memory) for one in frames]
        self._sizes = [one.decoded_size for one in frames]
        self._firsts = [0, *(one.stop for one in frames)]
        self._valid = lift.maybe(outline.valid)

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        strings, present = frozen(positions(rows)), np.ones(len(rows), bool)
        if self._valid is not None and len(rows):
            flags = evaluate([ChunkPlan(0, self._valid)], range(rows[-1] + 1), bool)
            present = flags[rows.start :] if isinstance(rows, range) else flags[rows]
            wanted, strings = strings, np.empty(len(rows), np.int64)
            cpu.count_before(flags, wanted, strings)
            strings = frozen(strings)
        cuts = strings.searchsorted(self._firsts).tolist()
        if present[cuts[-1] :].any():
            raise DamagedError("its zstd frames hold fewer strings than it has rows")
        needed = [
            n for n, ends in enumerate(itertools.pairwise(cuts)) if present[slice(*ends)].any()
        ]
        starts = list(itertools.accumulate((self._sizes[n] for n in needed), initial=cpu.OVERRUN))
        if starts[-1] > cpu.MAX_BYTES:
            raise DamagedError("the strings of one batch exceed 2 GiB")
        data = pa.allocate_buffer(starts[-1] + cpu.OVERRUN)
        memory = memoryview(data).cast("B")
        memory[starts[-1] :] = bytes(cpu.OVERRUN)

        def unzip(place: int) -> None:
            self._unzip(needed[place], memory[starts[place] : starts[place + 1]])

        map_parts(unzip, range(len(needed)))
        frames = np.array([(self._sizes[n], *self._firsts[n : n + 2]) for n in needed], np.int64)
        offsets = pooled((len(rows) + 1,), np.dtype(np.int32))
        found = cpu.split_strings(frames.reshape(-1, 3), strings, present, offsets, data.address)
        if found == cpu.MISFIT:
            raise DamagedError("a string runs past the end of its zstd frame")
        data = data.slice(0, offsets[-1])
        if 2 * data.size < starts[-1]:  # so that a few strings do not keep room for all
            data = pa.py_buffer(data.to_pybytes())
        buffers = [None if self._valid is None else bitmap(present), pa.py_buffer(offsets), data]
        array = pa.Array.from_buffers(self.type, len(rows), buffers)
        return array if found == cpu.ASCII else checked_text(array)

    def _unzip(self, number: int, out: memoryview) -> None:
        with stage("decompress", lambda: {"codec": "zstd", "frame": number, "bytes": len(out)}):
            reader = _decompressor(self._dictionary).stream_reader(memoryview(self._frames[number]))
            if reader.readinto(out) != len(out):
                raise DamagedError("a zstd frame is shorter than it claims")


def _decompressor(dictionary: bytes | None) -> ZstdDecompressor:
    import zstandard

    if dictionary:
        return zstandard.ZstdDecompressor(zstandard.ZstdCompressionDict(dictionary))
    if not hasattr(_local, "decompressor"):
        _local.decompressor = zstandard.ZstdDecompressor()
    return _local.decompressor
