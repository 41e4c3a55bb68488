"""Records to arrays: compiles the unpack for the layouts of some packs, and calls it."""

from __future__ import annotations

from collections.abc import Sequence

from rowlane._compile.vector import VectorShape, host_shape
from rowlane._records.alike import with_equal_counts
from rowlane._records.directory import PackDirectory
from rowlane._records.generator import Generator
from rowlane._records.layout import Record
from rowlane._records.tables import Tables
from rowlane._system.memory import Array, address
from rowlane.trace._spans import stage


class Unpacker:
    """Compiled code for one pack's record, or for those of the packs that begin at `firsts`.

    The caller has checked every index and span. With `by_address`, indices and starts count bytes
    from `records`.
    """

    def __init__(
        self,
        *records: Record,
        firsts: Array | None = None,
        lists: bool = False,
        by_address: bool = False,
        shape: VectorShape | None = None,
    ) -> None:
        records = tuple(with_equal_counts(records))
        self._tables = Tables(*records)
        self._tables_address = address(self._tables.bytes)
        sizes = [record.size for record in records]
        self._packs = (
            PackDirectory(firsts, sizes) if firsts is not None and len(records) > 1 else None
        )
        generator = Generator(records, self._tables, self._packs, shape or host_shape(), by_address)
        with stage("compile"):
            self._program, *self._called = generator.lists() if lists else generator.rows()

    def place(self, addresses: Sequence[int]) -> int:
        """What to pass as `records`, given where each pack's lie. Call it once."""
        return addresses[0] if self._packs is None else self._packs.place(addresses)

    @property
    def entry(self) -> tuple[int, int]:
        """For a kernel that calls `take` itself: the code's address, and the tables'."""
        return self._program.address, self._tables_address

    def take(self, records: int, indices: Array, outputs: Array, *, timed: bool = False) -> int:
        """Unpacks the records at `indices`. `outputs` holds each group's address.

        If `timed`, returns the nanoseconds that went to fetching.
        """
        arguments = address(indices), len(indices), address(outputs), timed
        return self._program.call(records, self._tables_address, *arguments)

    def take_lists(self, records: int, spans: Array, offsets: Array, out: Array) -> None:
        """Unpacks each (start, length) run of records to its offset in `out`."""
        arguments = address(spans), len(spans), address(offsets), address(out)
        self._program.call(records, self._tables_address, *arguments)
