import concurrent.futures
import gc
import random
import sys
import threading
import tracemalloc
import weakref

import pytest
from support import refused, run_python

import rowlane as rl
from rowlane._queue import WorkerPool, run_parts
from rowlane._queue.event import lock

LONG = 60


class Gate:
    """A command that runs until it is let go."""

    def __init__(self):
        self.started, self._open = threading.Event(), threading.Event()
        self.open = self._open.set

    def __call__(self):
        self.started.set()
        assert self._open.wait(LONG)


def fail():
    raise ZeroDivisionError("planted")


def test_an_in_order_queue_runs_one_command_at_a_time():
    gate, log = Gate(), []
    with rl.Queue() as queue:
        events = [queue.submit(gate), *(queue.submit(log.append, number) for number in range(100))]
        assert events[50].cancel()
        with refused(TimeoutError, "did not finish in 0.05 seconds"):
            events[-1].wait(0.05)
        assert (log, events[1].done()) == ([], False)
        gate.open()
    assert log == [number for number in range(100) if number != 49]


def test_an_out_of_order_queue_overtakes():
    gate = Gate()
    with rl.Queue(in_order=False) as queue:
        slow = queue.submit(gate)
        blocked, free = queue.submit(int, after=[slow]), queue.submit(abs, -2)
        free.wait(LONG)
        assert (free.result(), blocked.done()) == (2, False)
        gate.open()
    assert blocked.result() == 0


def test_commands_run_without_a_waiter():
    ran = threading.Event()
    queue = rl.Queue()
    queue.submit(ran.set, after=iter([queue.submit(int)]))
    assert ran.wait(LONG)


def test_a_wait_with_a_timeout_never_runs_the_command():
    with rl.Queue() as queue:
        for _ in range(100):
            (event := queue.submit(threading.get_ident)).wait(LONG)
            assert event.result() != threading.get_ident()


@pytest.mark.parametrize("seed", range(5))
def test_random_graphs_across_queues_and_threads(seed):
    interval, finished, events = sys.getswitchinterval(), set(), []
    queues = [rl.Queue(), rl.Queue(in_order=False), rl.Queue(in_order=False)]

    def command(name, earlier):
        assert name not in finished
        assert finished >= earlier
        finished.add(name)

    def submit_many(thread):
        rng = random.Random(f"{seed} {thread}")
        for number in range(400):
            after = dict(rng.sample(events[-20:], min(len(events), rng.randrange(3))))
            event = rng.choice(queues).submit(
                command, (thread, number), set(after), after=after.values()
            )
            events.append(((thread, number), event))
            if rng.random() < 0.2:
                event.wait(rng.choice([None, LONG]))

    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            list(threads.map(submit_many, range(3)))
        for queue in queues:
            queue.close()
    finally:
        sys.setswitchinterval(interval)
    assert len(finished) == 1200


def test_a_failure_follows_after_alone():
    with rl.Queue() as queue, rl.Queue() as other:
        failed = queue.submit(fail)
        early, unrelated = other.submit(int, after=[failed]), queue.submit(abs, -1)
        assert unrelated.result() == 1
        late = other.submit(int, after=[unrelated, early])
        for collect in late.wait, early.result, failed.wait:
            with pytest.raises(ZeroDivisionError, match="planted"):
                collect()


def test_an_uncollected_failure_is_raised_once_at_close():
    queue = rl.Queue()
    queue.submit(fail), queue.submit(sys.exit)
    last = queue.submit(int)
    with pytest.raises(ZeroDivisionError) as caught:
        queue.close()
    assert last.done()
    assert "1 more" in caught.value.__notes__[0]
    queue.close()
    with refused(ValueError, "closed"):
        queue.submit(int)


def test_cancelling():
    gate = Gate()
    with rl.Queue() as queue:
        running, waiting = queue.submit(gate), queue.submit(fail)
        dependant, unrelated = queue.submit(fail, after=[waiting]), queue.submit(int)
        assert gate.started.wait(LONG)
        assert (running.cancel(), waiting.cancel(), waiting.cancel()) == (False, True, True)
        with refused(concurrent.futures.CancelledError, "cancelled"):
            dependant.wait()
        gate.open()
        assert (unrelated.result(), unrelated.cancel()) == (0, False)


def test_an_error_in_the_block_cancels_what_has_not_started():
    gate, events = Gate(), []

    def block():
        with rl.Queue() as queue:
            events.extend([queue.submit(gate), queue.submit(fail)])
            gate.started.wait(LONG)
            threading.Timer(0.2, gate.open).start()
            raise KeyError

    with pytest.raises(KeyError):
        block()
    assert events[0].done()
    with pytest.raises(concurrent.futures.CancelledError):
        events[1].wait()


def test_commands_may_wait_for_commands():
    with rl.Queue(in_order=False) as queue:

        def nested(depth):
            inner = queue.submit(nested, depth - 1, after=[queue.submit(int)]) if depth else None
            return 1 + inner.result() if inner else 0

        assert [event.result() for event in [queue.submit(nested, 12) for _ in range(8)]] == [
            12
        ] * 8


def test_a_command_that_waits_behind_itself_is_refused():
    with rl.Queue() as queue, refused(ValueError, "cannot wait"):
        queue.submit(lambda: queue.submit(int).wait()).wait(LONG)


def test_any_event_with_synchronize_is_a_dependency():
    class DeviceEvent:
        def synchronize(self):
            log.append("device")

    log = []
    with rl.Queue() as queue:
        queue.submit(log.append, "host", after=[DeviceEvent()])
    assert log == ["device", "host"]


