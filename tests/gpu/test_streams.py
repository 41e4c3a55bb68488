"""Queues and spans on a device's streams. Without a GPU, threads stand in for those."""

import time
import types

import host_streams
import pytest
import torch

from rowlane.trace import _device, _recorder
from rowlane.trace._device import device_span
from rowlane.trace._events import Kind, Mark, now

PAUSE = 0.1


@pytest.fixture
def gpu(device, monkeypatch):
    """`later(function)` queues a pause, and then the function's work, on the current stream."""
    if device == "cpu":
        host_streams.install(monkeypatch)
    resolved = torch.empty(0, device=device).device
    api = torch.get_device_module(resolved)

    def later(function, pause=PAUSE):
        if device == "cpu":
            api.current_stream().run(time.sleep, pause)
            api.current_stream().run(function)
        else:
            torch.cuda._sleep(int(pause * 2e9))  # cycles
            function()

    return types.SimpleNamespace(device=resolved, api=api, later=later)


def recorded(events):
    return _recorder.attached(types.SimpleNamespace(write=events.extend))


def on_streams(events):
    tracks = {}
    for event in events:
        if isinstance(event, Mark) and " stream " in event.track.name:
            tracks.setdefault(event.track, []).append(event)
    return tracks


def test_a_span_has_the_devices_times_on_the_track_of_its_stream(gpu):
    events, streams = [], [gpu.api.Stream(gpu.device) for _ in range(2)]
    gpu.later(int, 0)  # a first launch loads its kernel
    with recorded(events):
        start = now()
        for number, stream in enumerate(streams):
            with gpu.api.stream(stream):
                gpu.later(int)
                with device_span("outer", gpu.device, {"number": number}):
                    with device_span("inner", gpu.device):
                        gpu.later(int)
                    gpu.later(int, 0)
    stop, tracks = now(), on_streams(events)
    assert [track.name for track in tracks] == [
        f"{gpu.device} stream {stream.stream_id}" for stream in streams
    ]
    for number, marks in enumerate(tracks.values()):
        assert [(mark.kind, mark.name, mark.arguments) for mark in marks] == [
            (Kind.BEGIN, "outer", {"number": number}),
            (Kind.BEGIN, "inner", None),
            (Kind.END, "", None),
            (Kind.END, "", None),
        ]
        times = [mark.time for mark in marks]
        assert start + PAUSE / 2 * 1e9 < times[0] < times[1] < times[2] < times[3] < stop
        assert times[2] - times[1] > PAUSE / 2 * 1e9
    assert [event.name for event in events if event.track.thread].count("inner") == 2


def test_finished_spans_are_written_as_the_job_goes_on(gpu, monkeypatch):
    monkeypatch.setattr(_device, "COLLECT_NANOSECONDS", 0)
    events = []
    with recorded(events):
        with pytest.raises(KeyError), device_span("failing", gpu.device):
            raise KeyError
        gpu.api.current_stream(gpu.device).synchronize()
        gpu.later(int, 3 * PAUSE)
        with device_span("queued", gpu.device):
            pass
        _recorder.active.flush()
        assert [mark.name for mark in on_streams(events).popitem()[1]] == ["failing", ""]
    assert [mark.name for mark in on_streams(events).popitem()[1]] == ["failing", "", "queued", ""]


def test_a_span_on_the_host_is_a_plain_one():
    events = []
    with recorded(events), device_span("a", None), device_span("b", torch.device("cpu"), {"x": 1}):
        pass
    assert [(event.name, event.arguments) for event in events[:2]] == [("a", {}), ("b", {"x": 1})]
    assert len(events) == 4
