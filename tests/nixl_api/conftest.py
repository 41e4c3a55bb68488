from transfer.conftest import collect_ignore_glob, on_loopback, spawn

__all__ = ["collect_ignore_glob", "on_loopback", "spawn"]
