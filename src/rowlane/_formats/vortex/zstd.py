"""Strings in zstd frames. Only the frames with a wanted row are decompressed, on idle threads."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from rowlane._decode.columns import TEXTS, Planned, bitmap, checked_text, positions
from rowlane._decode.plan import DamagedError
from rowlane._decode.run import Piece, Rows, evaluate
from rowlane._formats.vortex import cpu, foreign
from rowlane._formats.vortex.planner import Rule, Site
from rowlane._formats.vortex.wire import UnsupportedError
from rowlane._native.memory import Array
from rowlane._queue.mapping import map_parts
from rowlane.trace._spans import stage

MAX_FRAME_BYTES = 2**31 - 1
_BEST_RATIO = 1 << 15  # four bytes for a block of 128 KiB


class _Frames(Planned):
    """They hold the strings that are not null."""

    def __init__(self, site: Site) -> None:
        super().__init__(site.kind.arrow, site.length)
        metadata, buffers = site.metadata(), site.node.buffers()
        described = metadata.messages(2)
        if len(buffers) != len(described) + bool(metadata[1]):
            raise site.fault("has more frames than it describes, or fewer")
        self._dictionary = buffers[0].to_pybytes() if metadata[1] else None
        self._frames, self._sizes = buffers[bool(metadata[1]) :], [one[1] for one in described]
        for frame, one in zip(self._frames, described, strict=True):
            if not cpu.PREFIX * one[2] <= one[1] <= min(_BEST_RATIO * frame.size, MAX_FRAME_BYTES):
                raise site.fault(f"has a frame of {frame.size:,} bytes that claims {one[1]:,}")
            if one[1] and not one[2]:
                raise UnsupportedError("zstd frames without a count")
        self._firsts = np.cumsum([0, *(one[2] for one in described)])
        self._valid = site.valid(0)
        site.context.values.spend(site.length)
        site.context.on_host.add("zstd, by frame")

    def to_arrow(self, rows: Rows, encoded: bool = False) -> pa.Array:
        strings, present = positions(rows), None
        if self._valid is not None and len(rows):
            flags = evaluate([Piece(0, self._valid)], range(rows[-1] + 1), bool)
            present = flags[strings]
            strings = (flags.cumsum() - 1)[strings[present]]
        if len(strings) and strings[-1] >= self._firsts[-1]:
            raise DamagedError("its zstd frames hold fewer strings than it has rows")
        cuts = strings.searchsorted(self._firsts)
        numbers = np.flatnonzero(np.diff(cuts)).tolist()

        def read_frame(number: int) -> tuple[Array, Array]:
            wanted = strings[cuts[number] : cuts[number + 1]] - self._firsts[number]
            return _split(self._decompressed(number), wanted)

        pieces = map_parts(read_frame, numbers)
        starts = np.cumsum([0, *(len(data) for _, data in pieces)])
        if starts[-1] > MAX_FRAME_BYTES:
            raise DamagedError("the strings of one batch exceed 2 GiB")
        shifted = (ends + start for (ends, _), start in zip(pieces, starts.tolist(), strict=False))
        offsets = np.concatenate([np.zeros(1, np.int32), *shifted])
        if present is not None:
            offsets = offsets[np.append(0, present.cumsum())]
        data = pa.allocate_buffer(starts[-1])
        np.concatenate([np.empty(0, np.uint8), *(one for _, one in pieces)], out=_bytes(data))
        buffers = [None if present is None else bitmap(present), pa.py_buffer(offsets), data]
        return checked_text(pa.Array.from_buffers(self.type, len(rows), buffers))

    def _decompressed(self, number: int) -> Array:
        import zstandard

        frame, size = self._frames[number], self._sizes[number]
        with stage("decompress", lambda: {"codec": "zstd", "frame": number, "bytes": size}):
            known = self._dictionary and zstandard.ZstdCompressionDict(self._dictionary)
            out = _bytes(pa.allocate_buffer(size))  # Arrow's pool has pages that are mapped already
            reader = zstandard.ZstdDecompressor(known or None).stream_reader(memoryview(frame))
            if reader.readinto(out.data) != size:
                raise DamagedError("a zstd frame is shorter than it claims")
            return out


def _bytes(buffer: pa.Buffer) -> Array:
    return np.frombuffer(buffer, np.uint8)


def _split(frame: Array, wanted: Array) -> tuple[Array, Array]:
    ends, out = (
        np.empty(len(wanted), np.int32),
        _bytes(pa.allocate_buffer(len(frame) + cpu.OVERRUN)),
    )
    if (size := cpu.split_strings(frame, wanted, ends, out)) < 0:
        raise DamagedError("a string runs past the end of its zstd frame")
    return ends, out[:size]


def _zstd(site: Site) -> Planned:
    return _Frames(site) if site.kind.arrow in TEXTS else foreign.zstd_numbers(site)


RULES: dict[str, Rule] = {"vortex.zstd": _zstd}
