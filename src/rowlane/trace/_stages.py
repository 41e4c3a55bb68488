"""Adds up the time in each span, for a summary that needs no viewer."""

from __future__ import annotations

import collections

from rowlane.trace._events import Kind, Mark, TraceEvent, Track


class StageTimes:
    """A sink. Time in a span counts for the innermost one alone, summed over threads."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.unfused: dict[str, float] = collections.defaultdict(float)
        """By column, with the spans within."""
        self._open: dict[Track, list[Mark]] = collections.defaultdict(list)

    def write(self, events: list[TraceEvent]) -> None:
        for event in events:
            if not isinstance(event, Mark) or event.track.is_queue:
                continue
            begins = self._open[event.track]
            if event.kind is Kind.BEGIN:
                begins.append(event)
            elif event.kind is Kind.END and begins:
                begin = begins.pop()
                seconds = (event.time - begin.time) / 1e9
                self.seconds[begin.name] += seconds
                if begins:
                    self.seconds[begins[-1].name] -= seconds
                if begin.name == "unfused":
                    named = (mark.arguments or {} for mark in [begin, *reversed(begins)])
                    if column := next((one["column"] for one in named if "column" in one), None):
                        self.unfused[str(column)] += seconds
