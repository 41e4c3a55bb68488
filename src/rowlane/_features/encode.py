"""Turns chunks into the numbers of resolved features, in the decoder's own pass where it can."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rowlane._decode import plan, run
from rowlane._decode.batch import PlannedBatch
from rowlane._decode.run import ChunkPlan, OutputColumn, unfused
from rowlane._errors import DataError
from rowlane._features.chunks import Chunk, Encoded
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._queue.parallel import map_parts
from rowlane._system.memory import Array, bits
from rowlane._system.recycling import pooled
from rowlane._torch.tensors import storage_dtype
from rowlane._types import ArrayOrTensor
from rowlane.trace._spans import stage

EXPANDED_BYTES = 32 << 20
"""About the most that one chunk expands from a dictionary, or from a sparse matrix."""


def of_bounded_size(chunk: Chunk, features: Iterable[Feature], columns: Columns) -> Iterator[Chunk]:
    """A reader bounds what it decodes, which for strings may be just their codes."""
    return chunk.pieces(row for one in features for row in one.cuts(chunk, columns, EXPANDED_BYTES))


def encode(feature: Feature, chunk: Chunk, columns: Columns) -> Encoded:
    with _converting(chunk):
        if not isinstance(chunk.batch, PlannedBatch):
            return feature.encode(chunk, columns)
        if feature.is_ragged:
            with _unfused(feature.leaves[0]):
                return feature.encode(chunk, columns)
        dtype = str(feature.dtype)
        return Encoded([values_of(leaf, chunk, columns, dtype) for leaf in feature.leaves])


def values_of(leaf: Leaf, chunk: Chunk, columns: Columns, dtype: str) -> Array:
    """As `leaf.compute`, but in the decoder's own pass if the leaf reads a column itself."""
    if leaf.children or not isinstance(chunk.batch, PlannedBatch):
        return leaf.compute(chunk, columns, dtype)
    out = pooled((len(chunk.positions), *(leaf.shape or ())), storage_dtype(dtype))
    _decode_into(out, [leaf], dtype, chunk, columns)
    return out


def encode_into(out: ArrayOrTensor, feature: Feature, chunk: Chunk, columns: Columns) -> None:
    """Writes a feature of fixed size straight from a planned batch. A tensor is for the GPU."""
    with _converting(chunk):
        _decode_into(out, feature.leaves, str(feature.dtype), chunk, columns)


@contextlib.contextmanager
def _converting(chunk: Chunk) -> Iterator[None]:
    try:
        with stage("convert"):
            yield
    except DataError as error:
        raise DataError(f"{chunk.origin}: {error}") from None


def _decode_into(
    out: ArrayOrTensor, leaves: Sequence[Leaf], dtype: str, chunk: Chunk, columns: Columns
) -> None:
    batch, span = chunk.batch, math.prod(leaves[0].shape or ())
    assert isinstance(batch, PlannedBatch)

    def convert_chunk(task: tuple[int, slice]) -> ChunkPlan:
        number, cut = task
        with _unfused(leaves[number]):
            values = leaves[number].compute(chunk.cut(cut), columns, dtype)
        return ChunkPlan(cut.start * span, plan.from_array(bits(values)))

    def decode(fused: list[OutputColumn | None]) -> bool:
        """Takes the long way, through Arrow and a chunk at a time, for each that is missing."""
        pieces: dict[int, list[ChunkPlan]] = {n: [] for n, one in enumerate(fused) if one is None}
        tasks = [
            (number, cut) for number in pieces for cut in _cuts(leaves[number], batch, columns)
        ]
        for (number, _), piece in zip(tasks, map_parts(convert_chunk, tasks), strict=True):
            pieces[number].append(piece)
        outputs = [one or OutputColumn(pieces[n], is_gathered=True) for n, one in enumerate(fused)]
        if isinstance(out, np.ndarray):
            return run.decode(outputs, batch.rows, out, span)
        from rowlane._decode import run_device

        return run_device.decode(outputs, batch.rows, out, span)

    if not decode([leaf.fused(batch, columns, dtype) for leaf in leaves]):
        # The kernel knows only that a value is wrong. The long way names it, and the remedy.
        decode([None] * len(leaves))


def _unfused(leaf: Leaf) -> contextlib.AbstractContextManager[None]:
    is_own = leaf.sources and not leaf.children
    return unfused(leaf.sources[0]) if is_own else contextlib.nullcontext()


def _cuts(leaf: Leaf, batch: PlannedBatch, columns: Columns) -> list[slice]:
    if leaf.children or not leaf.sources:
        return [slice(0, batch.num_rows)]
    return batch.cuts(columns.path(leaf.sources[0])[0])
