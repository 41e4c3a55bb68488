"""Where a loader stands: what its state says, and where its next pass begins."""

from __future__ import annotations

from typing import NamedTuple


class Place(NamedTuple):
    epoch: int
    position: int = 0
    """How many rows of the epoch all ranks have been given."""


class Cursor:
    """Only the latest pass moves it, so an old iterator cannot disturb a new one."""

    def __init__(self) -> None:
        self.restore(Place(0))

    def restore(self, place: Place) -> None:
        self.saved: tuple[int, int] = place
        self.upcoming = place
        self._resumable: Place | None = place
        self._pass: object = None
        self._is_named = False

    def name_epoch(self, epoch: int) -> None:
        resumes = self._resumable is not None and self._resumable.epoch == epoch
        self.saved = self.upcoming = (
            self._resumable if resumes and self._resumable else Place(epoch)
        )
        self._is_named = True

    def begin(self, world_size: int) -> object:
        """Starts a pass at `upcoming`, and returns its token."""
        self.saved, self._pass, self._is_named = self.upcoming, object(), False
        # If the pass is abandoned, ranks that never began it must still agree with this one.
        self._resumable = self.upcoming if world_size > 1 else None
        self.upcoming = self._resumable or Place(self.upcoming.epoch + 1)
        return self._pass

    def deliver(self, token: object, epoch: int, position: int, is_last: bool) -> None:
        if token is self._pass:
            self.saved = epoch, position
            if is_last:
                self._leave_epoch(epoch)

    def exhaust(self, token: object, epoch: int) -> None:
        if token is self._pass:
            self._leave_epoch(epoch)
            self.saved = self.upcoming

    def _leave_epoch(self, epoch: int) -> None:
        self._resumable = None
        if not self._is_named:
            self.upcoming = Place(epoch + 1)
