"""Columns of strings, of which a kernel makes just the rows that are asked for."""

from __future__ import annotations

import array
import bisect
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowlane._decode.columns import Planned, bitmap
from rowlane._decode.cpu_plan import NoRoomError
from rowlane._decode.plan import DamagedError
from rowlane._decode.run import RowNumbers
from rowlane._formats.vortex.cpu.strings import FRAMES, OVERRUN, Strings, Text, make_strings
from rowlane._system import zstd
from rowlane._system.memory import Array, address
from rowlane._system.recycling import pooled
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import past_span

MAX_BYTES = 2**31 - 1
CUT_BYTES = 4 << 20  # of strings that are made in one call; they stay in the L3 cache
_BYTE, _OFFSET = np.dtype(np.uint8), np.dtype(np.int32)


class Texts(Planned):
    """Chunks end to end. Those that hold none of the rows to be asked for may be missing."""

    def __init__(
        self,
        kind: pa.DataType,
        length: int,
        starts: Sequence[int],
        texts: Sequence[int],
        memory: object,
    ) -> None:
        """`texts` are the addresses of records, which `memory` keeps alive."""
        super().__init__(kind, length)
        self._starts, self._texts, self._memory = starts, list(map(Text, texts)), memory
        self._rooms = [text.room for text in self._texts]

    def _shares(self, rows: RowNumbers) -> list[tuple[int, int, int]]:
        """The number of each chunk with any of the rows, and where among them its own lie."""
        if len(rows) == 0:
            return []
        low, high = (bisect.bisect(self._starts, row) for row in (rows[0], rows[-1]))
        later = self._starts[low:high]
        if isinstance(rows, range):
            cuts = [start - rows.start for start in later]
        else:
            cuts = rows.searchsorted(later).tolist()
        shares = zip(range(low - 1, high), [0, *cuts], [*cuts, len(rows)], strict=True)
        return [share for share in shares if share[1] < share[2]]

    def cuts(self, rows: RowNumbers) -> list[slice]:
        cuts, start, room = [], 0, 0
        for number, _, stop in self._shares(rows):
            room += self._rooms[number]
            if room >= CUT_BYTES or stop == len(rows):
                cuts.append(slice(start, stop))
                start, room = stop, 0
        return cuts

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        present, offsets = np.empty(len(rows), bool), pooled((len(rows) + 1,), _OFFSET)
        strings = Strings.new(present=address(present), offsets=address(offsets))
        if isinstance(rows, range):
            strings.first = rows.start
        else:
            strings.picks = address(rows := np.ascontiguousarray(rows, np.int64))
        began, data = now(), self._fill(strings, self._shares(rows))
        if (recorder := _recorder.active) is not None:
            past_span(recorder, "decompress", began, now(), rows=len(rows), frames=strings.frames)
        # So that a few strings do not keep room for all.
        text = (
            data[: offsets[-1]] if 2 * int(offsets[-1]) > len(data) else _copy(data[: offsets[-1]])
        )
        buffers = [None if present.all() else bitmap(present), *map(pa.py_buffer, (offsets, text))]
        made = pa.Array.from_buffers(self.type, len(rows), buffers)
        if strings.has_high_bytes and self.type == pa.string():
            made.validate(full=True)
        return made

    def _fill(self, strings: Strings, shares: list[tuple[int, int, int]]) -> Array:
        words, room = array.array("q"), OVERRUN
        for number, first, stop in shares:
            words.extend((self._texts[number].address, self._starts[number], first, stop))
            room += self._rooms[number]
        if any(self._texts[number].form == FRAMES for number, _, _ in shares):
            own = zstd.decompressor()
            strings.decompress, strings.decompressor = own.with_dictionary, own.context
        while True:
            room = min(room, MAX_BYTES)
            data = pooled((room + OVERRUN,), _BYTE)
            strings.out, strings.room = address(data), room
            try:
                make_strings(strings.address, words.buffer_info()[0], len(shares))
                return data
            except NoRoomError:
                if room == MAX_BYTES:
                    raise DamagedError("the strings of one batch exceed 2 GiB") from None
                room *= 4


def _copy(data: Array) -> Array:
    copy = pooled(data.shape, _BYTE)
    copy[:] = data
    return copy
