"""Exactly shuffled batches from Parquet and Vortex files, faster than from decoded data in RAM."""

from rowlane import trace
from rowlane._dataset.dataset import open
from rowlane._errors import Error
from rowlane._features.fitted import Features
from rowlane._features.ragged import Ragged
from rowlane._features.specs import column, hashed, ragged, row_index, stack, valid, vocab
from rowlane._loader.loader import Loader
from rowlane._packed.rows import open_packed
from rowlane._queue import Event, Queue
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
    "hashed",
    "open",
    "open_packed",
    "ragged",
    "row_index",
    "stack",
    "trace",
    "valid",
    "vocab",
]
