"""Streams that lag for as long as CUDA may: no work is finished until the host has waited for it.

The work itself runs at once. Each stream counts its steps, and knows which steps of the others come
before its next. So a missing wait is found on every run, and not only when a race is lost.
"""

import contextlib
import itertools
import threading
import time

_lock = threading.RLock()
_finished = {}
"""For each stream, the last step that the host has waited for."""
faults = []
"""Those that were found as memory was freed, where nothing can be raised."""
_numbers, _current = itertools.count(), threading.local()


def _merge(steps, others):
    with _lock:
        steps.update({one: max(step, steps.get(one, 0)) for one, step in others.items()})


def _is_over(stream, step):
    return step <= _finished.get(stream, 0)


class Stream:
    def __init__(self, device=None, priority=0):
        self.stream_id, self.before = next(_numbers), {self: 0}

    def __repr__(self):
        return f"stream {self.stream_id}"

    def step(self):
        with _lock:
            self.before[self] += 1
            _unfinished.add(self)
            return self.before[self]

    def follows(self, other, step):
        return step <= self.before.get(other, 0) or _is_over(other, step)

    def wait_event(self, event):
        _merge(self.before, event.before)

    def wait_stream(self, other):
        _merge(self.before, other.before)

    def synchronize(self):
        _merge(_finished, self.before)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.before, self._is_timed, self._time = {}, enable_timing, None

    def record(self, stream=None):
        with _lock:
            self.before, self._time = dict((stream or current_stream()).before), time.perf_counter()

    def query(self):
        return all(itertools.starmap(_is_over, self.before.items()))

    def synchronize(self):
        _merge(_finished, self.before)

    def elapsed_time(self, end):
        assert all(one._is_timed and one.query() for one in (self, end)), "an event has no time"
        return 1000 * (end._time - self._time)


_default, _unfinished = Stream(), set()


def current_stream(device=None):
    return getattr(_current, "stream", _default)


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    _current.stream = chosen or before
    try:
        yield
    finally:
        _current.stream = before


def synchronize(device=None):
    while _unfinished:
        _unfinished.pop().synchronize()


class Memory:
    """One allocation, under the rules of torch's caching allocators."""

    def __init__(self, *, is_pinned=False):
        self.is_pinned, self.recorded, self._uses = is_pinned, set(), {}
        self._home = None if is_pinned else current_stream()
        # The block may have been freed just now, while work that uses it is still queued.
        self._written = None if is_pinned else (self._home, self._home.before[self._home])

    def use(self, *, is_written):
        with _lock:
            here, earlier = current_stream(), self._uses.items() if is_written else ()
            for other, step in filter(None, [self._written, *earlier]):
                assert here.follows(other, step), f"{here} uses memory without waiting for {other}"
            self._uses[here] = step = here.step()
            self._written = (here, step) if is_written else self._written

    def __del__(self):
        for other, step in self._uses.items():
            is_over = self._home.follows(other, step) if self._home else _is_over(other, step)
            if not is_over and other not in self.recorded:
                faults.append(f"memory was freed while {other} may still use it")