def test_finished_events_hold_no_arguments_and_queues_no_events():
    class Payload:
        pass

    with rl.Queue() as queue:
        payload = Payload()
        first = queue.submit(id, payload)
        last = queue.submit(int, after=[first])
        watched = [weakref.ref(payload), weakref.ref(first)]
        last.wait()
        queue.close()
        for worker in [one for one in threading.enumerate() if one.name == queue._workers.name]:
            worker.join(LONG)
        del payload, first
        assert [one() for one in watched] == [None, None]


@pytest.mark.parametrize("first", [int, fail])
def test_a_long_chain_needs_no_recursion(first):
    gate = Gate()
    gc.disable()
    try:
        with rl.Queue(in_order=False) as queue:
            event = queue.submit(first, after=[queue.submit(gate)])
            for _ in range(200_000):
                event = queue.submit(int, after=[event])
            gate.open()
            with pytest.raises(ZeroDivisionError):
                1 / event.result()
    finally:
        gc.enable()


def test_a_running_chain_holds_no_memory():
    with rl.Queue() as queue:
        event = queue.submit(int)
        tracemalloc.start()
        for _ in range(20_000):
            (event := queue.submit(bytes, 1000, after=[event])).wait()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 100_000


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda queue: queue.submit(3), "must be callable"),
        (lambda queue: queue.submit(int, after=[3]), "takes events, not 3"),
        (lambda queue: queue.submit(int, after=queue.submit(int)), r"after=\[event\]"),
        (lambda queue: queue.submit(int, after=None), "takes a list"),
        (lambda queue: queue.submit(int).wait("soon"), "timeout must be"),
        (lambda queue: rl.Queue(device="meta"), "on the CPU or on CUDA"),
    ],
)
def test_mistakes_are_named(act, message):
    with rl.Queue() as queue, refused(ValueError, message):
        act(queue)


def test_exit_finishes_submitted_work():
    code = """
        import time, rowlane as rl
        queue = rl.Queue()
        queue.submit(time.sleep, 0.3), queue.submit(print, "finished")
    """
    assert run_python(code) == "finished\n"


def test_a_forked_child_has_working_queues_and_repeats_nothing():
    code = """
        import os, threading, rowlane as rl
        queue, gate = rl.Queue(), threading.Event()
        queue.submit(gate.wait)
        pending = queue.submit(print, "once")
        if os.fork() == 0:
            try:
                pending.wait()
            except rl.Error as error:
                print(error)
            queue.submit(print, "child").wait(60)
        else:
            os.wait(), gate.set()
    """
    assert run_python(code).splitlines() == [
        "the command belongs to the parent process",
        "child",
        "once",
    ]


def test_ctrl_c_at_any_moment_leaves_queues_usable():
    code = """
        import faulthandler, random, signal, rowlane as rl

        def interrupt(*details):
            global armed
            armed = False  # Python itself drops an interrupt that strikes a weakref callback
            raise KeyboardInterrupt

        def submit_until_interrupted(queue):
            global armed
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            while armed:  # from this line, Python 3.13 passes over the handlers of its own function
                first = queue.submit(int)
                kept.submit(int, after=[first]), queue.submit(int, after=[first]).wait()

        faulthandler.dump_traceback_later(40, exit=True)
        signal.signal(signal.SIGALRM, interrupt)
        rng, kept = random.Random(0), rl.Queue()
        for _ in range(3000):
            try:
                with rl.Queue(in_order=rng.random() < 0.5) as queue:
                    submit_until_interrupted(queue)
            except KeyboardInterrupt:
                pass
        kept.submit(print, "usable").wait(60)
        try:
            kept.close()
        except KeyboardInterrupt:  # the failure of a command that was interrupted
            pass
    """
    assert run_python(code) == "usable\n"


def test_interrupted_passes_leave_no_threads():
    code = """
        import gc, random, signal, threading, time, numpy as np, rowlane as rl
        from rowlane._queue import workers

        def interrupt(*details):
            global armed
            armed = False
            raise KeyboardInterrupt

        def load_until_interrupted():
            global armed
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
            while armed:
                list(rl.Loader(rows, 1000, shuffle="block"))

        workers.IDLE_SECONDS = 0.1
        rng, rows = random.Random(0), rl.open({"i": np.arange(50_000)}).pack(["i"])
        list(rl.Loader(rows, 1000, shuffle="block"))
        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(800):
            try:
                load_until_interrupted()
            except KeyboardInterrupt:
                pass
        gc.collect()
        deadline = time.monotonic() + 20
        while threading.active_count() > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        print([thread.name for thread in threading.enumerate()])
    """
    assert run_python(code) == "['MainThread']\n"


@pytest.mark.parametrize("closer", ["the lock's holder", "another thread"])
def test_a_pool_that_is_closed_while_the_graph_is_locked_stops(closer):
    gate, pool = Gate(), WorkerPool("closing", workers=1)
    running, waiting = pool.submit(gate), pool.submit(fail)
    assert gate.started.wait(LONG)
    with concurrent.futures.ThreadPoolExecutor(1) as other, lock:
        other.submit(
            pool.close_later
        ).result() if closer == "another thread" else pool.close_later()
    with refused(concurrent.futures.CancelledError, "cancelled"):
        waiting.wait(10)
    gate.open()
    running.wait(LONG)


def test_parts_all_stop_before_an_error_is_raised():
    running = []

    def work(part):
        running.append(part)
        try:
            while part == 0:
                yield 1
            fail()
        finally:
            running.remove(part)

    with pytest.raises(ZeroDivisionError):
        run_parts(work, range(50), label=None)
    assert running == []
