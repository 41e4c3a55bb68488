"""Ranks confirm that they began an epoch alike.

They do so through their group's key-value store. A collective would not do, since one rank may
peek, and ranks may interleave their Loaders in any order. A pass is known by a digest of its
description. Each rank signs the list under that digest, and finishes only once all have signed.
While it waits it shows its unconfirmed passes, so that the others can name a difference.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import math
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from rowlane._errors import ArgumentError, PeerLostError, WaitTimeoutError
from rowlane._torch.groups import GroupStore, default_group

if TYPE_CHECKING:
    from rowlane._stores.store import Store

POLL_SECONDS = 0.01
DIFFERENCE_SECONDS = 2.0
"""A rank that shows another pass for this long is not merely on its way to ours."""
WARN_SECONDS = 60.0
LINGER_SECONDS = 10.0
COMPARED_RANKS = 4
REMEDY = (
    "Build the Loader alike on every rank, and iterate over it on all of them. To load alone, "
    "pass world_size=1; for a subgroup, pass rank= and world_size=."
)

Description = Mapping[str, object]


class _Ledger:
    """This process's passes in one group."""

    def __init__(self) -> None:
        self.store, self.process = GroupStore("rowlane/loader"), os.getpid()
        self.begun = collections.Counter[str]()
        self.finished = collections.Counter[str]()
        self.unconfirmed: list[Agreement] = []
        self.abandoned = collections.deque[tuple[str, int, Description]](maxlen=2)
        """The latest passes, if all of them were left before they were confirmed."""
        self._shown = "[]"

    def signers(self, digest: str, turn: int) -> tuple[set[str], list[int]]:
        """The checksums of those who have signed a pass, and the ranks that have not."""
        pairs = [one.split(":") for one in self.store.get(f"{digest}/{turn}").split()]
        absent = set(range(self.store.size)) - {int(rank) for rank, _ in pairs}
        return {checksum for _, checksum in pairs}, sorted(absent)

    def show(self) -> None:
        shown = json.dumps([one.entry for one in self.unconfirmed])
        if shown != self._shown:
            self.store.set(f"shown/{self.store.rank}", shown)
            self._shown = shown


_ledgers = weakref.WeakKeyDictionary[object, _Ledger]()
os.register_at_fork(after_in_child=_ledgers.clear)


