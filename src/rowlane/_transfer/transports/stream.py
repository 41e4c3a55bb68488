"""The owner moves the bytes of its side: the list travels once, and the data follows in order.

This is all of the TCP transport, and what the others fall back on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rowlane._system.memory import Array
from rowlane._torch.objects import learn_arrays
from rowlane._transfer import wire
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.moving.walk import Origin, PlacedBlocks
from rowlane._transfer.overlap import may_overlap
from rowlane._transfer.regions import Regions, file_failure
from rowlane._transfer.shortcut.ways import Shortcut
from rowlane._transfer.streaming.channel import Channel
from rowlane._transfer.streaming.cpu import NOTHING
from rowlane._transfer.wire import Description, PeerRequest, Storage, Verb

_MAX_REMEMBERED, _MAX_LATE_REPLIES = 4096, 256


class TransferPlan(NamedTuple):
    """A transfer that has been checked against both sides, and moves at least a byte."""

    is_write: bool
    regions: list[Description]
    blocks: Blocks
    local: PlacedBlocks
    """Its origins pair up with the regions, and have the same units."""

    @property
    def parts(self) -> list[tuple[int, int]]:
        pairs = zip(self.regions, self.local.origins, strict=True)
        return [(region.number, origin.unit) for region, origin in pairs]

    def remote(self, bases: Sequence[int]) -> PlacedBlocks:
        pairs = zip(bases, self.local.origins, strict=True)
        return PlacedBlocks(self.blocks, [Origin(base, origin.unit) for base, origin in pairs])


class Link:
    """A connection to an owner, for one thread at a time. A refusal leaves it usable."""

    via = "tcp"
    owner_here: Regions | None = None
    """The owner's regions, if it is in this process."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._described: dict[str, Description] = {}
        self.shortcuts: dict[str, Shortcut] = {}
        self.late_replies: dict[int, bytes] = {}
        """Those that a shortcut's calls did not wait for, by the times of their requests."""

    def catch_up(self) -> None:
        """Before anything else is asked."""
        if (stream := self.channel.stream).awaited != NOTHING:
            reply = self.channel.receive(wire.MAX_REPLY_BYTES).tobytes()
            self.late_replies[stream.asked_at] = reply
            if len(self.late_replies) > _MAX_LATE_REPLIES:  # nobody takes that of a cancelled one
                del self.late_replies[min(self.late_replies)]

    def open_shortcut(self, name: str) -> None:
        region = self._described[name]
        if name not in self.shortcuts and learn_arrays() and (shortcut := self._shortcut(region)):
            self.shortcuts[name] = shortcut

    def _shortcut(self, region: Description) -> Shortcut | None:
        return Shortcut(self.channel, region)

    def remembered(self, names: Sequence[str]) -> list[Description] | None:
        """What these regions were when last described, which may have changed since."""
        try:
            return [self._described[name] for name in names]
        except KeyError:
            return None

    def describe(self, names: Sequence[str]) -> list[Description]:
        reply = self.ask(PeerRequest(Verb.DESCRIBE, payload=wire.encode_names(names)))
        regions = wire.decode_descriptions(reply, len(names))
        if len(self._described) > _MAX_REMEMBERED:
            self._described.clear()
            self.shortcuts.clear()
        for name in names:
            self.shortcuts.pop(name, None)
        self._described.update(zip(names, regions, strict=True))
        return regions

    def may_overlap(self, plan: TransferPlan) -> bool:
        owner = self.owner_here
        return owner is not None and may_overlap(plan.local, owner, plan.parts, plan.blocks)

    def reaches_gpus(self, plan: TransferPlan) -> bool:
        """Whether `move` takes this plan with local origins on a GPU."""
        return False

    def move(self, plan: TransferPlan) -> None:
        verb = Verb.WRITE if plan.is_write else Verb.READ
        self.ask(PeerRequest(verb, plan.parts, plan.blocks))
        error = self.channel.move(plan.local, is_sending=plan.is_write)
        if plan.is_write or any(region.storage is Storage.FILE for region in plan.regions):
            self._reply()
        if error:
            raise file_failure(error)

    def mapping(self, region: Description) -> Array | None:
        """A region's memory, if this process can map it."""
        return None

    def notify(self, message: bytes) -> None:
        self.ask(PeerRequest(Verb.NOTIFY, payload=message))

    def close(self) -> None:
        self.shortcuts.clear()
        self.channel.close()

    def ask(self, request: PeerRequest) -> bytes:
        self.channel.send(*wire.encode(request))
        return self._reply()

    def _reply(self) -> bytes:
        reply = self.channel.receive(wire.MAX_REPLY_BYTES).tobytes()
        return wire.decode_reply(reply, self.channel.other)
