"""Prepared lists, and what the transfers between two lists share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from rowlane._compile.cpython import BUILTINS, compile_for_objects
from rowlane._errors import ArgumentTypeError, RowIndexError
from rowlane._system.memory import Array, address
from rowlane._torch.objects import KNOWN_TYPES
from rowlane._transfer.lists.blocks import VARIOUS, Blocks
from rowlane._transfer.lists.parse import integers
from rowlane._types import Indices
from rowlane.nixl import _cpu
from rowlane.nixl._exceptions import CastError, nixlInvalidParamError
from rowlane.nixl._memory import region_name
from rowlane.nixl._remotes import Remote
from rowlane.nixl._setup import Setup

Tables: TypeAlias = tuple[Array, Array]
"""Those of the local and the remote `Blocks`."""


class CheckedList(NamedTuple):
    """Checked blocks, and whose they are: nobody's for the local side."""

    blocks: Blocks
    remote: Remote | None
    in_files: bool
    gpu: int | None


class Route:
    """With files the sides are swapped, so that those need never be offered to peers."""

    __slots__ = ("changes", "in_files", "length", "name", "own", "remote", "slot")

    def __init__(self, agent: Setup, near: CheckedList, far: CheckedList) -> None:
        if near.remote is not None or near.in_files or far.remote is None:
            raise nixlInvalidParamError("the first list must be local memory, and the second not")
        far.remote.check()
        self.changes, self.remote, self.in_files = agent._changes, far.remote, far.in_files
        if far.in_files:
            self.own, self.name = agent._files, region_name(near.gpu)
        else:
            self.own = agent._memory if near.gpu is None else agent._gpus[near.gpu]
            self.name = region_name(far.gpu)
        self.slot, self.length = self.own.slot, near.blocks.length


class Pairing:
    """Two prepared lists that have made a transfer, so that the next needs few checks."""

    __slots__ = ("_kept", "choose", "local", "route")

    def __init__(self, route: Route, local: nixl_prepped_dlist_handle, *lists: Blocks) -> None:
        records = [
            _cpu.Prepared.new(
                builtins=BUILTINS.address,
                known_types=KNOWN_TYPES,
                table=id(one.table),
                firsts=address(one._firsts),
                count=one.count,
                columns=2 if one.length == VARIOUS else 1,
            )
            for one in lists
        ]
        self.route, self.local = route, local
        self.choose = functools.partial(_compiled(), *(one.address for one in records))
        self._kept = records, lists


class nixl_prepped_dlist_handle:
    """A checked list, from `prep_xfer_dlist`."""

    __slots__ = ("_agent", "_pairing", "_side")

    def __init__(self, agent: Setup, side: CheckedList) -> None:
        self._agent = agent
        self._side: CheckedList | None = side
        self._pairing: Pairing | None = None

    def release(self) -> None:
        """As `release_dlist_handle`."""
        self._side = self._pairing = None

    def _select(self, indices: Indices) -> CheckedList:
        if (side := self._side) is None:
            raise nixlInvalidParamError("the list has been released")
        try:
            return side._replace(blocks=side.blocks.select(integers(indices), from_end=False))
        except RowIndexError as error:
            raise nixlInvalidParamError(str(error)) from None
        except ArgumentTypeError as error:
            raise CastError(str(error)) from None

    def _pair_with(self, local: nixl_prepped_dlist_handle, route: Route) -> None:
        """Only where transfers take the shortcut, since nothing else repays the compiling."""
        near, far, known = local._side, self._side, self._pairing
        if near is None or far is None or (known is not None and known.local is local):
            return
        is_alike = near.blocks.length == far.blocks.length
        if is_alike and route.slot and route.remote.last_queue.shortcut(route.name):
            self._pairing = Pairing(Route(self._agent, near, far), local, near.blocks, far.blocks)


@functools.cache
def _compiled() -> Callable[..., Tables | None]:
    return compile_for_objects(_cpu.choose, 2, integers=2)  # type: ignore[arg-type]


def check_pairs(near: Blocks, far: Blocks) -> None:
    if near.count != far.count or not near.count:
        raise nixlInvalidParamError(f"{near.count} local descriptors meet {far.count} remote ones")
    if near.length != far.length or near.length == VARIOUS:
        ours, theirs = near.expanded()[1], far.expanded()[1]
        if (differs := ours != theirs).any():
            at = differs.argmax()
            raise nixlInvalidParamError(f"pair {at} has the lengths {ours[at]} and {theirs[at]}")
