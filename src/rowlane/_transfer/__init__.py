"""Descriptor-list transfers between processes and hosts."""

from rowlane._transfer.agent import Agent
from rowlane._transfer.lists.descriptors import Descriptors

__all__ = ["Agent", "Descriptors"]
