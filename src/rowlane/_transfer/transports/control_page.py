"""The page that both ends of a connection on one host share, ahead of their ring.

Through it a peer uses mapped regions without a word to their owner, who can still wait for it.
"""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable

import numpy as np

from rowlane._errors import ProtocolError
from rowlane._system.memory import Array
from rowlane._system.shared import create_shared, map_shared
from rowlane._transfer.moving.cpu import add_then_read
from rowlane._transfer.silence import Silence
from rowlane._transfer.streaming.channel import RING_BYTES, Channel

# The owner writes the first two. Uses counts up on entering and on leaving, so it is odd between.
EPOCH, IS_TRACING, USES, PROGRESS = range(4)
_BYTES = mmap.PAGESIZE + RING_BYTES
_POLL_SECONDS = 0.001


class ControlPage:
    def __init__(self, memory: Array, channel: Channel) -> None:
        self.words = memory[:32].view(np.int64)
        channel.use_ring(memory[mmap.PAGESIZE :])

    @staticmethod
    def offer(channel: Channel) -> ControlPage:
        memory, descriptor = create_shared(_BYTES, others_may_write=True)
        try:
            channel.send_descriptor(descriptor)
        finally:
            os.close(descriptor)
        return ControlPage(memory, channel)

    @staticmethod
    def accept(channel: Channel) -> ControlPage:
        return ControlPage(receive_memory(channel, _BYTES, writable=True), channel)

    def release(self) -> None:
        """Lets go of the mapping, even if something still refers to this."""
        self.words = self.words.copy()

    def show_tracing(self, is_tracing: bool) -> None:
        self.words[IS_TRACING] = is_tracing

    def revoke(self) -> int:
        """Starts a new epoch, and returns the count of uses."""
        return add_then_read(self.words, EPOCH, USES)

    def wait_for_use(self, uses: int, patience: float, is_gone: Callable[[], bool]) -> bool:
        """For the one that was under way at that count, if any. False if it stalls."""
        progress, silence = None, Silence()
        while uses % 2 and self.words[USES] == uses and not is_gone():
            if self.words[PROGRESS] != progress:
                progress, silence = self.words[PROGRESS], Silence()
            elif silence.seconds() > patience:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    @property
    def epoch(self) -> int:
        return self.words.item(EPOCH)

    @property
    def owner_is_tracing(self) -> bool:
        return self.words.item(IS_TRACING) != 0

    def enter(self) -> int:
        """Begins a use of the mappings, and returns the epoch that it falls in."""
        return add_then_read(self.words, USES, EPOCH)

    def show_progress(self) -> None:
        self.words[PROGRESS] = time.monotonic_ns()

    def leave(self) -> None:
        add_then_read(self.words, USES, EPOCH)


def receive_memory(channel: Channel, nbytes: int, *, writable: bool) -> Array:
    descriptor = channel.receive_descriptor()
    try:
        return map_shared(descriptor, nbytes, writable=writable)
    except (OSError, ValueError, OverflowError) as error:
        raise ProtocolError(f"cannot map the memory of {channel.other}: {error}") from None
    finally:
        os.close(descriptor)
