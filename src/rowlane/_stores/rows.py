"""Packed rows, as users hold them."""

from __future__ import annotations

import operator
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from rowlane._errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    FileError,
    FormatError,
    file_error,
)
from rowlane._features.fitted import Features
from rowlane._features.output import Batch, Output, filled, output_device
from rowlane._features.ragged import Ragged
from rowlane._queue import Steps, run_parts
from rowlane._records.container import Container
from rowlane._records.layout import FieldGroup
from rowlane._stores.store import HostStore, MappedStore, Store
from rowlane._system.files import local_path, write_at
from rowlane._system.memory import Array, address
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import resolve_device, row_indices

PART_BYTES = 2 << 20  # of output; less is not worth waking a thread for

Held = TypeVar("Held", bound=Store)


def open_packed(path: str | os.PathLike[str]) -> PackedRows:
    """Maps a file that `Dataset.pack` wrote. Each block's checksum is checked at its first use."""
    where = local_path(path, "rl.open_packed")
    try:
        if where.exists() and not where.is_file():
            raise FormatError(f"{str(where)!r} is not a file, so it is not a pack")
        with where.open("rb") as file:
            return PackedRows(Container(file.fileno(), where))
    except Error:
        raise
    except OSError as error:
        raise file_error("open the pack", path, error) from error


class Rows(Generic[Held]):
    """Rows in fixed-width records, to be taken in any order. Also a torch map-style dataset."""

    def __init__(self, store: Held) -> None:
        self._open_store: Held | None = store
        self._count, self._features, self._nbytes = store.rows, store.features, store.nbytes
        self._sources: dict[Any, Any] = {}
        """What unpacks these rows on each GPU."""

    @property
    def _store(self) -> Held:
        if (store := self._open_store) is None:
            raise ArgumentError("the rows are closed")
        return store

    @property
    def features(self) -> Features:
        """The fitted features, with which to pack or read other data alike."""
        return self._features

    @property
    def nbytes(self) -> int:
        """The size of the whole pack."""
        return self._nbytes

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<rowlane rows: {self._count:,} of {list(self._features)}, {self._nbytes:,} bytes>"

    def take(
        self, indices: Any, *, out: Mapping[str, Any] | None = None, device: Any = None
    ) -> Batch:
        """The rows at `indices`, in any order and with any repeats. `out` is filled in place."""
        store, rows = self._store, row_indices(indices, self._count)
        device = output_device(self._features, device)
        if (source := self._source_for(device)) is not None:
            with store.reading():
                return filled(self._features, len(rows), out, lambda: source.take(rows))
        output = Output(self._features, len(rows), out, device)
        spans = {name: np.empty((len(rows), 2), np.int64) for name in store.heaps}
        targets, step = output.arrays | spans, max(1, PART_BYTES // store.row_bytes)

        def fill(start: int) -> Steps:
            def place(group: FieldGroup, count: int) -> tuple[Array, int]:
                part = targets[group.feature][start : start + count]
                return part, address(part)

            store.take_records(rows[start : start + step], place)
            yield step

        with store.reading():
            run_parts(fill, range(0, len(rows), step), label="Taking rows", total=len(rows))
            return output.finish({name: store.take_lists(name, spans[name]) for name in spans})

    def to(self, device: Any) -> Rows[Held]:
        """The same rows, with a copy of their records in a GPU's memory, still packed.

        Batches for that device are then made there. For any other, and for NumPy, they still come
        from the host, which is also all that a pickle keeps.
        """
        if (device := resolve_device(device)) is None:
            raise ArgumentTypeError("rows.to takes a device, such as 'cuda', and not None")
        store, moved = self._store, object.__new__(type(self))
        vars(moved).update(vars(self), _sources={})
        if runs_triton(device):
            from rowlane._stores.device.resident import ResidentRows

            if not isinstance(store, HostStore):
                raise ArgumentError("sharded rows cannot move. Give the Loader the device.")
            known = self._sources.get(device)
            is_there = isinstance(known, ResidentRows)
            with store.reading():
                moved._sources[device] = known if is_there else ResidentRows(store, device)
        return moved

    def _source_for(self, device: Any) -> Any:
        """None if batches for this resolved device are unpacked on the CPU."""
        store = self._store
        if not runs_triton(device):
            return None
        if device not in self._sources:
            from rowlane._stores.device.staged import source_for

            self._sources[device] = source_for(store, device)
        return self._sources[device]

    def __getitem__(self, index: int) -> Batch:
        """One row, as NumPy values without the row axis."""
        try:
            number = operator.index(index)
        except TypeError:
            raise ArgumentTypeError(
                f"rows[i] takes one integer, not {index!r}. Use take."
            ) from None
        return self.__getitems__([number])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """torch's DataLoader calls this, to take a batch's rows at once."""
        output_device(self._features, None)
        arrays = self._store.take(row_indices(indices, self._count))
        columns = [
            np.split(values.values, values.offsets[1:-1]) if isinstance(values, Ragged) else values
            for values in arrays.values()
        ]
        return [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=False)]

    def close(self) -> None:
        """Lets go of the file. Batches stay valid, and a pass that is under way still finishes."""
        self._open_store, self._sources = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class PackedRows(Rows[MappedStore]):
    """The rows of one pack."""

    def __init__(self, container: Container) -> None:
        super().__init__(MappedStore(container))

    def __reduce__(self) -> tuple[Any, ...]:
        return recipe(self._store.container)


def recipe(container: Container) -> tuple[Any, tuple[Any, ...]]:
    """A function and its arguments, which give these rows in another process."""
    if container.path is None:
        return _from_bytes, (container.bytes.tobytes(),)
    return _reopen, (str(container.path), container.fingerprint)


def _reopen(path: str, fingerprint: int) -> PackedRows:
    rows = open_packed(path)
    if rows._store.container.fingerprint != fingerprint:
        raise FileError(f"{path!r} now holds other rows than those that were pickled. Pack again.")
    return rows


def _from_bytes(data: bytes) -> PackedRows:
    with tempfile.TemporaryFile() as file:
        write_at(file.fileno(), data, 0)
        return PackedRows(Container(file.fileno(), None))
