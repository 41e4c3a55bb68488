"""The protocol of a store, whose defaults suit a view of other stores."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np

from rowlane._compile.native import Native
from rowlane._errors import ArgumentError, NoMemoryError
from rowlane._features.fitted import Features
from rowlane._features.output import Batch
from rowlane._features.ragged import Ragged
from rowlane._features.strings import as_stored, stored_names, strings_of
from rowlane._lazy import cached_property
from rowlane._records.container import damaged
from rowlane._records.layout import RECORDS, groups_of
from rowlane._stores import callback, cpu, digests
from rowlane._stores.outputs import Outputs
from rowlane._system.mapping import catch_bus_errors
from rowlane._system.memory import Array, address
from rowlane._types import ArrayOrTensor, Tensor, TorchDevice
from rowlane.trace import _recorder
from rowlane.trace._events import now
from rowlane.trace._spans import past_span

if TYPE_CHECKING:
    from rowlane._stores.heap import Heap
    from rowlane._stores.mapped import MappedSection
    from rowlane._stores.pieces import Mapped, Piece


Sides: TypeAlias = Mapping[tuple[str, int], range]
"""The hashes that rows have, by the feature and the seed of each split that chose them."""
NO_SIDES: Sides = types.MappingProxyType({})


class DeviceStore(Protocol):
    """A store's rows, unpacked by a GPU."""

    is_resident: bool
    """Then the records lie there, and `take` also accepts indices that do."""

    def take(self, indices: ArrayOrTensor) -> dict[str, Tensor | Ragged]:
        """Works on the current stream."""


class _Reading(NamedTuple):
    store: Store

    def __enter__(self) -> None:
        catch_bus_errors()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self.store.check()


