"""The steps that leave rows out: a filter, and one side of a split."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._dataset.expressions import Clause, clauses, evaluate, serialized
from rowlane._dataset.union import Union
from rowlane._errors import ArgumentError, ArgumentTypeError, DataError
from rowlane._features import arrow, bfloat16, keys, sides
from rowlane._features.chunks import Chunk
from rowlane._formats.batches import as_type
from rowlane._sources.folders import as_key
from rowlane._system.memory import Array

if TYPE_CHECKING:
    import pyarrow.compute as pc

_UNKNOWN_FIELD = re.compile(
    r"No match for FieldRef\.(?:Nested\(FieldRef\.)?Name\((.*?)\) (in |Field)"
)


class Filter(NamedTuple):
    """Evaluated on every row. Pruning by a file's statistics can drop rows that hold NaN."""

    expression: pc.Expression
    key: str
    is_repeatable: bool
    """False if it draws at random, or calls a user's function, which its key cannot see into."""
    ignores_positions: bool = True

    def columns(self, union: Union) -> list[str]:
        """Those that it reads. An error if it does not suit them."""
        empty = _comparable(
            pa.record_batch([pa.nulls(0, one.type) for one in union.schema], schema=union.schema)
        )
        while True:
            try:
                kind = evaluate(self.expression, empty).type
                break
            except (pa.ArrowException, TypeError) as error:
                found = _UNKNOWN_FIELD.match(reason := str(error).partition("\n")[0])
                # It may be a column of files that are not opened.
                name = union.names.path(found[1])[0] if found else None
                if name is None or name in empty.column_names:
                    raise ArgumentError(
                        f"the filter {self.expression} does not suit this data: {reason}"
                    ) from error
            empty = empty.append_column(
                name, pa.nulls(0, bfloat16.widened_type(union.names.type(name)))
            )
        if kind != pa.bool_():
            raise ArgumentTypeError(f"the filter {self.expression} gives {kind}, not true or false")

        def is_needed(name: str) -> bool:
            try:
                evaluate(self.expression, empty.drop_columns(name))
            except pa.ArrowInvalid:
                return True
            return False

        whole = serialized(self.expression)
        named = (name for name in empty.column_names if name.encode() in whole and is_needed(name))
        return [union.names.path(name)[0] for name in named]

    def keeps(self, chunk: Chunk, union: Union) -> Array:
        try:
            verdict = evaluate(self.expression, _comparable(chunk.batch))
        except pa.ArrowException as error:
            raise DataError(
                f"{chunk.origin}: the filter {self.expression} failed: {error}"
            ) from error
        return arrow.are_true(verdict.combine_chunks())


def _comparable(batch: pa.RecordBatch) -> pa.Table:
    """Arrow cannot compute with bfloat16."""
    table = pa.Table.from_batches([batch])
    for at, field in enumerate(batch.schema):
        if (kind := bfloat16.widened_type(field.type)) != field.type:
            table = table.set_column(at, field.name, as_type(batch.column(at), kind))
    return table


class Side(NamedTuple):
    """The rows whose hash falls in a range."""

    by: str | None
    seed: int
    hashes: range
    is_repeatable: bool = True

    @property
    def ignores_positions(self) -> bool:
        return self.by is not None

    def columns(self, union: Union) -> list[str]:
        if self.by is None:
            return []
        keys.key_family(arrow.plain_type(union.names.as_keys().type(self.by)), self.by)
        return [union.names.path(self.by)[0]]

    @property
    def key(self) -> list[object]:
        return [self.by, self.seed, self.hashes.start, self.hashes.stop]

    def keeps(self, chunk: Chunk, union: Union) -> Array:
        seed = sides.salted(self.seed)
        if self.by is None:
            first = chunk.positions[0]
            hashes = keys.hash_words(np.arange(first, first + len(chunk.positions)), seed)
        else:
            values = arrow.elements(union.names.as_keys().select(chunk.batch, self.by), ())
            null = int(np.uint64(seed).view(np.int64))
            is_string = arrow.plain_type(values.type) in (pa.string(), pa.large_string())
            is_folders = self.by in union.folder_keys and is_string
            hasher = _folder_hashes if is_folders else sides.key_hashes
            hashes = keys.map_keys(values, lambda some: hasher(some, seed), null).view(np.uint64)
        return (hashes >= self.hashes.start) & (hashes < self.hashes.stop)


def _folder_hashes(texts: pa.Array, seed: int) -> Array:
    """As if no other folder or file had made the column text."""
    coded = texts.dictionary_encode(null_encoding="encode")
    each = [as_key(text) for text in coded.dictionary.to_pylist()]
    hashes = [seed if key is None else keys.hash_keys(pa.array([key]), seed)[0] for key in each]
    return np.array(hashes, np.uint64)[arrow.numbers(coded.indices)]


Step: TypeAlias = Filter | Side


def partition_filters(steps: Sequence[Step], columns: Collection[str]) -> list[Clause]:
    """The filters that look at some of these columns, if the last step is one of them."""
    # Such steps would keep other rows, once files are missing before them.
    if not columns or not all(one.is_repeatable and one.ignores_positions for one in steps):
        return []
    each = [clauses(step.expression) if isinstance(step, Filter) else None for step in steps]
    useful = [one if one and not one.columns.isdisjoint(columns) else None for one in each]
    return list(filter(None, useful)) if useful and useful[-1] else []


def make_filter(expression: pc.Expression) -> Filter:
    import pyarrow.compute as pc

    if not isinstance(expression, pc.Expression):
        raise ArgumentTypeError(
            f"a filter is a pyarrow expression, such as pc.field('day') < 23; not {expression!r}"
        )
    try:
        key = hashlib.sha256(serialized(expression)).hexdigest()
    except pa.ArrowException as error:
        raise ArgumentError(f"the filter {expression} must name its columns: {error}") from error
    return Filter(expression, key, _is_repeatable(str(expression)))


def _is_repeatable(text: str) -> bool:
    import pyarrow.compute as pc

    # The module has a wrapper for each of Arrow's own functions, and none for registered ones.
    called = (name for name in pc.list_functions() if f"{name}(" in text)
    return all(name != "random" and hasattr(pc, name) for name in called)


def make_sides(
    fractions: Iterable[float],
    by: str | None,
    seed: int,
    earlier: Sequence[Step],
) -> list[Side]:
    seed, whole = sides.checked_seed(seed), sides.ALL_HASHES
    if by is not None:
        if not isinstance(by, str):
            raise ArgumentTypeError(f"by must be the name of one column, not {by!r}")
        # These rows' hashes fill only the range that an earlier, equal split gave them.
        for step in earlier:
            if isinstance(step, Side) and (step.by, step.seed) == (by, seed):
                whole = step.hashes
    return [Side(by, seed, hashes) for hashes in sides.hash_ranges(fractions, whole)]
