"""The regions as the plane sees them, and how their memory outlives its uses there."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Protocol

import numpy as np

from rowlane._system.memory import Array, address
from rowlane._system.shared import private_memory
from rowlane._torch.fields import data_word
from rowlane._transfer.lists.blocks import NO_RANGES
from rowlane._transfer.moving.cpu import add_then_read
from rowlane._transfer.moving.walk import IN_FILE
from rowlane._transfer.serving.cpu import SLOTS

if TYPE_CHECKING:
    from rowlane._transfer.regions import Region


class User(Protocol):
    def wait_for_plane(self, number: int, *, only_for_check: bool = False) -> None:
        """Waits for the request that is using a region now, if there is one."""


class Grants:
    """A region without one is served by Python: a file, a GPU's memory, or one of a taken slot."""

    def __init__(self) -> None:
        self._slots = private_memory(8 * SLOTS).view(np.int64)
        self.address = address(self._slots)
        self.users: set[User] = set()
        self._lock, self._changes = threading.Lock(), np.zeros(1, np.int64)
        self._holders: dict[int, int] = {}
        self._kept: dict[int, list[tuple[Array, object]]] = {}
        """By number: each grant that a thread may be reading, with all that it points to."""

    def publish(self, region: Region) -> None:
        """Again whenever its ranges change."""
        number = region.description.number
        if region.device is not None or region.base >= IN_FILE:
            return
        tensor = None if region.buffer is None else region.buffer.tensor
        if (watched := (0, 0) if tensor is None else data_word(tensor)) is None:
            return
        # Only Python can tell autograd of a write.
        may_write = region.description.is_writable and tensor is None
        ranges = region.readable, region.writable if may_write else NO_RANGES
        grant = np.array([number, region.base, *ranges[0].words, *ranges[1].words, *watched])
        with self._lock:
            if self._holders.setdefault(number % SLOTS, number) != number:
                return
            kept = self._kept.setdefault(number, [])
            kept.append((grant, (region, ranges)))
            self._set(number, address(grant))
            if len(kept) > 1:
                for user in self.users.copy():
                    user.wait_for_plane(number, only_for_check=True)
                del kept[:-1]

    def slot_of(self, number: int) -> int:
        """The address of the word that points to a region's grant, or 0."""
        is_granted = self._holders.get(number % SLOTS) == number
        return self.address + 8 * (number % SLOTS) if is_granted else 0

    def revoke(self, number: int) -> None:
        with self._lock:
            if self.slot_of(number):
                del self._holders[number % SLOTS]
                self._set(number, 0)

    def wait_for_users(self, number: int) -> None:
        for user in self.users.copy():
            user.wait_for_plane(number)
        if not self.slot_of(number):
            self._kept.pop(number, None)

    def forget(self) -> None:
        """Once all are revoked, and the plane has stopped."""
        self._kept.clear()

    def _set(self, number: int, grant: int) -> None:
        add_then_read(self._changes, 0, 0)  # as fences
        self._slots[number % SLOTS] = grant
        add_then_read(self._changes, 0, 0)
