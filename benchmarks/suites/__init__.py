"""Each suite is a module whose `run(preset)` yields results, having checked the values."""

from typing import NamedTuple


class Preset(NamedTuple):
    suites: tuple[str, ...]
    rounds: int
    rows: int
    large_rows: int | None


PRESETS = {
    "quick": Preset(("shuffle", "packing"), 9, 500_000, None),
    "full": Preset(
        ("shuffle", "tables", "packing", "startup", "file_loaders"), 11, 2_000_000, 20_000_000
    ),
}
