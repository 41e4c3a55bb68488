"""Queues, events and the worker threads that all background work runs on."""

from rowlane._queue.event import Event
from rowlane._queue.parallel import Steps, run_parts
from rowlane._queue.pool import WorkerPool
from rowlane._queue.queue import Queue

__all__ = ["Event", "Queue", "Steps", "WorkerPool", "run_parts"]
