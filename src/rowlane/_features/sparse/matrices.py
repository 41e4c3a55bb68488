"""SciPy's and torch's sparse matrices, in any format, as checked entries.

Only their arrays are read. Their methods check no bounds, and some of them sort in place.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pyarrow as pa

from rowlane._errors import DataError
from rowlane._features import bfloat16
from rowlane._features.sparse.column import MAX_WIDTH, SparseType
from rowlane._features.sparse.entries import Entries, add_up, check_indices, malformed
from rowlane._system.memory import Array
from rowlane._torch.tensors import BFLOAT16, dtype_name, is_tensor, on_host
from rowlane._types import ArrayOrTensor, Tensor

if TYPE_CHECKING:
    import scipy.sparse

RUN_ENTRIES = 1 << 20


class Run(NamedTuple):
    """Some entries, in any order."""

    rows: Array
    positions: Array
    values: Array


def is_matrix(value: object) -> bool:
    """Imports nothing: without its library, no such object exists."""
    if is_tensor(value):
        return str(cast(Tensor, value).layout).startswith("torch.sparse")
    return (scipy := sys.modules.get("scipy.sparse")) is not None and scipy.issparse(value)


class Matrix:
    """What is malformed raises a DataError, and what is not supported a plain TypeError."""

    def __init__(self, given: Tensor | scipy.sparse.sparray, subject: str) -> None:
        self.shape, self.subject = tuple(given.shape), subject
        self.ndim = len(self.shape)
        self._width, self._dtype = math.prod(self.shape[1:]), given.dtype
        if is_tensor(given):
            self._given, self._format = given.detach(), str(given.layout).rpartition("_")[2]
        else:
            self._given, self._format = given, given.format
        self.is_by_rows = self._format == "csr" and len(self.shape) == 2
        """Then it has `offsets` and `rows`."""

    def __len__(self) -> int:
        return int(self.shape[0])

    @property
    def type(self) -> SparseType:
        if self._width > MAX_WIDTH:
            raise TypeError(f"its rows have {self._width:,} values, and the most is {MAX_WIDTH:,}")
        if dtype_name(self._dtype) == BFLOAT16:
            return SparseType(bfloat16.TYPE, self.shape[1:])
        return SparseType(pa.from_numpy_dtype(self._numpy_type), self.shape[1:])

    @property
    def _numpy_type(self) -> np.dtype[np.generic]:
        name = "float32" if _lacks_type(self._given) else dtype_name(self._dtype)
        if (dtype := np.dtype(name)).kind not in "biuf" or dtype.itemsize > 8:
            raise TypeError(f"Arrow has no type for {name}")
        return dtype.newbyteorder("=")

    def _numbers(self, values: ArrayOrTensor) -> Array:
        values = cast(Tensor, values).float() if _lacks_type(values) else values
        return np.asarray(on_host(values), self._numpy_type)

    def dense(self) -> Array:
        flat, runs = np.zeros(math.prod(self.shape), self._numpy_type), list(self.runs())
        if runs:
            rows, positions, values = map(np.concatenate, zip(*runs, strict=True))
            add_up(flat, rows.astype(np.int64) * self._width + positions, values, self.subject)
        return flat.reshape(self.shape)

    def runs(self) -> Iterator[Run]:
        """All entries, with repeats in their stored order."""
        given = self._given
        if self._format == "coo":
            return self._listed()
        if self._format == "dia":
            return self._diagonals(given.offsets, given.data)
        if self._format == "dok":
            return self._objects(given.items())
        if self._format == "lil":
            if {*map(len, (given.rows, given.data))} != {len(self)} or any(
                len(a) != len(b) for a, b in zip(given.rows, given.data, strict=True)
            ):
                raise malformed(self.subject, "its lists of indices and values differ in length")
            places = ((row, at) for row, own in enumerate(given.rows) for at in own)
            return self._objects(zip(places, itertools.chain(*given.data), strict=True))
        return self._compressed()

    def _run(self, indices: Sequence[ArrayOrTensor], values: ArrayOrTensor) -> Run:
        """With indices along each axis, which broadcast to the shape of the values."""
        checked = [np.asarray(on_host(one)) for one in indices]
        for axis, (own, length) in enumerate(zip(checked, self.shape, strict=True)):
            check_indices(own, length, self.subject, "columns" if axis else "rows")
        rows, *inner = (np.broadcast_to(one, values.shape).reshape(-1) for one in checked)
        if len(inner) != 1:
            inner = [np.ravel_multi_index(inner, self.shape[1:]) if inner else np.zeros_like(rows)]
        return Run(rows, inner[0], self._numbers(values).reshape(-1))

    def _listed(self) -> Iterator[Run]:
        if is_tensor(self._given):
            from rowlane._torch.private import coo_arrays

            indices, values = coo_arrays(self._given)
        else:
            indices, values = self._given.coords, self._given.data
        if any(one.shape != values.shape[:1] for one in indices):
            raise malformed(self.subject, "its indices and values differ in number")
        for cut, within in _cuts(values, len(values)):
            outer = [one[cut].reshape(-1, *[1] * len(within)) for one in indices]
            yield self._run([*outer, *within], values[cut])

    def _diagonals(self, offsets: Array, values: Array) -> Iterator[Run]:
        if values.ndim != 2 or offsets.shape != values.shape[:1]:
            raise malformed(self.subject, "its offsets and diagonals differ in number")
        for first in range(0, values.size, RUN_ENTRIES):
            cells = np.arange(first, min(first + RUN_ENTRIES, values.size))
            diagonals, columns = np.divmod(cells, values.shape[1])
            rows = columns - offsets[diagonals]
            within = (rows >= 0) & (rows < len(self)) & (columns < self._width)
            yield self._run([rows[within], columns[within]], values[diagonals, columns][within])

    def _objects(self, pairs: Iterable[tuple[object, object]]) -> Iterator[Run]:
        kind = np.dtype([("place", np.int64, (len(self.shape),)), ("value", self._numpy_type)])
        left = iter(pairs)
        while len(some := np.fromiter(itertools.islice(left, RUN_ENTRIES), kind)):
            yield self._run(list(some["place"].T), some["value"])

    def _compressed(self) -> Iterator[Run]:
        """CSR and CSC, whose blocks are single values, and BSR and BSC."""
        offsets, (_, indices, values) = self.offsets(), self._compressed_arrays()
        for cut, within in _cuts(values, int(offsets[-1])):
            first, stop = offsets.searchsorted(np.array([cut.start, cut.stop], offsets.dtype))
            first = max(first - 1, 0)
            counts = np.diff(offsets[first : stop + 1].clip(cut.start, cut.stop))
            pair = [np.arange(first, stop).repeat(counts), np.asarray(on_host(indices[cut]))]
            pair = (pair[::-1] if self._compressed_axis else pair)[: len(self.shape)]
            for axis, steps in enumerate(within):
                name = "columns of blocks" if axis else "rows of blocks"
                check_indices(pair[axis], self.shape[axis] // steps.size, self.subject, name)
                pair[axis] = pair[axis].astype(np.int64)[:, None, None] * steps.size + steps
            yield self._run(pair, values[cut])

    @property
    def _compressed_axis(self) -> int:
        """SciPy's CSR of one axis is like one column of CSC."""
        return int(self._format.endswith("c") or len(self.shape) == 1)

    def _compressed_arrays(self) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
        if not is_tensor(given := self._given):
            return given.indptr, given.indices, given.data
        if given.ndim > 2:
            raise TypeError("it has batch or dense axes, for which it needs to_sparse_coo()")
        if self._compressed_axis:
            return given.ccol_indices(), given.row_indices(), given.values()
        return given.crow_indices(), given.col_indices(), given.values()

    def offsets(self) -> Array:
        """The checked `indptr`."""
        (given, indices, values), axis = self._compressed_arrays(), self._compressed_axis
        offsets, block = np.asarray(on_host(given)), values.shape[1:] or (1, 1)
        is_block = values.ndim == (3 if self._format.startswith("b") else 1) and 0 not in block
        if not is_block or indices.shape != values.shape[:1]:
            raise malformed(self.subject, "its indices and values differ in number")
        count = (*self.shape, 1)[axis] // block[axis] + 1
        # SciPy allows spare room at the end.
        least = len(values) if is_tensor(given) else 0
        if not (
            offsets.shape == (count,)
            and offsets.dtype.kind in "iu"
            and offsets[0] == 0
            and least <= offsets[-1] <= len(values)
            and (offsets[1:] >= offsets[:-1]).all()
        ):
            wanted = f"{count:,} integers that rise from 0 to its {len(values):,} entries"
            raise malformed(self.subject, f"its indptr is not {wanted}")
        return offsets

    def rows(self, first: int, offsets: Array) -> Entries:
        """Between its `offsets` from the `first` on, which it must still have."""
        (now, indices, values), cut = self._compressed_arrays(), slice(*offsets[[0, -1]].tolist())
        if (
            (tuple(self._given.shape), values.dtype) != (self.shape, self._dtype)
            or min(len(indices), len(values)) < cut.stop
            or not np.array_equal(on_host(now[first : first + len(offsets)]), offsets)
        ):
            raise DataError(
                f"{self.subject} is a matrix whose entries, shape or type have changed since it "
                "was opened. Open it again, or open a copy."
            )
        positions = np.asarray(on_host(indices[cut]))
        check_indices(positions, self._width, self.subject, "columns")
        return Entries(offsets.astype(np.int64) - cut.start, positions, self._numbers(values[cut]))


def _lacks_type(values: ArrayOrTensor) -> bool:
    return str(values.dtype).startswith(("torch.bfloat", "torch.float8"))


def _cuts(values: ArrayOrTensor, count: int) -> Iterator[tuple[slice, Sequence[Array]]]:
    """The first so many blocks of values in runs, each with the indices within a block."""
    step = max(1, RUN_ENTRIES // max(math.prod(values.shape[1:]), 1))
    within = np.indices(values.shape[1:], sparse=True)
    for first in range(0, count, step):
        yield slice(first, min(first + step, count)), within
