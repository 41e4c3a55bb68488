"""Gather and scatter-add."""

from rowlane._index.functions import gather, scatter_add

__all__ = ["gather", "scatter_add"]
