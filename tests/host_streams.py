"""Streams and events for the host, with the interface and the ordering of CUDA's.

torch's own for the CPU do nothing. Here a thread runs each stream's work in order, so that code
which forgets to wait gives wrong results, as it would on a GPU.
"""

import concurrent.futures
import contextlib
import itertools
import threading
import time

_numbers, _current = itertools.count(), threading.local()


class Stream:
    def __init__(self, device=None, priority=0):
        self.stream_id = next(_numbers)
        self.run = concurrent.futures.ThreadPoolExecutor(1).submit

    def wait_event(self, event):
        if event.reached is not None:
            self.run(event.reached.result)

    def synchronize(self):
        self.run(int).result()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.reached = None

    def record(self, stream=None):
        self.reached = (stream or current_stream()).run(time.perf_counter)

    def query(self):
        return self.reached is None or self.reached.done()

    def synchronize(self):
        if self.reached is not None:
            self.reached.result()

    def elapsed_time(self, end):
        assert self.query(), "the first event has not happened"
        assert end.query(), "the second event has not happened"
        return 1000 * (end.reached.result() - self.reached.result())


_default = Stream()


def current_stream(device=None):
    return getattr(_current, "stream", _default)


def default_stream(device=None):
    return _default


@contextlib.contextmanager
def stream(chosen):
    before, _current.stream = current_stream(), chosen
    try:
        yield
    finally:
        _current.stream = before


def is_current_stream_capturing():
    return False


def install(monkeypatch):
    """Puts them in `torch.cpu`, and has traces and queues use them."""
    import torch

    from rowlane.trace import _device

    functions = current_stream, default_stream, stream, is_current_stream_capturing
    for part in Stream, Event, *functions:
        monkeypatch.setattr(torch.cpu, part.__name__, part, raising=False)
    monkeypatch.setattr(_device, "STREAM_DEVICES", {"cpu"})
