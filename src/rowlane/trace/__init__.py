"""Traces that open in ui.perfetto.dev: what rowlane does, beside spans of your own."""

from rowlane.trace._session import record
from rowlane.trace._spans import span

__all__ = ["record", "span"]
