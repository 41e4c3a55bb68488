"""`rl.vocab`: dense ids for a column's values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from rowlane._decode.batch import PlannedBatch
from rowlane._decode.run import OutputColumn
from rowlane._errors import ArgumentError, ArgumentTypeError, DataError, whole_number
from rowlane._features import arrow, fuse
from rowlane._features.cast import cast_steps
from rowlane._features.columns import Columns
from rowlane._features.keys import NULL_ID, RESERVED_IDS, UNKNOWN_ID, key_family
from rowlane._features.kinds.base import Feature, Leaf, column_name
from rowlane._features.kinds.elementwise import REFIT, Elementwise
from rowlane._features.learners import CodingLearner, Learner
from rowlane._features.recall import IDS, Codebook, Recalled, Receipt
from rowlane._features.requests import forms
from rowlane._features.steps import INTEGER, KEY
from rowlane._features.vocabulary import cpu_step
from rowlane._features.vocabulary.counts import KeyCounts
from rowlane._features.vocabulary.vocabulary import Vocabulary
from rowlane._queue.ranks import Ranks
from rowlane._system.memory import Array, address
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    from rowlane._features.requests.program import RequestProgram


def vocab(
    name: str | Feature | Iterable[str | Feature],
    *,
    min_count: int = 1,
    max_size: int | None = None,
    values: Iterable[object] | None = None,
    reserve: bool = True,
    shared: str | None = None,
) -> Vocab:
    """Dense int64 ids: 0 for null, 1 for unknown, then the values by falling count.

    Once fitted it has `size`, which counts the reserved ids, and `values`, which leaves them out.

    Args:
        name: A column of strings, integers or times. Or a cross, as for `rl.hashed`.
        min_count: Rarer values are unknown.
        max_size: Keeps only this many of the commonest values.
        values: The values in the order of their ids, so that nothing is fitted. Tuples for a cross.
        reserve: If False, as for class labels, ids start at 0 and a null or unknown is an error.
        shared: Features with the same name here get one vocabulary.

    Example:
        >>> rows = rl.open({"city": ["Oslo", "Rome", "Rome", None]}).pack({"c": rl.vocab("city")})
        >>> rows.take(range(4))["c"], rows.features["c"].size
        (array([3, 2, 2, 0]), 4)
    """
    if shared is not None and not isinstance(shared, str):
        raise ArgumentTypeError(f"shared must be a name, not {shared!r}")
    make: Callable[..., Vocab] = Vocab
    if not isinstance(name, str):
        from rowlane._features.kinds import cross

        name, members = cross.members_of(name)
        make = functools.partial(cross.VocabCross, operands=members)
        values = None if values is None else cross.given_keys(values, len(members), name)
    return make(
        column_name(name),
        min_count=whole_number("min_count", min_count, 1),
        max_size=None if max_size is None else whole_number("max_size", max_size, 0),
        reserve=bool(reserve),
        shared=shared,
        vocabulary=None if values is None else Vocabulary.from_user(values, name),
    )


@dataclass(frozen=True)
class Vocab(Elementwise, kind="vocab"):
    saved_members = ("column", "min_count", "max_size", "reserve", "shared", "shape", "vocabulary")
    dtype = "int64"

    min_count: int = 1
    max_size: int | None = None
    reserve: bool = True
    shared: str | None = None
    vocabulary: Vocabulary | None = None

    @property
    def values(self) -> pa.Array:
        """The known values in the order of their ids, without the reserved ones."""
        return self._fitted.values

    @property
    def size(self) -> int:
        """How many ids there are, with the reserved ones."""
        return len(self._fitted) + RESERVED_IDS * self.reserve

    @property
    def _fitted(self) -> Vocabulary:
        if self.vocabulary is None:
            raise DataError(
                f"the vocabulary of {self.column!r} is not fitted. Use the features that "
                "dataset.fit(features) returns, or give it values=."
            )
        return self.vocabulary

    @property
    def _family(self) -> str:
        return key_family(self.vocabulary.type, self.column) if self.vocabulary else ""

    def view_of(self, columns: Columns) -> Columns:
        return self.keys_in(columns, self._family if self.is_resolved else "")

    def for_type(self, kind: pa.DataType) -> Self:
        family = key_family(kind, self.column)
        if self.vocabulary:
            if family not in ("", self._family):
                raise DataError(
                    f"column {self.column!r} is {kind}, but its vocabulary holds "
                    f"{self.vocabulary.type}. {REFIT}"
                )
            self.check_zone(arrow.has_zone(self.vocabulary.type), kind)
        return self

    def convert_rows(self, array: pa.Array) -> Array:
        return arrow.numbers(array.storage) if array.type == IDS else super().convert_rows(array)

    def convert(self, flat: pa.Array) -> Array:
        ids = self._fitted.ids(flat, self.column)
        if self.reserve:
            return ids
        positions = ids - RESERVED_IDS
        if positions.min(initial=0) < 0:
            value = self.shown(flat[int(positions.argmin())].as_py())
            raise DataError(
                f"column {self.column!r} holds {value}, which its vocabulary has no id for. "
                "Filter such rows out, or use reserve=True."
            )
        return positions

    def shown(self, key: object) -> str:
        return "a null" if key is None else repr(key)

    def fused(self, batch: PlannedBatch, columns: Columns, dtype: str) -> OutputColumn | None:
        if isinstance(column := batch.columns.get(self.column), Recalled):
            return fuse.output(column.plans, cast_steps(np.dtype(np.int64), dtype), 0)
        return fuse.looked_up(self, batch, columns, dtype, null=0 if self.reserve else None)

    @property
    def form(self) -> forms.Form:
        kind = self.vocabulary.type if self.vocabulary else pa.null()
        return forms.for_keys(self._family, arrow.time_unit(kind), arrow.has_zone(kind))

    def add_steps(self, program: RequestProgram) -> None:
        known = self._fitted
        known.check()
        finding = cpu_step.Finding.of(
            known.index.table(),
            is_unsigned=known.type == pa.uint64(),
            reserves=self.reserve,
            canary=address(known.canary),
            expected=known.expected,
        )
        self.push_keys(program)
        program.add(cpu_step.find, finding, KEY, INTEGER, known)

    @property
    def null_id(self) -> int | None:
        return NULL_ID if self.reserve else None

    @property
    def unknown_id(self) -> int | None:
        return UNKNOWN_ID if self.reserve and self.vocabulary is not None else None

    def lenient(self) -> Leaf:
        return replace(self, reserve=True)

    def covering(self, other: Self) -> Leaf | None:
        shorter, longer = sorted((self._fitted, other._fitted), key=len)
        return replace(self, vocabulary=longer) if shorter.begins(longer) else None

    def conflict(self, other: Self) -> str:
        own, theirs, step = self._fitted.values, other._fitted.values, 1 << 16
        for first in range(0, min(len(own), len(theirs)), step):
            parts = (one[first : first + step].to_pylist() for one in (theirs, own))
            for place, values in enumerate(zip(*parts, strict=False), first):
                if values[0] != values[1]:
                    found, expected = map(self.shown, values)
                    return f"vocabulary has {found} at place {place:,}, and not {expected}"
        return f"vocabulary holds {theirs.type}, and not {own.type}"

    @property
    def meaning(self) -> str:
        return repr((self.column, self.shape, self._fitted.digest))

    @property
    def id_count(self) -> int | None:
        return None if self.vocabulary is None else self.size

    @property
    def group(self) -> str | None:
        return self.shared

    @classmethod
    def agree(cls, members: Sequence[Self]) -> Sequence[Self]:
        unset = {"reserve": True, "min_count": 1, "max_size": None, "vocabulary": None}
        for option, default in unset.items():
            if len(given := {getattr(one, option) for one in members} - {default}) > 1:
                raise ArgumentError(
                    f"the features that share the vocabulary {members[0].shared!r} disagree on "
                    f"its {'values' if option == 'vocabulary' else option}"
                )
            for value in given:
                members = [replace(one, **{option: value}) for one in members]
        return members

    def learner(self) -> Learner | None:
        return _VocabLearner(self) if self.vocabulary is None else None

    def extender(self) -> Learner | None:
        return _VocabLearner(self)


class _VocabLearner(CodingLearner):
    def __init__(self, rules: Vocab) -> None:
        self._rules, self._counts = rules, KeyCounts()
        self._vocabulary: Vocabulary | None = None

    def expect(self, leaf: Leaf, kind: pa.DataType) -> None:
        if not self._counts.admit(kind, leaf.sources[0]):
            raise DataError(
                f"column {leaf.label} is {kind}, but the vocabulary {leaf.group!r} that it "
                f"shares also holds {self._counts.type}. Cast the columns to one type."
            )

    @property
    def value_count(self) -> int:
        return self._counts.key_count

    def expect_threads(self, threads: float) -> None:
        self._counts.threads = threads

    def add(self, values: pa.Array) -> None:
        self.add_coded(values)

    def add_coded(self, values: pa.Array) -> Receipt | None:
        with stage("count", lambda: {"rows": len(values)}):
            receipt = self._counts.add(values)
        return receipt if self._rules.reserve else None  # or an error may have to name a value

    def fill_in(self, books: Iterable[Codebook]) -> None:
        self._counts.wanted_books.update(books)

    def fitted(self, leaf: Leaf, ranks: Ranks) -> Leaf:
        assert isinstance(leaf, Vocab)
        if self._vocabulary is None:
            known, most = self._rules.vocabulary, self._rules.max_size
            with stage("rank", lambda: {"column": leaf.column}):
                ranked = self._counts.ranked(
                    self._rules.min_count, most if known is None else None, ranks
                )
                found = Vocabulary.from_ranked(ranked, self._counts.type, leaf.column)
            self._vocabulary = (
                found if known is None else known.followed_by(found.values, most, leaf.column)
            )
        return replace(leaf, vocabulary=self._vocabulary)
