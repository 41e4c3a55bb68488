"""Descriptor-list transfers between processes and hosts."""

from rowlane._transfer.agent import Agent
from rowlane._transfer.lists.descriptors import Descriptors
from rowlane._transfer.peer import Peer

__all__ = ["Agent", "Descriptors", "Peer"]
