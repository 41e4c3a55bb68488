"""Exactly shuffled batches from Parquet and Vortex files, faster than from decoded data in RAM."""

import importlib as _importlib
import typing as _typing

from rowlane import _posix, trace  # noqa: F401
from rowlane._dataset.dataset import Dataset, open
from rowlane._dataset.packs import open_packed
from rowlane._errors import Error
from rowlane._features.fitted import Features
from rowlane._features.kinds.bucket import bucket
from rowlane._features.kinds.clip import clip
from rowlane._features.kinds.column import column
from rowlane._features.kinds.hashed import hashed
from rowlane._features.kinds.lists import ragged
from rowlane._features.kinds.log1p import log1p
from rowlane._features.kinds.row_index import row_index
from rowlane._features.kinds.stack import stack
from rowlane._features.kinds.standardize import standardize
from rowlane._features.kinds.strings import binary, text
from rowlane._features.kinds.time import time
from rowlane._features.kinds.valid import valid
from rowlane._features.kinds.vocab import vocab
from rowlane._features.ragged import Ragged
from rowlane._formats.text.options import csv
from rowlane._index import gather, scatter_add
from rowlane._loader.budget import Budget
from rowlane._loader.loader import Loader
from rowlane._loader.mixing.mixture import mix
from rowlane._queue import Event, Queue
from rowlane._stores.concat import concat
from rowlane._stores.rows import Rows
from rowlane._stores.zip import zip
from rowlane._transfer import Agent, Descriptors, Peer

__all__ = [
    "Agent",
    "Budget",
    "Dataset",
    "Descriptors",
    "Error",
    "Event",
    "Features",
    "Loader",
    "Peer",
    "Queue",
    "Ragged",
    "Rows",
    "binary",
    "bucket",
    "clip",
    "column",
    "concat",
    "csv",
    "gather",
    "hashed",
    "log1p",
    "mix",
    "open",
    "open_packed",
    "ragged",
    "row_index",
    "scatter_add",
    "stack",
    "standardize",
    "text",
    "time",
    "trace",
    "valid",
    "vocab",
    "zip",
]

if _typing.TYPE_CHECKING:
    from rowlane import distributed as distributed
    from rowlane import nn as nn
else:  # hidden from type checkers, which would take any misspelt name for an attribute

    def __getattr__(name: str) -> object:
        if name in ("nn", "distributed"):  # they import torch
            return _importlib.import_module(f"rowlane.{name}")
        raise AttributeError(f"module 'rowlane' has no attribute {name!r}")
