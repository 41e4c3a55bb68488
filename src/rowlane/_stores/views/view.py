"""What all views have in common."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rowlane._compile.native import Native
from rowlane._errors import ArgumentError
from rowlane._features.fitted import Features, definitions_json
from rowlane._features.kinds.base import Feature
from rowlane._features.kinds.viewed import Viewed
from rowlane._features.output import Batch
from rowlane._lazy import cached_property
from rowlane._stores import digests
from rowlane._stores.store import DeviceStore, Sides, Store
from rowlane._stores.views import cpu
from rowlane._system.memory import Array, address
from rowlane._types import ArrayOrTensor, TorchDevice

if TYPE_CHECKING:
    from rowlane._stores.pieces import Piece
    from rowlane._stores.views.device import DeviceView


class View(Store):
    """A kind gives `arguments` and `compose`. The rest is optional."""

    def __init__(
        self,
        features: Mapping[str, Feature],
        rows: int,
        items: Mapping[str, int],
        reads: Sequence[tuple[Store, float]],
    ) -> None:
        """`reads` has each child, with about how many of its rows go into one of the view's."""
        self.children, self._reads = [child for child, _ in reads], reads
        in_files = sum(one.nbytes for one in self.containers)
        nbytes = in_files or max(child.nbytes for child in self.children)
        super().__init__(Features(features), rows, nbytes, items)
        self.sides = {key: one for child in self.children for key, one in child.sides.items()}
        self.record_bytes = round(sum(child.record_bytes * each for child, each in reads))
        self.least_take_rows = max(int(one.least_take_rows / max(each, 1)) for one, each in reads)

    @property
    def arguments(self) -> tuple[object, ...]:
        """Of its class, which make it again. They are its pickle and its checksum."""
        raise NotImplementedError

    def compose(self, *takes: Native) -> Native:
        """Its native take, from one for each child."""
        raise NotImplementedError

    def child_ranges(self, ranges: Array) -> Sequence[Array]:
        """For each child, the (start, stop) ranges that are worth reading ahead for these."""
        return [ranges[:0] for _ in self.children]

    def take_on_device(self, there: DeviceView, indices: ArrayOrTensor) -> Batch:
        """From `there.children`. Unless a kind gives this, the host makes batches."""
        raise NotImplementedError

    @property
    def native(self) -> Native | None:
        takes = [child.native for child in self.children]
        return None if None in takes else self.take_by_address

    @cached_property
    def take_by_address(self) -> Native:
        return self.compose(*(child.take_by_address for child in self.children))

    def expect(self, rows: int) -> None:
        for child, each in self._reads:
            child.expect(math.ceil(rows * each))

    def record_pieces(self, ranges: Array) -> set[Piece]:
        pairs = zip(self.children, self.child_ranges(ranges), strict=True)
        return set().union(*(child.record_pieces(own) for child, own in pairs if len(own)))

    def list_pieces(self, ranges: Array) -> set[Piece]:
        pairs = zip(self.children, self.child_ranges(ranges), strict=True)
        return set().union(*(child.list_pieces(own) for child, own in pairs if len(own)))

    def on_device(self, device: TorchDevice) -> DeviceStore | None:
        if type(self).take_on_device is View.take_on_device:
            return None
        children = [there for child in self.children if (there := child.on_device(device))]
        return self._over(children, device) if len(children) == len(self.children) else None

    def copied_to(self, device: TorchDevice) -> DeviceStore:
        if type(self).take_on_device is View.take_on_device:
            return super().copied_to(device)
        return self._over([child.copied_to(device) for child in self.children], device)

    def _over(self, children: list[DeviceStore], device: TorchDevice) -> DeviceStore:
        from rowlane._stores.views.device import DeviceView

        return DeviceView(self, children, device)

    @cached_property
    def checksum(self) -> str:
        return checksum_of((type(self).__name__, *self.arguments))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.arguments


def checksum_of(argument: object) -> str:
    if isinstance(argument, np.ndarray):
        return digests.of_bytes(np.ascontiguousarray(argument))
    if isinstance(argument, Features):
        return definitions_json(argument)
    if isinstance(argument, dict):
        argument = list(argument.items())
    if isinstance(argument, tuple | list):
        return digests.of_bytes(*(checksum_of(one).encode() for one in argument))
    return argument.checksum if hasattr(argument, "checksum") else repr(argument)


def with_axes(
    view: str, store: Store, axes: tuple[int, ...], *, has_lists: bool = False
) -> dict[str, Feature]:
    """The features of a view that puts several of the store's rows into one."""
    for name in store.heaps:
        other = (
            "" if name in store.strings else ", or first pad it to a length with padded(length=...)"
        )
        raise ArgumentError(
            f"{view} would add an axis to {name!r}, whose rows differ in length. Leave it out "
            f"with select{other}."
        )
    return {name: Viewed(one, view, name, axes, has_lists) for name, one in store.features.items()}


def in_tiles(take: Native, store: Store, rows: int) -> Native:
    """The take of a store without lists, called for so many rows at a time."""
    outputs = np.array([(one.row_bytes, False) for one in store.values], cpu.OUTPUT)
    words = take.function, take.context, address(outputs), len(outputs), rows
    return Native(cpu.take_in_tiles, np.array([words], cpu.TILES), take, outputs)


def common_sides(stores: Sequence[Store]) -> Sides:
    first, *others = (one.sides for one in stores)
    return {key: own for key, own in first.items() if all(one.get(key) == own for one in others)}


def row_table(numbers: Array, count: int) -> Array:
    """Numbers up to `count`, as kernels read them: uint32 where that holds them, or int64."""
    return np.ascontiguousarray(numbers, np.uint32 if count < 2**32 else np.int64)
