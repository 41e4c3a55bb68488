"""Threads, forks, and the memory of results."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import refused, run_python

import rowlane as rl
from rowlane._index.cpu import shortcut
from rowlane._system import recycling


def test_callers_on_several_threads_get_their_own_results():
    def work(seed):
        indices = np.random.default_rng(seed).integers(0, 100, 40_000)
        table, values = torch.zeros(100, 32), torch.full((40_000, 32), float(seed))
        for _ in range(5):
            rl.scatter_add(table, indices, values)
            rows = rl.gather(table, indices)
        return np.array_equal(rows[:, 31], 5 * seed * np.bincount(indices)[indices])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 9)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_indices_that_change_during_a_call_cannot_lead_outside_the_table(dtype):
    memory, indices = np.zeros((300, 16), dtype), np.zeros(50_000, np.int64)
    values, stop = np.full((50_000, 16), 2.0**-20, dtype), threading.Event()

    def meddle():
        while not stop.wait(1e-4):
            indices[-1] = 150 - indices[-1]

    thread, finished = threading.Thread(target=meddle), 0
    thread.start()
    try:
        while finished < 30:
            try:
                rl.scatter_add(memory[:100], indices, values)
                finished += 1
            except IndexError:
                pass
    finally:
        stop.set()
        thread.join()
    assert not memory[100:].any()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [3001, 20_001])
def test_kernels_find_torchs_threads(count, threads, monkeypatch, request):
    monkeypatch.delenv("ROWLANE_THREADS")
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    table, indices = torch.arange(99.0 * 32).view(99, 32), torch.arange(count) % 99
    for _ in range(2):
        rows = rl.gather(table, indices)
        assert torch.equal(rows, table[indices])
        expected = table.index_add(0, indices, rows.fill_(1))
        rl.scatter_add(table, indices, rows)
        assert torch.equal(table, expected)
    assert shortcut.copy(table, indices, rows) is rows or sys.platform != "linux"
    indices[-1] = 99
    with refused(IndexError, "index 99"):
        rl.gather(table, indices)


def test_forked_children_work_whoever_used_threads_before():
    code = """
        import os, signal
        import numpy as np, torch

        def work():
            import rowlane as rl
            table, indices = np.zeros((64, 64), "f4"), np.arange(32_768) % 64
            rl.scatter_add(table, indices, np.ones((32_768, 64), "f4"))
            return (rl.gather(table, indices) == 512).all()

        def in_child():
            if (child := os.fork()) == 0:
                signal.alarm(100)
                os._exit(0 if work() else 1)
            return os.waitpid(child, 0)[1] == 0

        del os.environ["ROWLANE_THREADS"]  # so that kernels look for torch's threads themselves
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()  # OpenMP now has a thread, which no child inherits
        print(in_child(), work(), in_child())
        loader = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=lambda _: bool(work()), multiprocessing_context="fork"
        )
        print(*loader, torch.get_num_threads())
    """
    assert run_python(code) == "True True True\nTrue 2\n"


def test_kernels_load_on_first_use_and_only_nn_needs_torch():
    code = """
        import sys
        import numpy as np, rowlane as rl
        assert "rowlane._index.cpu" not in sys.modules
        table = np.zeros((2, 16), "f4")
        for _ in range(2):
            rl.scatter_add(table, np.arange(100_000) % 2, np.ones((100_000, 16), "f4"))
        print(rl.gather(table, [1])[0, 0], "torch" in sys.modules)
        sys.modules["torch"] = None
        try:
            rl.nn
        except ImportError as error:
            print(isinstance(error, rl.Error), error)
    """
    assert run_python(code).startswith("100000.0 False\nTrue rowlane.nn needs PyTorch")


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_large_result_is_reused_only_once_its_last_view_is_gone(wrap, monkeypatch):
    monkeypatch.setattr(recycling, "_pool", recycling._Pool())
    table = wrap(np.arange(3, dtype=np.float32).repeat(1024).reshape(3, 1024))

    def last_row(index):
        return np.asarray(rl.gather(table, np.full(3000, index))[-1])

    first, second = last_row(1), last_row(2)
    assert (first[0], second[0]) == (1, 2)
    address = first.ctypes.data
    del first
    assert last_row(0).ctypes.data == address
    assert second[0] == 2
