"""What features make of some data: their nulls, unknown values and ranges."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from rowlane._features import arrow, bfloat16
from rowlane._features.chunks import Part, Scope, Table, row_count
from rowlane._features.encode import encode
from rowlane._features.fit import refuse_unfitted
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.elementwise import Elementwise
from rowlane._features.output import Batch
from rowlane._features.ragged import Ragged
from rowlane._features.resolve import LeafKey, keyed_leaves, resolve, source_columns
from rowlane._features.strings import ARROW_TYPES, strings_of
from rowlane._progress import progress
from rowlane._queue import Steps, run_parts
from rowlane._system.memory import Array

VALUES_A_TAKE, STRING_BYTES_A_TAKE = 1 << 20, 64 << 20
FORMULA_WIDTH = 60
SAMPLED_ROWS = 2048
SUSPECT_SHARE = 0.4
"""Of unknown values in the sample. Half of all rows would hardly ever show as less."""


@runtime_checkable
class Taken(Protocol):
    """`rl.Rows`."""

    @property
    def features(self) -> Mapping[str, Feature]: ...
    @property
    def nbytes(self) -> int: ...
    def __len__(self) -> int: ...
    def select(self, names: Iterable[str]) -> Taken: ...
    def take(self, indices: Array) -> Batch: ...


class Tally:
    """Of one leaf's values."""

    def __init__(self, leaf: Leaf, *, sees_nulls: bool, given: Leaf | None = None) -> None:
        """The leaf may be the `lenient` one of a `given` one, whose range it then shows."""
        self._leaf, self._lock = leaf, threading.Lock()
        self._is_stand_in = given is not None and given != leaf
        self._first_id = (leaf.id_count or 0) - (given.id_count or 0) if given is not None else 0
        fills = (one.null_value for one in leaf.nodes() if isinstance(one, Leaf) and one.sources)
        hides_nulls = leaf.null_id is None and not all(math.isnan(fill or 0) for fill in fills)
        self.count, self.nulls = 0, 0 if sees_nulls or not hides_nulls else None
        self.unknowns = None if leaf.unknown_id is None else 0
        self.extremes: tuple[float, float] | None = None

    def add(self, values: Array, is_null: Array | None = None) -> None:
        is_nan = values != values
        is_null = is_nan if is_null is None else is_nan | is_null
        if self._leaf.null_id is not None:
            is_null = values == self._leaf.null_id
        nulls, numbers = np.count_nonzero(is_null), values[~is_nan] if is_nan.any() else values
        if self._is_stand_in:
            numbers = values[~is_null & (values != self._leaf.unknown_id)]
        unknowns = 0 if self.unknowns is None else np.count_nonzero(values == self._leaf.unknown_id)
        ends = (
            [end.item() - self._first_id for end in (numbers.min(), numbers.max())]
            if numbers.size
            else []
        )
        with self._lock:
            self.count += values.size
            self.nulls = None if self.nulls is None else self.nulls + int(nulls)
            self.unknowns = None if self.unknowns is None else self.unknowns + int(unknowns)
            ends += self.extremes or ()
            self.extremes = (min(ends), max(ends)) if ends else None

    def add_strings(self, count: int, nulls: int) -> None:
        with self._lock:
            self.count, self.nulls = self.count + count, (self.nulls or 0) + nulls

    def share(self, part: int | None) -> float | None:
        return part / self.count if part is not None and self.count else None


def tally_table(features: Mapping[str, Feature], table: Table) -> dict[LeafKey, Tally]:
    refuse_unfitted(features)
    columns = table._names
    resolved = resolve(features, columns)
    lenient = {
        name: one.with_leaves(leaf.lenient() for leaf in one.leaves)
        for name, one in resolved.items()
    }
    parts = table._parts(wanted := source_columns(lenient.values(), columns))
    tallies = {
        key: Tally(leaf, sees_nulls=True, given=resolved[key[0]].leaves[key[1]])
        for key, leaf in keyed_leaves(lenient)
    }

    def count(part: Part) -> Steps:
        for chunk in part.read(wanted):
            for name, feature in lenient.items():
                each, _, present = encode(feature, chunk, columns)
                if feature.dtype in ARROW_TYPES:
                    nulls = 0 if present is None else int(np.count_nonzero(~present))
                    tallies[name, 0].add_strings(len(chunk.positions), nulls)
                    continue
                scope = feature.scope(chunk, columns)
                for number, (leaf, values) in enumerate(zip(feature.leaves, each, strict=True)):
                    values = bfloat16.as_numbers(values, feature.dtype)
                    matrix = values.reshape(len(values), math.prod(values.shape[1:]))
                    tallies[name, number].add(matrix, _nulls_under(leaf, scope))
            yield len(chunk.positions)

    run_parts(count, parts, label="Describing", total=row_count(parts))
    return tallies


def _nulls_under(leaf: Leaf, scope: Scope) -> Array | None:
    """Where any column that it reads is null or NaN, whatever it then fills in."""
    found = None
    for node in leaf.nodes() if leaf.null_id is None else ():
        if isinstance(node, Elementwise) and not node.children:
            rows = node.source_values(node, scope.chunk, scope.columns)
            flat = arrow.decoded(arrow.elements(rows, node.shape or ()))
            present = arrow.validity(flat)
            is_null = np.zeros(len(flat), bool) if present is None else ~present
            if arrow.is_floating(flat.type):
                is_null |= np.isnan(arrow.numbers(flat))
            is_null = is_null.reshape(len(rows), math.prod(node.shape or ()))
            found = is_null if found is None else found | is_null
    return found


