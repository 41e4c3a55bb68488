"""The loggers that NIXL's clients write to."""

from __future__ import annotations

import logging
import os
import sys

__all__ = ["get_logger"]

_LEVELS = {"TRACE": logging.DEBUG, **logging.getLevelNamesMapping()}


def get_logger(name: str) -> logging.Logger:
    """A logger below "nixl". Unless that has a handler, it prints from `NIXL_LOG_LEVEL` up."""
    root = logging.getLogger("nixl")
    if not root.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        root.addHandler(handler)
        root.setLevel(_LEVELS.get(os.environ.get("NIXL_LOG_LEVEL", "").upper(), logging.INFO))
        root.propagate = False
    return root.getChild(name.lstrip("_"))
