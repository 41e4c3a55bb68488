import random
import signal

import pytest
from support import run_python

import rowlane as rl
from rowlane._lock import Lock


def test_ctrl_c_never_leaves_a_lock_held():
    def take_over_and_over(lock):
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-4))
        while True:
            with lock:
                pass

    rng, handler = random.Random(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(500):
            with pytest.raises(KeyboardInterrupt):
                take_over_and_over(lock := Lock())
            assert not lock.is_held()
    finally:
        signal.signal(signal.SIGALRM, handler)


def test_a_child_forked_at_any_moment_of_a_first_batch_makes_its_own(tmp_path):
    code = """
        import os, signal, sys, threading, time, rowlane as rl

        def first_batch():
            return sorted(next(iter(rl.Loader(rl.open_packed(sys.argv[1]), 3)))["a"])

        (thread := threading.Thread(target=first_batch)).start()
        children = []
        while thread.is_alive() and len(children) < 8:
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(first_batch() != [5, 6, 7])
            children.append(child)
            time.sleep(0.001)
        print({os.waitpid(child, 0)[1] for child in children})
    """
    rl.open({"a": [5, 6, 7]}).pack(["a"], path=tmp_path / "rows")
    next(iter(rl.Loader(rl.open_packed(tmp_path / "rows"), 3)))  # fills the compile cache
    assert run_python(code, tmp_path / "rows") == "{0}\n"


def test_a_system_without_fcntl_is_told_which_systems_work():
    code = """
        import sys
        sys.modules["fcntl"] = None
        try:
            import rowlane
        except ImportError as error:
            print(error)
    """
    assert run_python(code) == "rowlane runs on Linux and macOS. On Windows, use WSL.\n"


def test_no_finalizer_can_hang_a_fork():
    code = """
        import faulthandler, gc, os, threading, time, rowlane as rl
        from numba.core.compiler_lock import global_compiler_lock

        def fork():
            if os.fork() == 0:
                with rl.Queue() as queue:
                    os._exit(queue.submit(gc.isenabled).result() != True)
            assert os.wait()[1] == 0 and gc.isenabled()

        def close_a_queue_within_a_compile():
            with global_compiler_lock:
                compiling.set(), time.sleep(0.1), rl.Queue().close()

        faulthandler.dump_traceback_later(30, exit=True)
        for allocations in range(5, 60, 10):  # until a collection, which is to come in mid-fork
            for _ in range(8):
                threading.Thread(target=time.sleep, args=[99], daemon=True).start()
            gc.collect(0), gc.set_threshold(10_000)
            (garbage := [threading.local()]).append(garbage)
            del garbage
            gc.set_threshold(gc.get_count()[0] + allocations)
            fork()
        compiling = threading.Event()
        threading.Thread(target=close_a_queue_within_a_compile).start(), compiling.wait(), fork()
        print("forked")
    """
    assert run_python(code) == "forked\n"
