"""Queues and spans on a device's streams. Without a GPU, threads stand in for those."""

import contextlib
import threading
import time
import types
import weakref

import host_streams
import numpy as np
import pytest
import torch
from support import refused

import rowlane as rl
from rowlane.trace import _device, _recorder
from rowlane.trace._device import device_span
from rowlane.trace._events import Kind, Mark, now

PAUSE = 0.1


@pytest.fixture
def gpu(torch_device, monkeypatch):
    """`later(function)` queues a pause, and then the function's work, on the current stream."""
    if torch_device == "cpu":
        host_streams.install(monkeypatch)
    resolved = torch.empty(0, device=torch_device).device
    api = torch.get_device_module(resolved)

    def later(function, pause=PAUSE):
        if torch_device == "cpu":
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


def test_a_command_is_done_when_its_work_on_the_stream_is(gpu):
    x, streams = torch.zeros(1, device=gpu.device), []

    def command(amount):
        streams.append(gpu.api.current_stream(gpu.device))
        gpu.later(lambda: x.mul_(2).add_(amount))
        return x

    with rl.Queue(device=gpu.device) as queue, rl.Queue() as host:
        first, second = queue.submit(command, 1), queue.submit(command, 2)
        seen = host.submit(x.tolist, after=[second])
        with refused(TimeoutError, "did not finish"):
            second.wait(PAUSE / 2)
        assert not second.done()
        assert second.result() is x
        assert (first.done(), x.tolist(), seen.result()) == (True, [4], [4])
    assert streams[0] == streams[1] != gpu.api.current_stream(gpu.device)


@pytest.mark.parametrize("kind", ["command", "event", "submitter"])
def test_dependencies_wait_on_the_stream_and_not_on_the_host(gpu, kind):
    x, y = torch.zeros(2, 1, device=gpu.device)
    y.copy_(x.fill_(0))  # a first launch loads its kernel, and may synchronise
    produce, has_started = lambda: gpu.later(lambda: x.fill_(7), 4 * PAUSE), threading.Event()

    def consume():
        has_started.set()
        gpu.later(lambda: y.copy_(x), 0)

    with rl.Queue(device=gpu.device, in_order=False) as queue:
        if kind == "command":
            is_done = (earlier := queue.submit(produce)).done
        else:
            stream = gpu.api.Stream(gpu.device) if kind == "event" else gpu.api.current_stream()
            with gpu.api.stream(stream):
                produce()
                (earlier := gpu.api.Event()).record(stream)
            is_done = earlier.query
        queue.submit(consume, after=[] if kind == "submitter" else [earlier])
        assert has_started.wait(10)
        assert not is_done()
    assert y.tolist() == [7]


def test_arguments_live_until_the_stream_has_used_them_and_no_longer(gpu):
    tensor, has_started = torch.zeros(1, device=gpu.device), threading.Event()
    is_alive = weakref.ref(tensor)
    with rl.Queue(device=gpu.device) as queue:
        event = queue.submit(lambda tensor: gpu.later(int, 3 * PAUSE), tensor)
        queue.submit(has_started.set)
        del tensor
        assert has_started.wait(10)
        assert is_alive() is not None
    assert (event.done(), is_alive()) == (True, None)


def test_failures_and_cancellations_follow_after_on_a_stream(gpu):
    x, gate = torch.zeros(1, device=gpu.device), threading.Event()

    def fail():
        gpu.later(lambda: x.fill_(1))
        raise KeyError("late")

    queue = rl.Queue(device=gpu.device)
    with rl.Queue() as host:
        blocked = queue.submit(int, after=[host.submit(gate.wait)])
        follower = queue.submit(int, after=[blocked])
        assert (blocked.cancel(), follower.done()) == (True, True)
        gate.set()
    failed = queue.submit(fail)
    with pytest.raises(KeyError, match="late"):
        queue.submit(int, after=[failed]).wait()
    assert (failed.done(), x.tolist(), queue.submit(int, "3").result()) == (True, [1], 3)
    with refused(TypeError, "takes events, not 3"):
        queue.submit(int, after=[3])
    queue.submit(int, "uncollected")
    with pytest.raises(ValueError, match="uncollected"):
        queue.close()
    with refused(ValueError, "closed"):
        queue.submit(int)


def test_an_error_in_the_block_waits_for_what_has_been_launched(gpu):
    x, has_started = torch.zeros(1, device=gpu.device), threading.Event()
    with contextlib.suppress(KeyError), rl.Queue(device=gpu.device) as queue:
        launched = queue.submit(lambda: (gpu.later(lambda: x.fill_(1)), has_started.set()))
        has_started.wait(10)
        raise KeyError
    assert (launched.done(), launched.cancel(), x.tolist()) == (True, False, [1])


def test_a_trace_shows_commands_on_their_stream(gpu):
    events = []
    with recorded(events), rl.Queue(device=gpu.device) as queue:
        queue.submit(gpu.later, int)
    [(begin, end)] = on_streams(events).values()
    assert (begin.name, end.time - begin.time > PAUSE / 2 * 1e9) == ("later", True)


def test_a_transfer_follows_the_stream_of_its_caller(gpu, monkeypatch):
    monkeypatch.delenv("ROWLANE_HOST", raising=False)
    table, values = np.zeros(2, np.float32), torch.zeros(2, device=gpu.device)
    offered = torch.zeros(2, device=gpu.device)
    with rl.Agent() as agent:
        agent.register("host", table, writable=True)
        peer = agent.connect(agent.ticket())
        peer.scatter("host", [0, 1], values).wait()  # compiles
        gpu.later(lambda: values.fill_(7))
        peer.scatter("host", [0, 1], values).wait()
        gpu.later(lambda: offered.fill_(8))
        agent.register("device", offered)
        peer.gather("device", [0], out=table[1:]).wait()
    assert table.tolist() == [7, 8]
