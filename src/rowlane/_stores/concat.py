"""`rl.concat`: several packs as one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, FileError
from rowlane._features.fitted import Features, covering
from rowlane._features.kinds.base import Feature
from rowlane._features.kinds.viewed import Viewed
from rowlane._lazy import cached_property
from rowlane._stores.arrays.store import ArrayStore, joined
from rowlane._stores.pack import MEMBER_SHIFT, FileStore, PackStore
from rowlane._stores.rows import Rows, view
from rowlane._stores.store import Store
from rowlane._stores.views.chained import Chained
from rowlane._stores.views.expanded import Expanded, as_stored
from rowlane._stores.views.firsts import Stretches
from rowlane._stores.views.subset import Subset
from rowlane._stores.views.view import common_sides
from rowlane._stores.views.windows import Windows
from rowlane._system.memory import address
from rowlane._system.watch import FEW_FILES, Watch, canaries_at

MAX_MEMBERS = 2 ** (62 - MEMBER_SHIFT)
SECONDS_A_FILE = 200e-6  # asking the system about one takes a hundredth of this


def concat(packs: Iterable[Rows]) -> Rows:
    """The rows of several packs or views, one after another. Nothing is packed again.

    It keeps the packs open, and closing it does not close them.

    Args:
        packs: Rows with equal features, which packing with the first one's `features` gives.

    Example:
        >>> monday = rl.open({"x": [1, 2]}).pack(["x"])
        >>> tuesday = rl.open({"x": [3]}).pack(monday.features)
        >>> rl.concat([monday, tuesday]).take([2, 0])
        {'x': array([3, 1])}
    """
    if isinstance(packs, Rows) or not isinstance(packs, Iterable):
        raise ArgumentTypeError(f"rl.concat takes a list of packed rows, not {packs!r}")
    stores: list[Store] = []
    for rows in packs:
        if not isinstance(rows, Rows):
            raise ArgumentTypeError(
                "rl.concat takes rows from dataset.pack(features) or rl.open_packed(path), "
                f"not a {type(rows).__name__}"
            )
        stores.append(rows._store)
    return view(end_to_end(stores))


def end_to_end(stores: Sequence[Store], origins: Sequence[str] = ()) -> Store:
    """The fastest store for the rows of these, whose features must agree. Errors name `origins`."""
    packs = [one for one in stores if isinstance(one, FileStore)]
    members = [member for store in packs for member in store.members]
    if not stores or len(members) > MAX_MEMBERS:
        raise ArgumentError(f"rl.concat takes 1 to {MAX_MEMBERS:,} packs, not {len(members):,}")
    # An error counts packs as the caller does.
    packed = [Features(dict(map(_as_packed, one.features.items()))) for one in stores]
    covered = covering(packed, origins)
    arrays = [one for one in stores if isinstance(one, ArrayStore)]
    if 1 < len(stores) == len(arrays) and (whole := joined(arrays, covered)) is not None:
        return whole
    if (stored := as_stored(stores)) is not stores:
        return Expanded(end_to_end(stored))
    if len(packs) < len(stores) and (folded := _as_one_view(stores)) is not None:
        return folded
    if len(packs) < len(stores):
        features = stores[0].features.items()
        sized = {name: one.with_leaves(covered[name].leaves) for name, one in features}
        return Chained(stores, Features(sized))
    return ConcatStore([one for one in members if one.rows] or members[:1])


def _as_packed(named: tuple[str, Feature]) -> tuple[str, Feature]:
    """So that a pack can follow the zip of an older one with the features that it lacked."""
    name, feature = named
    while isinstance(feature, Viewed) and feature.is_as_packed:
        feature = feature.base
    return name, feature


def _as_one_view(stores: Sequence[Store]) -> Store | None:
    """Subsets or windows of packs, or of one store, need no routing: they share one unpack."""
    are_windows = all(isinstance(one, Windows) for one in stores)
    spans = [
        one if isinstance(one, Subset) else Subset(one, range(one.rows))
        for one in (() if are_windows else stores)
    ] or cast(Sequence[Windows], stores)
    bases = list(dict.fromkeys(one.base for one in spans))
    if len(bases) > 1 and not all(isinstance(one, FileStore) for one in as_stored(bases)):
        return None
    starts = dict(zip(bases, itertools.accumulate([0, *(one.rows for one in bases)]), strict=False))
    whole = end_to_end(bases) if len(bases) > 1 else bases[0]
    firsts = Stretches([(one.firsts, starts[one.base]) for one in spans])
    if are_windows:
        return Windows(whole, firsts, spans[0].length)
    return Subset(whole, firsts, common_sides(stores))


class ConcatStore(FileStore):
    def __init__(self, members: list[PackStore]) -> None:
        self._members = members
        super().__init__(members, covering([one.features for one in members]))
        self._files = list(dict.fromkeys(one.container for one in members))
        self._has_failed = False

    @property
    def members(self) -> Sequence[PackStore]:
        return self._members

    def _select(self, names: Sequence[str]) -> Store:
        return ConcatStore([one._select(names) for one in self._members])

    @cached_property
    def _watch(self) -> Watch:
        files = self._files
        places = [address(np.asarray(one.canary)) for one in files]
        canaries = canaries_at(places, b"".join(one.expected_canary for one in files))
        descriptors = [one.mapped.descriptor for one in files]
        return Watch(descriptors, canaries, lambda at: files[at].is_beyond_doubt(), SECONDS_A_FILE)

    def check(self) -> None:
        self._check(of_all=False)

    def check_every_file(self) -> None:
        self._check(of_all=True)

    def _check(self, *, of_all: bool) -> None:
        files = self._files
        if len(files) > FEW_FILES and not self._has_failed:
            doubted = self._watch.doubted(of_all=of_all)
            files = files if doubted is None else [files[at] for at in doubted]
        try:
            for file in files:
                file.check_unchanged()
        except FileError:
            self._has_failed = True  # so every later check asks about all
            raise

    def __reduce__(self) -> tuple[type[ConcatStore], tuple[object, ...]]:
        return ConcatStore, (self._members,)
