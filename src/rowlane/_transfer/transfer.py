"""One transfer as it runs: checked against both sides, and then given to a link as a plan."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from rowlane._errors import AccessError, ArgumentError, DataError, RowIndexError, UnknownNameError
from rowlane._system.memory import Array
from rowlane._torch.tensors import row_indices
from rowlane._transfer import limits, wire
from rowlane._transfer.buffers import CallerBuffer
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.moving.copy import copy_flat
from rowlane._transfer.moving.staging import on_host, through_copy
from rowlane._transfer.moving.walk import Origin, PlacedBlocks
from rowlane._transfer.regions import read_only
from rowlane._transfer.shortcut.cpu import MAX_BLOCKS, MAX_MAPPED_BYTES
from rowlane._transfer.transports.stream import Link, TransferPlan
from rowlane._transfer.wire import Description
from rowlane.trace._spans import stage

_REFUSALS = UnknownNameError, RowIndexError, AccessError, DataError


class LocalSide(Protocol):
    """This process's side of a transfer."""

    layouts: Sequence[str] | None
    """What a row holds at each origin, or None if the lists count bytes."""

    def hold(self, is_written: bool) -> AbstractContextManager[PlacedBlocks]:
        """Its memory, for as long as bytes move. This is called once `after` is done."""


class Buffers:
    """Blocks of arrays or tensors."""

    def __init__(self, buffers: list[CallerBuffer], blocks: Blocks, *, in_rows: bool) -> None:
        self._buffers, self._blocks = buffers, blocks
        self.layouts: Sequence[str] | None = [one.layout for one in buffers] if in_rows else None

    @contextlib.contextmanager
    def hold(self, is_written: bool) -> Iterator[PlacedBlocks]:
        held = [buffer.contiguous() for buffer in self._buffers]
        origins = [
            Origin(base, buffer.row_bytes if self.layouts else 1)
            for (base, _), buffer in zip(held, self._buffers, strict=True)
        ]
        try:
            yield PlacedBlocks(self._blocks, origins, [buffer.device for buffer in self._buffers])
        finally:
            for buffer in self._buffers if is_written else ():
                buffer.mark_written()


class Transfer:
    """`remote` is a list of blocks, or row indices that only the regions' size can resolve."""

    def __init__(
        self, is_write: bool, names: Sequence[str], remote: Blocks | Array, local: LocalSide
    ) -> None:
        self._is_write, self._names, self._remote, self._local = is_write, names, remote, local
        rows = len(remote.table if isinstance(remote, Blocks) else remote)
        count = len(names) * (remote.count if isinstance(remote, Blocks) else rows)
        if rows > limits.MAX_ROWS or count > limits.MAX_BLOCKS:
            raise ArgumentError(
                f"a transfer takes {limits.MAX_ROWS:,} descriptors, which may stand for "
                f"{limits.MAX_BLOCKS:,} blocks. This one has {rows:,} for {count:,}: split it."
            )

    def run(self, link: Link) -> None:
        with self._local.hold(not self._is_write) as local:
            # Each refusal comes before any byte moves, and may be due to an outdated description.
            if (regions := link.remembered(self._names)) is not None:
                try:
                    self._move(link, regions, local)
                except _REFUSALS:
                    pass
                else:
                    is_small = local.nbytes <= MAX_MAPPED_BYTES and local.blocks.count <= MAX_BLOCKS
                    if is_small and len(regions) == 1 and not any(local.devices):
                        link.open_shortcut(self._names[0])
                    return
            self._move(link, link.describe(self._names), local)

    def finish(self, link: Link, reply: bytes) -> None:
        """With the reply to a shortcut's request for this transfer."""
        try:
            payload = wire.decode_reply(reply, link.channel.other)
        except _REFUSALS:
            self.run(link)
            return
        with self._local.hold(not self._is_write) as local:
            if len(payload) != (0 if self._is_write else local.nbytes):
                raise wire.malformed("a reply of the wrong size")
            if payload:
                copy_flat(local, np.frombuffer(payload, np.uint8), is_gather=False)

    def _move(self, link: Link, regions: list[Description], local: PlacedBlocks) -> None:
        blocks = self._checked(regions, local.origins)
        moving = [index for index, origin in enumerate(local.origins) if origin.unit * blocks.total]
        if len(moving) < len(regions):
            regions, local = [regions[index] for index in moving], local.only(moving)
        if regions:
            details = {"via": link.via, "blocks": blocks.count * len(regions)}
            with stage("transfer", lambda: {**details, "bytes": local.nbytes}):
                plan = TransferPlan(self._is_write, regions, blocks, local)
                is_on_gpu = any(local.devices)
                if not link.may_overlap(plan) and (not is_on_gpu or link.reaches_gpus(plan)):
                    link.move(plan)
                    return
                staging = on_host if is_on_gpu else through_copy
                with staging(local, is_written=not self._is_write) as staged:
                    link.move(plan._replace(local=staged))

    def _checked(self, regions: list[Description], origins: list[Origin]) -> Blocks:
        layouts, sizes = self._local.layouts, []
        for index, (name, region) in enumerate(zip(self._names, regions, strict=True)):
            if self._is_write and not region.is_writable:
                raise read_only(name)
            if layouts and region.layout and region.layout != layouts[index]:
                raise DataError(
                    f"a row of the region {name!r} is {region.layout}, "
                    f"but one of the local buffer is {layouts[index]}"
                )
            unit = origins[index].unit
            sizes.append(region.nbytes // unit if unit else region.rows)
        blocks = self._remote if isinstance(self._remote, Blocks) else self._resolved(sizes)
        if blocks.high > (size := min(sizes)):
            name = self._names[sizes.index(size)]
            raise RowIndexError(
                f"index {blocks.high - 1} is out of range for the {size} rows of {name!r}"
                if layouts
                else f"a block ends at byte {blocks.high}, beyond the {size} bytes of {name!r}"
            )
        return blocks

    def _resolved(self, sizes: list[int]) -> Blocks:
        rows = row_indices(self._remote, min(*sizes, limits.MAX_OFFSET))
        if len(set(sizes)) > 1:
            raise DataError("negative indices need regions with equal numbers of rows")
        return Blocks(rows[:, None], 1).compressed()


class AskedTransfer(NamedTuple):
    """One whose request a shortcut has sent."""

    transfer: Transfer
    asked_at: int

    def run(self, link: Link) -> None:
        if (reply := link.late_replies.pop(self.asked_at, None)) is None:
            self.transfer.run(link)  # another thread's cancellation has ended that connection
        else:
            self.transfer.finish(link, reply)


class MapRequest:
    """Takes a transfer's turn on a link, to map a region if the transport can."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.memory: Array | None = None

    def run(self, link: Link) -> None:
        self.memory = link.mapping(*link.describe([self._name]))
