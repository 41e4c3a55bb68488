"""Vortex in four steps: parse, validate, plan, and leave it to `_decode` to run."""

from rowlane._formats.vortex.reader import VortexReader

__all__ = ["VortexReader"]
