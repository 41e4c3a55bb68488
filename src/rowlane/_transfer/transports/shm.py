"""On one host: regions from `Agent.empty` are mapped, and the others go through a shared ring."""

from __future__ import annotations

import itertools

from rowlane._system.memory import Array, address
from rowlane._transfer import wire
from rowlane._transfer.limits import MAX_REGIONS
from rowlane._transfer.moving.copy import copy
from rowlane._transfer.shortcut.ways import Shortcut
from rowlane._transfer.streaming.channel import Channel
from rowlane._transfer.transports.control_page import ControlPage, receive_memory
from rowlane._transfer.transports.stream import Link, TransferPlan
from rowlane._transfer.wire import Description, PeerRequest, Storage, Verb
from rowlane.trace._events import now


class SharedLink(Link):
    via = "shm"

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._page = ControlPage.accept(channel)
        self._mappings: dict[Description, Array] = {}
        self._epoch = 0
        """While the page shows this one, every mapped region is still registered."""

    def move(self, plan: TransferPlan) -> None:
        if self._page.epoch != self._epoch:
            self._drop_unregistered()
        if not all(region.storage is Storage.SHARED for region in plan.regions):
            super().move(plan)
            return
        start = now()
        while not self._copy(plan):
            self._drop_unregistered()
        if self._page.owner_is_tracing:
            report = wire.REPORT.pack(plan.is_write, plan.local.nbytes, start, now())
            self.ask(PeerRequest(Verb.REPORT, plan.parts, payload=report))

    def close(self) -> None:
        super().close()
        self._mappings.clear()
        self._page.release()

    def _shortcut(self, region: Description) -> Shortcut | None:
        mapping = self._mappings.get(region)
        if mapping is None and region.storage is Storage.SHARED:
            return None
        may_overlap = self.owner_here is not None
        return Shortcut(self.channel, region, mapping, self._page.words, self._epoch, may_overlap)

    def _copy(self, plan: TransferPlan) -> bool:
        """False, with nothing copied, if the owner has unregistered something meanwhile."""
        remote = plan.remote([self._base(region) for region in plan.regions])
        source, target = (plan.local, remote) if plan.is_write else (remote, plan.local)
        epoch = self._page.enter()
        try:
            if epoch != self._epoch:
                return False
            if not copy(source, target, self.channel.socket.fileno(), self._page.show_progress):
                raise self.channel.closed_error()
            return True
        finally:
            self._page.leave()

    def mapping(self, region: Description) -> Array | None:
        if region.storage is not Storage.SHARED:
            return None
        self._base(region)
        return self._mappings[region]

    def _base(self, region: Description) -> int:
        # By the whole description: a mapping has the size and rights that a plan was checked for.
        if region not in self._mappings:
            self.ask(PeerRequest(Verb.MAP, [(region.number, 1)]))
            self._mappings[region] = receive_memory(
                self.channel, region.nbytes, writable=region.is_writable
            )
        return address(self._mappings[region])

    def _drop_unregistered(self) -> None:
        self.shortcuts.clear()
        epoch, mapped = self._page.epoch, iter(list(self._mappings))
        while regions := list(itertools.islice(mapped, MAX_REGIONS)):
            answers = self.ask(
                PeerRequest(Verb.CONFIRM, [(region.number, 1) for region in regions])
            )
            for region in set(regions) - set(itertools.compress(regions, answers)):
                del self._mappings[region]
        self._epoch = epoch
