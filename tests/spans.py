"""Looks at a trace without writing a file."""

import types

from rowlane.trace import _recorder


def spans_of(name, action):
    """The arguments of each span of this name that `action()` makes."""
    events = []
    with _recorder.attached(types.SimpleNamespace(write=events.extend)):
        action()
    return [event.arguments for event in events if event.name == name]