class Store:
    """A kind gives `native`, or else `fill`. Indices are checked, contiguous and int64."""

    children: Sequence[Store] = ()
    """The stores that it reads from."""
    origin = "one of the packs"
    least_take_rows = 0
    """A take of fewer rows spends most of its time on messages."""
    sides: Sides = NO_SIDES
    is_split_by_position = False
    """Whether it was just packed from such a side of a dataset. Its file does not say so."""

    def __init__(self, features: Features, rows: int, nbytes: int, items: Mapping[str, int]):
        """`items` has about how many items each ragged feature holds in all."""
        self.strings = strings_of(features)
        """The ragged features that users get as Arrow arrays, with those arrays' types."""
        features = as_stored(features) if self.strings else features
        self.features, self.rows, self.nbytes, self.items = features, rows, nbytes, items
        sections = groups_of(features)
        groups = {group.feature: group for group in sections.pop(RECORDS)}
        self.heaps = {group.feature: name for name, (group,) in sections.items()}
        """The section of each ragged feature's items."""
        self.paddings = {name: one.padding for name, one in features.items() if one.padding}
        """The ragged features that users get as matrices. A take of these is one batch."""
        self.values = list((groups | {one.feature: one for (one,) in sections.values()}).values())
        """The type and shape of each feature's rows, or of its items if it is ragged."""
        lists = sum(items[one.feature] * one.row_bytes for (one,) in sections.values())
        self.list_bytes = lists // (rows or 1)
        self.row_bytes = max(1, sum(one.row_bytes for one in groups.values()) + self.list_bytes)
        self.record_bytes = self.row_bytes
        """What a row takes on average as it is stored. `row_bytes` is its unpacked size."""
        self._idle_outputs: list[Outputs] = []
        self._samples: dict[tuple[tuple[int, ...], int], dict[str, str]] = {}

    @property
    def native(self) -> Native | None:
        """`take(context, indices, count, outputs, fetch_time)`, which gives a status of `cpu`.

        `outputs` holds an address for each feature: of its array, or of a `cpu.LISTS`. Unless
        `fetch_time` is 0, the nanoseconds of fetching are added to the word there. A store that
        must wait in Python has none.
        """
        return None

    @property
    def take_by_address(self) -> Native:
        """What a view calls: `native`, or else a function like it that takes the GIL."""
        return self.native or callback.calling_back(self)

    def fill(self, indices: Array, outputs: Outputs) -> None:
        """Writes the rows at `indices`."""
        recorder, take = _recorder.active, self.take_by_address
        timed = 0 if recorder is None else address(fetch_time := np.zeros(1, np.int64))
        start = now()
        while (status := take(address(indices), len(indices), outputs.address, timed)) != cpu.DONE:
            self.remedy(status, outputs)
            start = now()
        if recorder is not None:
            past_span(recorder, "fetch", start, fetched := min(start + int(fetch_time[0]), now()))
            past_span(recorder, "unpack", fetched + 1, now())
            recorder.count("rows", len(indices))
            recorder.count("bytes", len(indices) * self.record_bytes)

    def _select(self, names: Sequence[str]) -> Store:
        """Some distinct features, in this order. A kind that can leave the rest unread does so."""
        from rowlane._stores.views.selected import Selected

        return Selected(self, names)

    def heap(self) -> Heap:
        """Of its one ragged feature. A kind that can read lengths, or parts of lists, gives it."""
        from rowlane._stores.heap import Heap, MeasuredSpans

        return Heap(MeasuredSpans(self))

    def expect(self, rows: int) -> None:
        """The host is about to unpack so many rows, for which it may pay to prepare."""
        for child in self.children:
            child.expect(rows)

    def check(self) -> None:
        """Raises if what has been read so far cannot be trusted."""
        for child in self.children:
            child.check()

    def check_every_file(self) -> None:
        """As a pass ends. Of many files, `check` may ask about only some at a time."""
        for child in self.children:
            child.check_every_file()

    def verify_wanted(self) -> None:
        """Verifies the blocks for which a take has given `cpu.UNCHECKED`."""
        for child in self.children:
            child.verify_wanted()

    @property
    def is_verified(self) -> bool:
        """Whether this process has read every block."""
        return all(child.is_verified for child in self.children)

    @property
    def containers(self) -> list[Mapped]:
        """The files that a shuffle needs in this host's page cache, once each."""
        return list(dict.fromkeys(one for child in self.children for one in child.containers))

    @property
    def reads_lists(self) -> bool:
        return bool(self.heaps) or any(child.reads_lists for child in self.children)

    @property
    def mapped_records(self) -> MappedSection | None:
        """If its rows are just these records, from which a view may unpack whole runs."""
        return None

    def record_pieces(self, ranges: Array) -> set[Piece]:
        """What to read ahead for some (start, stop) ranges of rows."""
        return set()

    def list_pieces(self, ranges: Array) -> set[Piece]:
        """What to read ahead for their lists, once the records are in memory."""
        return set()

    def on_device(self, device: TorchDevice) -> DeviceStore | None:
        """Without one, the host makes batches and copies them."""
        return None

    def copied_to(self, device: TorchDevice) -> DeviceStore:
        raise ArgumentError("only packs in this host's files can move. Give the Loader the device.")

    def close(self) -> None:
        """Its `Rows` were closed. Views and passes may still hold it."""

    @property
    def bounds(self) -> list[int]:
        """Where each part that was packed on its own begins, and then the number of rows."""
        return [0, self.rows]

    @property
    def file_starts(self) -> list[int]:
        """Where each pack or shard begins, as far as it knows."""
        return self.bounds[:-1]

    @property
    def most_string_bytes(self) -> int:
        """About the most that the strings of one row take, which may be far from their average."""
        return max((child.most_string_bytes for child in self.children), default=0)

    @property
    def checksum(self) -> str:
        """Equal for stores of equal bytes. Without one, ranks compare only samples."""
        return ""

    # No kind overrides the rest.

    def select(self, names: Sequence[str]) -> Store:
        names = stored_names(names, self.features)
        selected = self if names == list(self.features) else self._select(names)
        selected.is_split_by_position |= self.is_split_by_position
        return selected

    def take(self, indices: Array, into: Mapping[str, Array] = {}) -> Batch:
        """`into` has contiguous arrays for some features. Lists use theirs if it has room."""
        outputs = self._outputs(len(indices), into)
        with self.reading():
            self.fill(indices, outputs)
        batch = outputs.collect()
        self._idle_outputs.append(outputs)
        return batch

    def count_items(self, indices: Array) -> dict[str, int]:
        """What a native take that has no room asks for. A view may stop before it knows all."""
        outputs = self._outputs(len(indices), dict.fromkeys(self.heaps, np.empty(0, np.uint8)))
        take, arguments = self.take_by_address, (address(indices), len(indices), outputs.address, 0)
        with self.reading():
            while (status := take(*arguments)) not in (cpu.DONE, cpu.TOO_SMALL):
                self.remedy(status, outputs)
        counts, outputs.arrays, outputs.offsets = outputs.needed(), {}, {}
        self._idle_outputs.append(outputs)
        return counts

    def _outputs(self, rows: int, into: Mapping[str, Array]) -> Outputs:
        try:
            outputs = self._idle_outputs.pop()
        except IndexError:
            outputs = Outputs(self)
        outputs.allocate(rows, into)
        return outputs

    def remedy(self, status: int, outputs: Outputs) -> None:
        """Does what a native take needs before it is called again, or raises its error."""
        if status == cpu.RAISED:
            raise callback.raised()
        self.check()  # garbage could ask for any amount of memory
        if status == cpu.UNCHECKED:
            self.verify_wanted()
        elif status == cpu.TOO_SMALL:
            outputs.grow()
        elif status == cpu.OUTSIDE:
            raise damaged(self.origin, f"{outputs.outside()} lies outside its heap")
        else:
            raise NoMemoryError("there is no memory to take these rows. Take fewer at a time.")

    def reading(self) -> _Reading:
        """A block that ends in a `check`, whose error comes before any that garbage has caused."""
        return _Reading(self)

    @cached_property
    def content_digest(self) -> str:
        """Equal for equal rows. It reads them all."""
        return digests.of_bytes(*(one.encode() for _, one in sorted(digests.of_all(self).items())))

    def sample_digests(self, bounds: tuple[int, ...], run_rows: int) -> dict[str, str]:
        if (known := self._samples.get((bounds, run_rows))) is None:
            known = self._samples[bounds, run_rows] = digests.of_sample(self, bounds, run_rows)
        return known