class Agreement:
    """One pass's confirmation. Nothing is sent before the first `check`, so a peek is unseen."""

    def __init__(self, describe: Callable[[Store], Description], rows: Store) -> None:
        group = default_group()
        self._ledger = _ledgers.get(group) or _ledgers.setdefault(group, _Ledger())
        self._describe, self._rows = describe, rows
        self._signed: list[str] = []
        self.entry: tuple[str, int, Description]
        """As other ranks are shown it: its first digest, its turn, and its latest description."""
        self._is_confirmed, self._poll_at = False, 0.0

    def check(self, is_last: bool) -> None:
        """Before a batch is delivered. Only the last one waits."""
        if not is_last and (self._is_confirmed or time.monotonic() < self._poll_at):
            return
        try:
            with _store_errors():
                if not self._signed:
                    self._sign(self._describe(self._rows))
                if is_last:
                    self._wait()
                    self._ledger.finished.update(self._signed)
                else:
                    self._poll(is_waiting=False)
        except BaseException as error:
            if isinstance(error, PeerLostError) and not is_last:
                self._poll_at = math.inf  # a pass that is broken off needs no confirmation
                return
            self._withdraw()  # but it stays shown, so that the other ranks fail too
            raise

    def close(self) -> None:
        """A garbage collection may call this, so it raises nothing."""
        if self._ledger.process == os.getpid() and self._withdraw():
            ledger = self._ledger
            ledger.abandoned.append(self.entry)
            with contextlib.suppress(RuntimeError, OSError):
                ledger.store.set(f"abandoned/{ledger.store.rank}", json.dumps([*ledger.abandoned]))
                self._leave()

    def _sign(self, description: Description) -> None:
        ledger, store = self._ledger, self._ledger.store
        self.description = description
        self.digest = digest = hashlib.sha256(json.dumps(description).encode()).hexdigest()[:32]
        # Ranks may have broken off like passes unequally often, but have all finished as many.
        self.turn = ledger.finished[digest] + 1
        ledger.begun[digest] += 1
        store.append(f"{digest}/{ledger.begun[digest]}", f"{store.rank}:{self._rows.checksum} ")
        if not self._signed:
            self._compare_abandoned()
            ledger.unconfirmed.append(self)
        self.entry = (
            (*self.entry[:2], description) if self._signed else (digest, self.turn, description)
        )
        self._signed.append(digest)
        self._began = self._poll_at = time.monotonic()
        self._compare_at, self._suspects = self._began, set[tuple[int, str]]()

    def _poll(self, is_waiting: bool) -> None:
        now = time.monotonic()
        listed, self._absent = self._ledger.signers(self.digest, self.turn)
        if self._absent:
            self._poll_at = now + max(POLL_SECONDS, (now - self._began) / 16)
            self._ledger.show()
            if now >= self._compare_at + DIFFERENCE_SECONDS / 2:
                self._compare_at = now + DIFFERENCE_SECONDS / 2
                self._compare(is_waiting)
        elif len(self._signed) == 1 and len(listed) > 1:
            # The samples agree and the bytes do not. Equal rows may be packed in other ways.
            self._sign({**self.description, "all": self._rows.content_digest})
            self._poll(is_waiting)
        else:
            self._is_confirmed = True
            self._ledger.abandoned.clear()
            self._withdraw()
            self._leave()

    def _compare(self, is_waiting: bool) -> None:
        """Raises if a rank is still in a pass that this one has not begun."""
        ledger, suspects = self._ledger, set[tuple[int, str]]()
        for rank in self._absent:
            shown = json.loads(ledger.store.get(f"shown/{rank}") or "[]")
            if not is_waiting and len(shown) + len(ledger.unconfirmed) > 2:
                continue  # nested passes, which may yet pair up
            for digest, turn, theirs in shown:
                wholes = {theirs.get("all"), self.description.get("all")} - {None}
                # One that has signed this pass's first digest may have left it, and gone ahead.
                is_other = ledger.begun[digest] < turn and (is_waiting or len(self._signed) == 1)
                if is_other or (digest == self.entry[0] and len(wholes) > 1):
                    if (rank, digest) in self._suspects:
                        raise ArgumentError(self._difference(self.description, rank, theirs))
                    suspects.add((rank, digest))
        self._suspects = suspects

    def _compare_abandoned(self) -> None:
        """Ranks that always break soon never wait, so they look back at their earlier passes."""
        ledger = self._ledger
        if len(ledger.abandoned) == ledger.abandoned.maxlen:
            digest, turn, own = ledger.abandoned[0]
            for rank in ledger.signers(digest, turn)[1][:COMPARED_RANKS]:
                theirs = json.loads(ledger.store.get(f"abandoned/{rank}") or "[]")
                if sum(ledger.begun[one] < count for one, count, _ in theirs) == 2:
                    raise ArgumentError(self._difference(own, rank, theirs[0][2]))

    def _difference(self, own: Description, rank: int, theirs: Description) -> str:
        names = [name for name in own if own[name] != theirs.get(name)]
        if len(names) > 1 and {"rows", "features"} & set(names):
            names = [name for name in names if name != "content"]
        unprintable = {
            "content": "their rows differ in content or sequence",
            "all": "their rows differ in content or sequence",
            "order": "order(epoch) gives them different rows, so draw from a generator that is "
            "seeded with the epoch",
        }
        differences = "; ".join(
            unprintable.get(name) or f"{name} is {own[name]!r} and {theirs.get(name)!r}"
            for name in names
        )
        return (
            f"ranks {self._ledger.store.rank} and {rank} did not begin this epoch alike, so rows "
            f"would repeat or never be seen: {differences}. {REMEDY}"
        )

    def _wait(self) -> None:
        store, has_warned = self._ledger.store, False
        for waited in _waiting():
            if not self._is_confirmed:
                self._poll(is_waiting=True)
            if self._is_confirmed:
                break
            if waited > store.timeout:
                raise WaitTimeoutError(f"{self._lateness(waited)} {REMEDY}")
            if waited > WARN_SECONDS and not has_warned:
                has_warned = True
                message = f"{self._lateness(waited)} If they are not merely slow: {REMEDY}"
                warnings.warn(message, RuntimeWarning, stacklevel=4)
        # The store ends with its host's process, which must not be before the others have read it.
        for waited in _waiting() if store.is_hosted_by_a_rank and store.rank == 0 else ():
            if store.add(self._left, 0) >= store.size or waited > LINGER_SECONDS:
                break

    def _lateness(self, waited: float) -> str:
        return (
            f"rank {self._ledger.store.rank} has waited {waited:.0f} s to finish epoch "
            f"{self.description['epoch']} of its Loader, which the ranks {self._absent} have not "
            "begun. It has only its own share of the rows."
        )

    @property
    def _left(self) -> str:
        return f"{self.digest}/{self.turn}/left"

    def _withdraw(self) -> bool:
        if is_listed := self in self._ledger.unconfirmed:
            self._ledger.unconfirmed.remove(self)
        return is_listed

    def _leave(self) -> None:
        self._ledger.show()
        if self._ledger.store.is_hosted_by_a_rank:
            self._ledger.store.add(self._left, 1)


def _waiting() -> Iterator[float]:
    """The seconds waited so far, with ever longer sleeps between."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(min(max(waited / 8, 1e-4), 0.25))


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    from torch.distributed import DistError

    try:
        yield
    except DistError as error:
        raise PeerLostError(
            "the process group's store is gone, so the ranks cannot confirm that they began this "
            f"epoch alike. If rank 0 has ended, let it wait in a barrier first. {REMEDY}"
        ) from error
