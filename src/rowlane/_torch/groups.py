"""The key-value store of torch's default process group."""

from __future__ import annotations

import os
import sys

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def default_group() -> object:
    return sys.modules["torch.distributed"].group.WORLD


class GroupStore:
    """Keys under a prefix of their own, with text as values. No call waits for another rank."""

    def __init__(self, prefix: str) -> None:
        from rowlane._torch.private import group_timeout

        dist = sys.modules["torch.distributed"]
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        store = innermost = dist.group.WORLD.get_group_store()
        while isinstance(innermost, dist.PrefixStore):
            innermost = innermost.underlying_store
        is_remote = isinstance(innermost, dist.TCPStore)
        if is_remote and _is_forked and hasattr(store, "clone"):
            store = store.clone()  # the connection may be the parent's
        is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.is_hosted_by_a_rank = is_remote and not is_launchers
        # A store that the user made keeps its own timeout, so the group's comes first.
        self.timeout: float = group_timeout(dist.group.WORLD) or store.timeout.total_seconds()
        # The launcher's store outlives the processes that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"{prefix}/{attempt}", store)

    def get(self, key: str) -> str:
        """Empty if the key has not been set."""
        return str(self._store.get(key), "utf-8") if self._store.check([key]) else ""

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def append(self, key: str, value: str) -> None:
        self._store.append(key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))
