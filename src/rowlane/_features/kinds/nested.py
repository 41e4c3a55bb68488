"""The base of the kinds that are made of other features."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self, cast

from rowlane._features import arrow
from rowlane._features.chunks import Scope
from rowlane._features.columns import Columns
from rowlane._features.kinds.base import Feature, Leaf
from rowlane._features.kinds.elementwise import Elementwise
from rowlane._features.kinds.lists import Lists
from rowlane._features.learners import Learner
from rowlane._lazy import cached_property


@dataclass(frozen=True)
class Nested(Leaf):
    since_version = 2

    operands: tuple[Feature, ...] = field(default=(), kw_only=True)
    """Leaves, once it is resolved. Until then one may be a stack."""

    @abc.abstractmethod
    def teach(self, learner: Learner, scope: Scope) -> None:
        """Gives its own learner some rows. Its operands are fitted."""

    @property
    def children(self) -> tuple[Feature, ...]:
        return self.operands

    def with_children(self, children: Iterable[Feature]) -> Self:
        return replace(self, operands=tuple(children))

    @property
    def inputs(self) -> tuple[Leaf, ...]:
        """The operands of a resolved one."""
        return cast(tuple[Leaf, ...], self.operands)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        leaves = (one for one in self.nodes() if isinstance(one, Leaf) and not one.children)
        return tuple(dict.fromkeys(n for leaf in leaves if leaf is not self for n in leaf.sources))

    @property
    def meaning(self) -> str:
        return f"{self.kind}{super().meaning}[{', '.join(one.meaning for one in self.operands)}]"

    @property
    def formula(self) -> str:
        return f"{self.kind}({', '.join(one.formula for one in self.inputs)})"

    def resolve(self, columns: Columns) -> Feature:
        for name in self.sources:  # outside a stack there are no globs
            columns.path(name)
        for node in self.nodes():
            if not isinstance(node, Elementwise) or node.children or node.shape is not None:
                continue
            if arrow.is_variable_list(arrow.plain_type(columns.type(node.column))):
                return Lists(self).resolve(columns)
        (leaf,) = self.resolve_in_stack(columns, None, None)
        return leaf
