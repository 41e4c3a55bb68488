"""Has the kernel plan some chunks in one call, and supplies what it cannot."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._decode.columns import Dictionary, Planned
from rowlane._decode.cpu_plan import Arena, NoRoomError
from rowlane._decode.lifting import Lifter
from rowlane._decode.plan import DamagedError
from rowlane._decode.run import FAILED_STEP, KernelTables
from rowlane._formats.source_file import SourceFile
from rowlane._formats.vortex.cpu.layouts import NO_DICTIONARY, Chunk
from rowlane._formats.vortex.cpu.nodes import NUMBERS, EncodingError, Walk
from rowlane._formats.vortex.cpu.segments import Job, plan_chunks, rule_numbers
from rowlane._formats.vortex.fetch import Fetched
from rowlane._formats.vortex.foreign import ForeignSegment
from rowlane._formats.vortex.kinds import BASIC_KINDS, VortexType
from rowlane._formats.vortex.outlines import ColumnMaker, following
from rowlane._formats.vortex.unsupported import UnsupportedError
from rowlane._system.memory import address
from rowlane.trace._spans import stage

ARENA_BYTES = 4096  # a chunk, at first


class Field(NamedTuple):
    """What some chunks hold: a column, or a field that is stored apart."""

    column: str
    kind: VortexType


class Source:
    """What planning needs to know of a file."""

    def __init__(self, file: SourceFile, ids: tuple[str, ...], fields: list[Field]) -> None:
        self.file, self.ids, self.fields = file, ids, fields
        self.rules = np.frombuffer(rule_numbers(ids), np.uint8)
        self.stored_bytes = self.planned_bytes = 0
        """Of the chunks that were planned so far, as they were read and with their plans."""

    @property
    def growth(self) -> float:
        return self.planned_bytes / self.stored_bytes if self.stored_bytes else 1.0


class ChunkGroup:
    """Chunks that were planned together, and share their memory."""

    def __init__(
        self, source: Source, fetched: Fetched, dictionaries: Mapping[int, ChunkGroup]
    ) -> None:
        """`dictionaries` has the group of each dictionary that the chunks refer to."""
        self.numbers: list[int] = fetched.chunks["number"].tolist()
        self.unsupported: dict[int, str] = {}
        """The chunks that only vortex-data can decode, and what in them we do not know."""
        self.on_host: set[str] = set()
        """What decodes the encodings that the fused pass does not, in words."""
        self.memory: list[object] = [fetched.memory]
        self.size = fetched.size
        self._source, self._chunks = source, fetched.chunks
        self._jobs = np.zeros(len(self.numbers), Job.dtype)
        self._jobs["segment"] = fetched.addresses
        self._columns: dict[int, Planned] = {}
        self._shared: dict[int, Dictionary] = {}
        """The dictionaries that are not numbers, by the address of their outlines."""
        with stage("plan", lambda: {"chunks": len(self.numbers)}):
            if dictionaries:
                self._refer_to(dictionaries)
            arena = self._plan()
            while not self._decompress_all():  # so that no table needs what was left out
                arena = self._plan()
            self._finish(arena)
        source.planned_bytes += self.size
        source.stored_bytes += fetched.size
        self.handles: list[int] = self._jobs["handle"].tolist()
        """For each chunk, the address of its `Piece` or `Text`, or 0 if it holds neither."""

    def column(self, number: int) -> Planned:
        if number in self.unsupported:
            raise UnsupportedError(self.unsupported[number])
        if number not in self._columns:
            self._make_column(self.numbers.index(number))
        return self._columns[number]

    def _job(self, place: int) -> Job:
        return Job(address(self._jobs), place)

    def _field(self, place: int) -> Field:
        return self._source.fields[self._chunks["field"][place]]

    @contextlib.contextmanager
    def _blaming(self, place: int) -> Iterator[None]:
        """Notes what is unsupported in a chunk, and words what is damage."""
        with self._source.file.reading(self._field(place).column):
            try:
                yield
            except UnsupportedError as error:
                self._leave_out(place, str(error))

    def _leave_out(self, place: int, reason: str) -> None:
        self.unsupported[self.numbers[place]] = reason
        self._jobs[place] = 0

    def _refer_to(self, dictionaries: Mapping[int, ChunkGroup]) -> None:
        outlines = {NO_DICTIONARY: 0}
        for group in set(dictionaries.values()):
            self.memory.append(group.memory)
            self._shared |= group._shared
            outlines.update(zip(group.numbers, group._jobs["outline"].tolist(), strict=True))
        wanted = self._chunks["dictionary"].tolist()
        self._jobs["dictionary"] = list(map(outlines.__getitem__, wanted))
        for values, group in dictionaries.items():
            if (reason := group.unsupported.get(values)) is not None:
                for place in np.flatnonzero(self._chunks["dictionary"] == values).tolist():
                    self._leave_out(place, reason)

    def _plan(self) -> Arena:
        size, source = ARENA_BYTES * len(self.numbers), self._source
        while True:
            memory = np.empty(size, np.uint8)
            arena = Arena.new(free=address(memory), end=address(memory) + size)
            walk = Walk.new(
                arena=arena.address,
                basic_kinds=address(BASIC_KINDS),
                rules=address(source.rules),
                id_count=len(source.ids),
            )
            try:
                self._run_kernel(walk)
            except NoRoomError:
                size *= 4
                continue
            self.memory += memory, arena
            self.size += size + walk.held_bytes
            return arena

    def _run_kernel(self, walk: Walk) -> None:
        first, count = 0, len(self.numbers)
        while first < count:
            try:
                plan_chunks(walk.address, address(self._chunks), address(self._jobs), first, count)
                return
            except (UnsupportedError, DamagedError) as error:
                first = walk.job
                with self._blaming(first):
                    raise self._in_words(error, walk) from None
                first += 1

    def _in_words(self, error: Exception, walk: Walk) -> Exception:
        node, name, kind = walk.node, "", None
        if node:
            name, kind = self._source.ids[node.id], self._field(walk.job).kind.named_by(node.kind)
        words = str(error).format(walk.cited, walk.also_cited, id=name, type=kind and kind.arrow)
        return type(error)(f"{name} {words}" if isinstance(error, EncodingError) else words)

    def _decompress_all(self) -> bool:
        known = len(self.unsupported)
        for place in self._jobs["compressed"].nonzero()[0].tolist():
            with self._blaming(place):
                self._decompress(place)
        return len(self.unsupported) == known

    def _finish(self, arena: Arena) -> None:
        """Fills the tables, and makes the columns of dictionaries and of nested values."""
        jobs, tables = self._jobs, KernelTables(arena)
        self.memory.append(tables.values)
        if not tables.fill(arena.table_count):
            counts = enumerate(jobs["table_count"].tolist())
            with self._blaming(next(place for place, count in counts if not tables.fill(count))):
                raise DamagedError(FAILED_STEP)
        is_dictionary = self._chunks["start"] == self._chunks["stop"]
        for place in ((jobs["handle"] == 0) | is_dictionary).nonzero()[0].tolist():
            if (outline := self._job(place).outline) and outline.form != NUMBERS:
                with self._blaming(place):
                    self._make_column(place)

    def _decompress(self, place: int) -> None:
        job, kind, ids = self._job(place), self._field(place).kind, self._source.ids
        segment = ForeignSegment(job.segment, int(self._chunks["size"][place]), ids)
        for wanted in following(job.compressed):
            stored = pa.from_numpy_dtype(kind.named_by(wanted.node.kind).dtype)
            self.memory.append(data := segment.numbers(wanted.node, stored))
            wanted.values.data = data.address
            self.on_host.add(f"vortex-data, for {ids[wanted.node.id]}")

    def _make_column(self, place: int) -> None:
        field, outline, number = self._field(place), self._job(place).outline, self.numbers[place]
        maker = ColumnMaker(Lifter(self.memory), self._shared)
        self._columns[number] = made = maker.column(outline, field.kind)
        self.on_host |= maker.on_host
        chunk = Chunk(address(self._chunks), place)
        if chunk.start == chunk.stop:
            self._shared[outline.address] = Dictionary(made)