def tally_rows(
    rows: Taken, names: Sequence[str], some: Array | None = None
) -> dict[LeafKey, Tally]:
    """Of all rows, or of `some`. What a fill has replaced can no longer be told."""
    features = {name: rows.features[name] for name in names}
    tallies = {key: Tally(leaf, sees_nulls=False) for key, leaf in keyed_leaves(features)}
    if not features:
        return tallies
    width = sum(256 if one.is_ragged else math.prod(one.shape or ()) for one in features.values())
    total, step = len(rows) if some is None else len(some), VALUES_A_TAKE // max(width, 1) + 1
    if strings_of(features):  # which may be as large as recordings
        step = min(step, STRING_BYTES_A_TAKE * len(rows) // max(rows.nbytes, 1) + 1)
    selected = rows.select(features)
    with progress("Describing" if some is None else None, total) as advance:
        for first in range(0, total, step):
            indices = np.arange(first, min(first + step, total))
            for name, values in selected.take(indices if some is None else some[indices]).items():
                if isinstance(values, pa.Array):
                    tallies[name, 0].add_strings(len(values), values.null_count)
                    continue
                values = values.values if isinstance(values, Ragged) else values
                count = len(features[name].leaves)
                for number in range(count):
                    tallies[name, number].add(values.reshape(-1, count)[:, number])
            advance(len(indices))
    return tallies


def warn_of_unknowns(given: Mapping[str, Feature], rows: Taken) -> None:
    """For the vocabularies that were fitted before these rows were packed."""
    leaves = {key: leaf for key, leaf in keyed_leaves(given) if leaf.unknown_id is not None}
    samples = (
        [np.random.default_rng(0).integers(0, len(rows), SAMPLED_ROWS)]
        if leaves and len(rows) > SAMPLED_ROWS
        else []
    )
    shares: dict[LeafKey, float] = dict.fromkeys(leaves, 1)
    for some, least in *((one, SUSPECT_SHARE) for one in samples), (None, 0.5):
        tallies = tally_rows(rows, list(dict.fromkeys(name for name, _ in shares)), some)
        found = {
            key: tallies[key].share(tallies[key].unknowns) or 0 for key in shares if key in tallies
        }
        shares = {key: share for key, share in found.items() if share > least}
    if shares:
        listed = [f"{share:.0%} of {leaves[key].label}" for key, share in shares.items()]
        more = f" and most of {len(listed) - 5} more columns" if len(listed) > 5 else ""
        warnings.warn(
            f"the vocabularies that were fitted before do not know {', '.join(listed[:5])}{more}. "
            "To give new values ids, pack with features.extend(dataset). For the details, print "
            "features.describe(dataset).",
            stacklevel=3,
        )


def as_text(features: Mapping[str, Feature], tallies: Mapping[LeafKey, Tally]) -> str:
    """A line for each leaf. A column of the table is left out if it is empty."""
    lines: list[tuple[str, ...]] = [
        ("feature", "of", "type", "nulls", "unknown", "min", "max", "size", "fitted")
    ]
    for (name, number), leaf in keyed_leaves(features):
        feature, tally = features[name], tallies.get((name, number))
        shares = (tally.share(tally.nulls), tally.share(tally.unknowns)) if tally else (None, None)
        shape = () if feature.is_stacked else feature.shape or ()
        axes = ", ".join(
            [
                *["ragged"] * (feature.is_ragged and feature.dtype not in ARROW_TYPES),
                *map(str, shape),
            ]
        )
        learned = [
            one for node in leaf.nodes() if isinstance(node, Leaf) for one in node.learned.items()
        ]
        lines.append(
            (
                name,
                leaf.formula[:FORMULA_WIDTH] + "..." * (len(leaf.formula) > FORMULA_WIDTH),
                f"{feature.dtype}[{axes}]".removesuffix("[]"),
                *map(_percent, shares),
                *map(_number, (tally and tally.extremes) or (None, None)),
                _number(feature.sizes[number]),
                ", ".join(f"{key} {_number(value)}" for key, value in learned),
            )
        )
    return _aligned([[one if one.isprintable() else repr(one) for one in line] for line in lines])


def _percent(share: float | None) -> str:
    if share is None:
        return ""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _number(value: object) -> str:
    if isinstance(value, tuple):
        ends = value if len(value) <= 4 else (*value[:2], "...", value[-1])
        return f"[{', '.join(map(_number, ends))}]"
    if isinstance(value, int | float):
        return f"{value:.6g}" if isinstance(value, float) else f"{value:,}"
    return "" if value is None else str(value)


def _aligned(lines: list[list[str]]) -> str:
    """Numbers to the right."""
    cells = [
        [(str.rjust if 3 <= at < 8 else str.ljust)(one, max(map(len, column))) for one in column]
        for at, column in enumerate(zip(*lines, strict=True))
        if any(column[1:])
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*cells, strict=True))
