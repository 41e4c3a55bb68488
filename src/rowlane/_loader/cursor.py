"""Where a loader stands: what its state says, and where its next pass begins."""

from __future__ import annotations

from typing import NamedTuple

MAX_PEEKS = 4  # more in a row are a loop that takes one step an epoch


class Progress(NamedTuple):
    epoch: int
    position: int = 0
    """How many rows of the epoch all ranks have been given."""
    batches: int = 0
    """In how many steps."""


class Cursor:
    """Only the latest pass moves it, so an old iterator cannot disturb a new one.

    A pass is a peek until it delivers its second batch, or its last.
    """

    def __init__(self) -> None:
        self.restore(Progress(0))
        self.restored: Progress | None = None

    def restore(self, progress: Progress) -> None:
        self.saved: tuple[int, int, int] = progress
        self._following = self.restored = progress
        self._named: int | None = None
        self._peek: Progress | None = None
        self._peeks, self._peeked_with_others = 0, False
        self._pass: object = None

    def name_epoch(self, epoch: int) -> None:
        self._named, self._peeks = epoch, 0
        self.saved = self.upcoming(False)

    def upcoming(self, with_others: bool) -> Progress:
        """Where the next pass begins. Other ranks may not have seen this one's peek."""
        if self._named is not None:
            resumes = self.restored and self.restored.epoch == self._named
            return self.restored if self.restored and resumes else Progress(self._named)
        if self._peek and (with_others or self._peeked_with_others or self.restored):
            return self._peek
        return self._following

    def begin(self, with_others: bool) -> object:
        """Starts the upcoming pass, and returns its token."""
        self.saved = self._peek = start = self.upcoming(with_others)
        self._following, self._named = Progress(start.epoch + 1), None
        self._peeks, self._peeked_with_others = self._peeks + 1, with_others
        if self._peeks > MAX_PEEKS:
            self._peek = self.restored = None
        self._pass = object()
        return self._pass

    def deliver(self, token: object, progress: tuple[int, int, int], is_peek: bool) -> None:
        if token is self._pass:
            self.saved = progress
            if not is_peek:
                self._peek, self.restored, self._peeks = None, None, 0

    def exhaust(self, token: object) -> None:
        if token is self._pass:
            self._peek, self.restored, self._peeks = None, None, 0
            self.saved = self.upcoming(False)
