"""Each suite is a module whose `run(preset)` yields results, having checked the values."""

from typing import NamedTuple


class Preset(NamedTuple):
    suites: tuple[str, ...]
    rounds: int
    rows: int
    large_rows: int | None


QUICK = ("instructions", "in_cache")
FULL = (
    *QUICK,
    "shuffle",
    "tables",
    "paths",
    "parquet_read",
    "packing",
    "vocabularies",
    "features",
    "first_epoch",
    "text",
    "strings",
    "bfloat16",
    "sparse",
    "concat",
    "in_place",
    "sequences",
    "mixtures",
    "views",
    "cold_blocks",
    "vortex_scan",
    "startup",
    "wide",
    "file_loaders",
    "queues",
    "tracing",
    "index",
    "embedding",
    "transfers",
    "small_transfers",
    "nixl_api",
    "ranks",
    "scaling",
)
PRESETS = {
    "quick": Preset(QUICK, 9, 200_000, None),
    "full": Preset(FULL, 11, 2_000_000, 20_000_000),
}
