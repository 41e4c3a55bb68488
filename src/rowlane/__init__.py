"""Exactly shuffled batches from Parquet and Vortex files, faster than from decoded data in RAM."""

import importlib as _importlib

from rowlane import trace
from rowlane._dataset.dataset import open
from rowlane._errors import Error
from rowlane._features.fitted import Features
from rowlane._features.ragged import Ragged
from rowlane._features.specs import column, hashed, ragged, row_index, stack, valid, vocab
from rowlane._index import gather, scatter_add
from rowlane._loader.loader import Loader
from rowlane._queue import Event, Queue
from rowlane._stores.concat import concat
from rowlane._stores.rows import open_packed
from rowlane._transfer import Agent, Descriptors

__all__ = [
    "Agent",
    "Descriptors",
    "Error",
    "Event",
    "Features",
    "Loader",
    "Queue",
    "Ragged",
    "column",
    "concat",
    "gather",
    "hashed",
    "open",
    "open_packed",
    "ragged",
    "row_index",
    "scatter_add",
    "stack",
    "trace",
    "valid",
    "vocab",
]


def __getattr__(name: str) -> object:
    if name in ("nn", "distributed"):  # they import torch
        return _importlib.import_module(f"rowlane.{name}")
    raise AttributeError(f"module 'rowlane' has no attribute {name!r}")
