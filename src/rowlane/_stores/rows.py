"""Packed rows, as users hold them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self, cast

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, RowIndexError
from rowlane._features.fitted import Features
from rowlane._features.output import Batch, Output, Outputs, are_arrays, filled, show_matrices
from rowlane._features.ragged import Ragged
from rowlane._features.strings import as_shown, show_strings
from rowlane._queue import Steps, run_parts
from rowlane._records.container import Container
from rowlane._stores.device.strings import for_device
from rowlane._stores.joined_lists import JoinedLists
from rowlane._stores.pack import PackStore, open_container
from rowlane._stores.store import DeviceStore, Store
from rowlane._stores.views.expanded import as_stored, expanded
from rowlane._stores.views.groups import groups
from rowlane._stores.views.join import Missing, join
from rowlane._stores.views.key_table import KeyTable
from rowlane._stores.views.lengths import lengths
from rowlane._stores.views.moved import Moved
from rowlane._stores.views.padded import padded
from rowlane._stores.views.selected import checked_names
from rowlane._stores.views.sequences import sequences
from rowlane._stores.views.split import split
from rowlane._stores.views.subset import subset
from rowlane._stores.views.view import with_axes
from rowlane._stores.views.widened import for_numpy
from rowlane._stores.views.windows import windows
from rowlane._system.files import local_path
from rowlane._system.memory import Array
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import index_array, resolve_device, row_indices
from rowlane._types import ArrayOrTensor, Device, Indices, PathName, TorchDevice

PART_BYTES = 2 << 20  # of output; less is not worth waking a thread for


def open_pack(path: PathName) -> PackedRows:
    return PackedRows(open_container(local_path(path, "rl.open_packed")))


class Rows:
    """Rows in fixed-width records, to be taken in any order, as `Dataset.pack` gives them.

    `rows[i]` is one row, as NumPy values without the row axis. So they are also a map-style
    dataset for torch's `DataLoader`, and can be pickled.

    Example:
        >>> rows = rl.open({"x": [7, 8, 9]}).pack(["x"])
        >>> len(rows), rows[-1]
        (3, {'x': np.int64(9)})
    """

    _closes_store = True

    def __init__(self, store: Store) -> None:
        self._open_store: Store | None = store
        self._numpy_store: Store | None = for_numpy(store)
        self._count, self._nbytes = store.rows, store.nbytes
        self._features = as_shown(store.features) if store.strings else store.features
        self._device_stores: dict[TorchDevice, DeviceStore | None] = {}
        self._key_tables: dict[str, KeyTable] = {}

    @property
    def _store(self) -> Store:
        if (store := self._open_store) is None:
            raise ArgumentError("the rows are closed")
        return store

    def _store_for(self, device: TorchDevice | None) -> Store:
        """That of the batches which users get there."""
        return (self._numpy_store if device is None else None) or self._store

    @property
    def _as_base(self) -> Store:
        """For a view, which is to use the copies that `to` has made."""
        copies = {key: one for key, one in self._device_stores.items() if one and one.is_resident}
        return Moved(self._store, copies) if copies else self._store

    @property
    def features(self) -> Features:
        """The fitted features, with which to pack or read other data alike.

        Example:
            >>> rows.features["x"].size
            10
        """
        return self._features

    @property
    def nbytes(self) -> int:
        """The size of the whole pack.

        Example:
            >>> rows.nbytes < 10_000
            True
        """
        return self._nbytes

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<rowlane rows: {self._count:,} of {list(self._features)}, {self._nbytes:,} bytes>"

    def take(
        self,
        indices: Indices,
        *,
        out: Mapping[str, ArrayOrTensor | Ragged] | None = None,
        device: Device | None = None,
    ) -> Batch:
        """The rows at `indices`, as a dict by feature.

        Args:
            indices: In any order and with any repeats. Negative ones count from the end. Each
                feature comes as `[*indices.shape, ...]`.
            out: Arrays or tensors for some features, which are filled in place.
            device: None gives NumPy arrays, and any other gives tensors there.

        Example:
            >>> rows.take([2, 0, 0])
            {'x': array([9, 7, 7])}
        """
        if (array := index_array(indices)).ndim != 1:
            return self._take_shaped(array, out, device)
        store, rows = self._store, row_indices(array, self._count)
        device, features = resolve_device(device), self._features
        if self._numpy_store is not store and are_arrays(out):
            store = self._store_for(device)
            features = as_shown(store.features)
        for name in store.paddings:
            if isinstance(out, Mapping) and out.get(name) is not None:
                raise ArgumentError(f"out needs a width for {name!r}. Give padded a length.")
        if (there := self._on_device(device)) is not None:
            with store.reading():
                batch = filled(self._features, len(rows), out, lambda: there.take(rows))
            return show_matrices(batch, store.paddings)
        output = Output(features, len(rows), out, device)
        step = max(1, PART_BYTES // store.row_bytes)
        parts: dict[int, Batch] = {start: {} for start in range(0, len(rows) or 1, step)}

        def fill(start: int) -> Steps:
            into = {name: array[start : start + step] for name, array in output.arrays.items()}
            parts[start] = store.take(rows[start : start + step], into | lists.room_for(start))
            yield step

        _ = store.native  # compiled on this thread, where Ctrl-C can end it
        store.expect(len(rows))
        lists = JoinedLists(store, rows, step)
        run_parts(fill, list(parts), label="Taking rows", total=len(rows))
        return output.finish(show_matrices(lists.of(list(parts.values())), store.paddings))

    def _take_shaped(self, indices: Array, out: Outputs | None, device: Device | None) -> Batch:
        shape, places = indices.shape, out or {}
        if not shape and (out is not None or self._store.heaps):
            raise ArgumentTypeError("take needs a list of indices here. For one row, use rows[i].")
        features = with_axes(f"take with indices of shape {shape}", self._store, shape[1:])

        def make() -> Batch:
            flat = {name: _flat(one, len(shape)) for name, one in places.items() if one is not None}
            batch = self.take(indices.reshape(-1), out=flat, device=device)
            return {name: one.reshape((*shape, *one.shape[1:])) for name, one in batch.items()}

        return filled(features, shape[0] if shape else 1, out, make)

    def select(self, names: str | Iterable[str]) -> Rows:
        """A view of some features. The others are not unpacked.

        Args:
            names: In the order that batches are to have.

        Example:
            >>> rl.open({"x": [7, 8], "y": [1, 2]}).pack(["x", "y"]).select(["y"]).take([1])
            {'y': array([2])}
        """
        return view(self._as_base.select(checked_names(names, self._features)))

    def subset(self, rows: Indices | slice | Sequence[bool] | ArrayOrTensor) -> Rows:
        """A view of some rows.

        Args:
            rows: Indices, in any order and with any repeats; a slice; or a bool for each row.

        Example:
            >>> rows.subset(slice(1, None)).take([0, 1])
            {'x': array([8, 9])}
        """
        return view(subset(self._as_base, rows))

    def split(
        self, fractions: Iterable[float], *, by: str | None = None, seed: int = 0
    ) -> tuple[Rows, ...]:
        """Disjoint views, with the rows that `Dataset.split` would put on each side.

        Args:
            fractions: About what share of the rows each gets. They add up to 1.
            by: An integer feature, or a vocabulary. Rows with an equal value stay together.
            seed: Another one gives other sides.

        Example:
            >>> folds = rows.split([0.2] * 5, by="x")
            >>> len(rl.concat(folds[1:])) + len(folds[0])
            3
        """
        return tuple(map(view, split(self._as_base, fractions, by, seed)))

    def find(self, key: str, values: Indices | int, *, missing: int | None = None) -> ArrayOrTensor:
        """The numbers of the rows that hold some values. The first call for a key indexes it.

        Args:
            key: An integer feature in which no value repeats.
            values: Of any shape, which the result has too. A tensor gives a tensor.
            missing: The number for a value that no row holds, which is otherwise an error.

        Example:
            >>> rows.find("x", [9, 7, 5], missing=-1)
            array([ 2,  0, -1])
        """
        return self._key_table(key, "find").find(values, missing)

    def _key_table(self, key: str, caller: str) -> KeyTable:
        try:
            return self._key_tables[key]
        except (KeyError, TypeError):
            pass  # an error in making it has nothing to do with this one
        table = self._key_tables[key] = KeyTable(self._store, key, caller)
        return table

    def join(
        self,
        items: Rows,
        on: str,
        *,
        key: str | None = None,
        prefix: str = "",
        missing: Missing = None,
    ) -> Rows:
        """A view that adds the features of the other rows to which each row points.

        Args:
            items: The other rows.
            on: An integer feature of these. A stacked or ragged one gives features of its shape.
            key: The feature of `items` to match, which is not added. Without one, `on` holds row
                numbers, and a negative one is absent.
            prefix: Goes before the added features' names.
            missing: What an absent row gives, or a dict of that by feature. Its lists are empty.
                Without it, an absent row is an error.

        Example:
            >>> prices = rl.open({"id": [9, 7], "price": [0.5, 2.0]}).pack(["id", "price"])
            >>> rows.join(prices, on="x", key="id", missing=0).take([0, 1, 2])
            {'x': array([7, 8, 9]), 'price': array([2. , 0. , 0.5])}
        """
        if not isinstance(items, Rows):
            raise ArgumentTypeError(
                f"join takes rows from dataset.pack(features), not a {type(items).__name__}"
            )
        table = None if key is None else items._key_table(key, "join")
        return view(join(self._as_base, items._as_base, on, table, prefix, missing))

    def groups(self, by: str) -> Rows:
        """A view with a row for each distinct value, in order of first appearance.

        Args:
            by: An integer feature. Every other becomes ragged, with its rows in stored order.

        Example:
            >>> clicks = rl.open({"user": [5, 3, 5], "item": [7, 8, 9]}).pack(["user", "item"])
            >>> clicks.groups("user")[0]
            {'user': np.int64(5), 'item': array([7, 9])}
        """
        return view(groups(self._as_base, by))

    def windows(self, length: int, *, stride: int = 1, within: str | None = None) -> Rows:
        """A view in which each row is consecutive rows, as `[length, ...]`.

        Args:
            length: The rows in a window. Only whole ones are given.
            stride: The rows from the start of one to that of the next.
            within: An integer feature. No window spans two runs of its values, and each run's
                first window starts at its first row.

        Example:
            >>> rows.windows(2).take([0, 1])["x"].tolist()
            [[7, 8], [8, 9]]
        """
        return view(windows(self._as_base, length, stride, within))

    def lengths(self, name: str) -> Array:
        """The number of items in each row, as int64. A pack's items are not read for it.

        Args:
            name: A ragged feature, or text or binary, whose bytes it counts. After `padded`, it
                gives the lengths from before.

        Example:
            >>> documents = rl.open({"tokens": [[5, 6, 7], [], [8]]}).pack(["tokens"])
            >>> documents.lengths("tokens")
            array([3, 0, 1])
        """
        return lengths(self._store, name)

    def padded(
        self,
        *,
        pad: Mapping[str, float] | None = None,
        length: int | None = None,
        multiple_of: int = 1,
        side: Literal["left", "right"] = "right",
        mask: str | None = None,
    ) -> Rows:
        """A view in which every ragged feature is a `[rows, width]` matrix. Nothing is ever cut.

        Args:
            pad: The padding, by feature. It is 0 for the others.
            length: The width. By default, that of the longest row in each batch or `take`.
            multiple_of: Rounds that longest row's width up.
            side: Where the padding goes.
            mask: The name of an added bool feature, which is true on items. All ragged features
                then need equal lengths.

        Example:
            >>> documents = rl.open({"tokens": [[5, 6, 7], [], [8]]}).pack(["tokens"])
            >>> documents.padded(pad={"tokens": -1}).take([2, 0])["tokens"].tolist()
            [[8, -1, -1], [5, 6, 7]]
        """
        return view(padded(self._as_base, pad, length, multiple_of, side, mask))

    def sequences(
        self,
        length: int,
        *,
        mode: Literal["concat", "best_fit"] = "concat",
        pad: Mapping[str, float] | None = None,
        blank_first: str | Iterable[str] = (),
        seed: int | None = None,
    ) -> Rows:
        """A view that packs ragged features of equal lengths into rows of `[length]`.

        It adds int64 `position_ids`, which restart at each piece of a row, and `segment_ids`,
        which count the pieces of each sequence from 1. Padding has 0 in both.

        Args:
            length: The items of a sequence.
            mode: "concat" lays rows end to end. "best_fit" cuts only rows longer than `length`,
                and puts each piece, longest first, into the fullest sequence that has room.
            pad: The padding, by feature. It is 0 for the others.
            blank_first: Features that take their `pad` value at the first item of each piece, as
                labels must that a model shifts.
            seed: Shuffles the rows first. The layout is the same in every epoch.

        Example:
            >>> documents = rl.open({"tokens": [[5, 6, 7], [], [8, 9]]}).pack(["tokens"])
            >>> batch = documents.sequences(4).take([0, 1])
            >>> batch["tokens"].tolist(), batch["segment_ids"].tolist()
            ([[5, 6, 7, 8], [9, 0, 0, 0]], [[1, 1, 1, 2], [1, 0, 0, 0]])
        """
        return view(sequences(self._as_base, length, mode, pad, blank_first, seed))

    def to(self, device: Device) -> Self:
        """The same rows, with a copy of their records in a GPU's memory, still packed.

        Args:
            device: Batches for it are then made there. For any other, and for NumPy, they still
                come from the host, which is also all that a pickle keeps.

        Example:
            >>> rows.to("cpu").take([1], device="cpu")  # or "cuda"
            {'x': tensor([8])}
        """
        if (device := resolve_device(device)) is None:
            raise ArgumentTypeError("rows.to takes a device, such as 'cuda', and not None")
        store, moved = self._store, object.__new__(type(self))
        Rows.__init__(moved, store)
        moved._closes_store = self._closes_store
        if runs_triton(device):
            known = self._device_stores.get(device)
            with store.reading():
                is_there = known is not None and known.is_resident
                moved._device_stores[device] = (
                    known if is_there else for_device(store, lambda own: own.copied_to(device))
                )
        return moved

    def _on_device(self, device: TorchDevice | None) -> DeviceStore | None:
        """None if batches for this resolved device are unpacked on the CPU."""
        if runs_triton(device) and device not in self._device_stores:
            self._device_stores[device] = for_device(self._store, lambda own: own.on_device(device))
        return self._device_stores.get(device)

    def __getitem__(self, index: int) -> Batch:
        try:
            number = operator.index(index)
        except TypeError:
            raise ArgumentTypeError(
                f"rows[i] takes one integer, not {index!r}. Use take."
            ) from None
        store, count = self._store_for(None), self._count
        if not -count <= number < count:
            raise RowIndexError(f"index {number} is out of range for {count} rows")
        batch = store.take(np.array([number % count]))
        _as_python(batch, store)
        return {
            name: values.values if isinstance(values, Ragged) else values[0]
            for name, values in batch.items()
        }

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """torch's DataLoader calls this, to take a batch's rows at once."""
        store = self._store_for(None)
        arrays = store.take(rows := row_indices(indices, self._count))
        store.expect(len(rows))
        _as_python(arrays, store)
        show_matrices(arrays, store.paddings)
        columns = [
            np.split(values.values, values.offsets[1:-1]) if isinstance(values, Ragged) else values
            for values in arrays.values()
        ]
        return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=False)]

    def close(self) -> None:
        """Lets go of the file, as the end of a `with` block does.

        Batches stay valid, and a pass that is under way still finishes. Sharded rows end it
        instead, and serve the other ranks until all have closed.

        Example:
            >>> rows.close()
        """
        store, self._open_store, self._device_stores = self._open_store, None, {}
        self._key_tables, self._numpy_store = {}, None
        if store is not None and self._closes_store:
            store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Rows], tuple[object, ...]]:
        return Rows, (self._store,)


def view(store: Store) -> Rows:
    """Rows that leave the store open, since it may be that of other rows."""
    rows = Rows(store)
    rows._closes_store = False
    return rows


class PackedRows(Rows):
    """The rows of one pack."""

    def __init__(self, container: Container, features: Features | None = None) -> None:
        super().__init__(expanded(PackStore(container, features)))

    @property
    def _pack(self) -> PackStore:
        return cast(PackStore, as_stored([self._store])[0])


def _flat(values: ArrayOrTensor, axes: int) -> ArrayOrTensor:
    """With its first axes as one. It is a view if it can be."""
    return values.reshape((math.prod(values.shape[:axes]), *values.shape[axes:]))


def _as_python(batch: Batch, store: Store) -> None:
    """Makes lists of `str`, `bytes` and None of its strings."""
    if store.strings:
        show_strings(batch, store.strings)
        batch |= {name: batch[name].to_pylist() for name in store.strings}
