"""A line of JSON for all that happens, written at once, so that a killed part loses nothing."""

import contextlib
import json
from pathlib import Path

FILE = "results.jsonl"
VARIABLE = "ROWLANE_GPU_JOURNAL"
"""Tells the process of a part where the journal is."""


def add(path: Path | str, part: str, **entry) -> None:
    with open(path, "ab", buffering=0) as file:  # one write, since parts run side by side
        file.write(json.dumps({"part": part, **entry}).encode() + b"\n")


def read(path: Path) -> list[dict]:
    entries = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a full disk may have cut it short
            entries.append(json.loads(line))
    return entries
