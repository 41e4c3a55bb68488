"""Runs the page loop over some leaves: gives it memory, and shares them out between threads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rowlane._compile.native import Native
from rowlane._decode.plan import DamagedError
from rowlane._formats.parquet.calls import Source, calling, failure, share_out
from rowlane._formats.parquet.cpu import loop, records
from rowlane._formats.parquet.memory import Regions, allocate, padded
from rowlane._formats.parquet.shapes import Leaf, as_records
from rowlane._queue import Steps, run_parts
from rowlane._queue.parallel import idle_threads
from rowlane._system.memory import ALIGNMENT, Array, address

BYTES_A_CALL = 64 << 20  # so that Ctrl-C need not wait long
BYTES_A_THREAD = 1 << 18  # fewer take less time than waking one
MOST_OFFSET = 2**31 - 1


@dataclasses.dataclass(slots=True)
class Output:
    """Some rows of a leaf, as `records.OUTPUT` describes them. Places are bytes of `block`."""

    leaf: Leaf
    rows: range
    is_coded: bool
    size: int
    room: int
    text_room: int
    block: pa.Buffer = None
    values: int = 0
    valid: int = 0
    offsets: int = 0
    row_levels: int = 0
    text: pa.Buffer = None
    items: int = 0
    nulls: int = 0
    text_size: int = 0

    def place(self, start: int) -> int:
        """Lays its buffers out from one place on, and gives the next."""
        self.values = start + ALIGNMENT
        self.valid = self.values + padded(self.room * self.size)
        self.offsets = self.valid + (padded(self.room) if self.leaf.value_level else 0)
        if not self.leaf.is_nested:
            return self.offsets
        self.row_levels = self.offsets + padded(4 * len(self.rows))
        return self.row_levels + padded(len(self.rows))

    def record(self, base: int) -> tuple[int, ...]:
        return (
            *(self.rows.start, self.rows.stop),
            *(self.is_coded, self.size, self.room, base + self.values, base + self.valid),
            *(0 if self.text is None else self.text.address, self.text_room),
            *(base + self.offsets, base + self.row_levels),
        )

    def view(self, place: int, count: int, dtype: str | np.dtype) -> Array:
        return np.frombuffer(self.block, dtype, count, place)

    def grow_items(self) -> None:
        if self.room >= MOST_OFFSET:
            raise DamagedError("its lists hold more items than one batch can")
        old = dataclasses.replace(self)
        self.room = min(2 * self.room + records.PIECE, MOST_OFFSET)
        self.block = pa.py_buffer(allocate(self.place(0)))
        for source, target, size in (
            (old.values - 8, self.values - 8, 8 + old.room * old.size),
            (old.valid, self.valid, old.room),
            (old.offsets, self.offsets, 4 * len(self.rows)),
            (old.row_levels, self.row_levels, len(self.rows)),
        ):
            self.view(target, size, "u1")[:] = old.view(source, size, "u1")

    def grow_text(self) -> None:
        if self.size == 4 and self.text_room >= MOST_OFFSET:
            raise DamagedError("the strings of one batch exceed 2 GiB")
        old = np.frombuffer(self.text, np.uint8, self.text_room)
        self.allocate_text(2 * self.text_room + records.PIECE)
        np.frombuffer(self.text, np.uint8, len(old))[:] = old

    def allocate_text(self, room: int) -> None:
        self.text_room = min(room, MOST_OFFSET) if self.size == 4 else room
        self.text = pa.py_buffer(allocate(self.text_room))


class Cursors:
    """A place in each of some leaves, which only moves on."""

    def __init__(
        self, source: Source, leaves: Sequence[Leaf], indexes: Array, *, in_dictionaries: bool
    ) -> None:
        self._source, self._cursors = source, np.zeros(len(leaves), records.CURSOR)
        self._page_rooms = indexes[
            "dictionary_page_room" if in_dictionaries else "page_room"
        ].tolist()
        self._most_stored = int(indexes["most_stored"].max(initial=0))
        self._pages = Regions(self._page_rooms)
        self._cursors["leaf"], self._cursors["index"] = as_records(leaves), indexes
        self._cursors["buffer"] = self._pages.addresses
        self._cursors["reads_dictionaries"] = in_dictionaries

    def decode(self, outputs: Sequence[Output]) -> None:
        """Fills an output for each leaf. Their rooms are guesses."""
        used, costs = 0, []
        for output, page_room in zip(outputs, self._page_rooms, strict=True):
            used = output.place(used)
            if output.leaf.form == records.TEXT and not output.is_coded:
                output.allocate_text(output.text_room)
            costs.append(output.room * output.size + output.text_room + page_room)
        memory = allocate(used, in_huge_pages=True)
        block, base = pa.py_buffer(memory), address(memory)
        for output in outputs:
            output.block = block
        self._cursors["output"] = [output.record(base) for output in outputs]

        def decode_leaves(share: slice) -> Steps:
            with calling(self._source, self._most_stored) as worker:
                decode = Native(loop.decode, worker)
                while status := decode(address(self._cursors), share.start, share.stop):
                    output = outputs[number := worker["cursor"][0]]
                    self._make_room(status, output)
                    self._cursors["output"][number] = output.record(output.block.address)
            yield 1

        total = sum(costs)
        count = max(total // BYTES_A_CALL + 1, min(total // BYTES_A_THREAD, 1 + 5 * idle_threads()))
        run_parts(decode_leaves, share_out(costs, count), label=None)
        counts = (self._cursors[name].tolist() for name in ("items", "nulls", "text_size"))
        for output, items, nulls, text_size in zip(outputs, *counts, strict=True):
            output.items, output.nulls, output.text_size = items, nulls, text_size

    def _make_room(self, status: int, output: Output) -> None:
        with self._source.file.reading(output.leaf.column):
            if status == records.NEEDS_ITEM_ROOM:
                output.grow_items()
            elif status == records.NEEDS_TEXT_ROOM:
                output.grow_text()
            else:
                raise failure(status)
