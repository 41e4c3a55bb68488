"""Whether the features of several packs mean the same, and what holds for all of them."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rowlane._errors import DataError
from rowlane._features.kinds.base import Feature, Leaf


class _MismatchError(Exception):
    """Its words go on from a feature's name."""


def bare(feature: Feature) -> Feature:
    """Without what may differ between packs whose values mean the same."""
    return feature.mapped(lambda node: _bare(node) if isinstance(node, Leaf) else node)


def _bare(leaf: Leaf) -> Leaf:
    return (replace(leaf, nan_is_null=None) if leaf.nan_is_null else leaf).without_measures()


def covering_all(
    packs: Sequence[Mapping[str, Feature]], origins: Sequence[str] = ()
) -> dict[str, Feature]:
    """With the largest sizes and vocabularies. An error names the first other difference."""
    common, named = dict(packs[0]), origins or range(len(packs))
    for number, features in enumerate(packs[1:], 1):
        if list(features) != list(common):
            other = f"it has the features {list(features)}, and not {list(common)}"
            raise _mismatch(named[number], named[0], other)
        for name, feature in features.items():
            try:
                common[name] = _covering(common[name], feature)
            except _MismatchError as difference:
                other = f"{name!r} differs: {difference}"
                raise _mismatch(named[number], named[0], other) from None
    return common


def _covering(first: Feature, other: Feature, whose: str = "its") -> Feature:
    if first is other:
        return first
    if first.kind != other.kind:
        raise _MismatchError(f"{whose} kind is {other.kind!r}, and not {first.kind!r}")
    if (count := len(other.children)) != len(first.children):
        raise _MismatchError(f"{whose} columns number {count}, and not {len(first.children)}")
    children = [
        _covering(*pair, f"{whose} column {number}'s" if count > 1 else whose)
        for number, pair in enumerate(zip(first.children, other.children, strict=True))
    ]
    pair = [_bare(one) if isinstance(one, Leaf) else one for one in (first, other)]
    for member in *first.saved_members, *first.later_members:
        expected, found = values = [getattr(one, member) for one in pair]
        if isinstance(expected, Feature) and not all(isinstance(one, Leaf) for one in values):
            _covering(expected, found, whose)  # as in a view, whose children are only the leaves
        elif all(map(_is_plain, values)) and repr(expected) != repr(found):
            shown = map(reprlib.repr, (found, expected))
            raise _MismatchError("{} {} is {}, and not {}".format(whose, member, *shown))
    first = first.with_children(children) if children else first
    if not (isinstance(first, Leaf) and isinstance(other, Leaf)):
        return first
    if (covered := first.covering(other)) is None:
        raise _MismatchError(f"{whose} {first.conflict(other)}")
    return covered


def _is_plain(value: object) -> bool:
    """Features and vocabularies are compared by their own rules."""
    items = value if isinstance(value, tuple) else (value,)
    return all(isinstance(one, int | float | str | None) for one in items)


def _mismatch(pack: str | int, first: str | int, difference: str) -> DataError:
    return DataError(
        f"pack {pack} cannot follow pack {first}, because {difference}. Pack it with the same "
        "fitted features, as in dataset.pack(first.features), or with what their extend gives."
    )
