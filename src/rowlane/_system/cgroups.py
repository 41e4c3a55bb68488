"""How much memory this process may use, page cache included."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a container or a scheduler's job says so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Of this process's groups and all above them. A container mounts its own as the top one."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = PurePosixPath(path.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:
                    yield root / "sys/fs/cgroup" / level / "memory.max"
                    yield root / "sys/fs/cgroup" / level / "memory.high"
                elif "memory" in controllers.split(","):
                    yield root / "sys/fs/cgroup/memory" / level / "memory.limit_in_bytes"
