"""How kernels are launched, and that the interpreter and the simulation refuse what a GPU would."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from simulated_cuda import streams
from triton.runtime.errors import InterpreterError

from rowlane._torch.gpu import launch


def test_threads_do_not_compile_a_kernel_side_by_side(monkeypatch):
    class Slow:
        fn, compiles, is_compiled = object(), 0, False

        def __getitem__(self, grid):
            return self.run

        def run(self, **options):
            if not self.is_compiled:
                self.compiles += 1
                time.sleep(0.05)
                self.is_compiled = True

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    kernel = Slow()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: launch(kernel, (1,), torch.device("cuda")), range(4)))
    assert kernel.compiles == 1


@triton.jit
def shift_word(words, byte, count):
    word = (words.to(tl.pointer_type(tl.int8)) + byte).to(tl.pointer_type(tl.int64))
    tl.store(words, tl.load(word) << count.to(tl.int64))


@pytest.mark.parametrize(
    ("byte", "count", "message"),
    [
        (16, 2, "out of bounds"),
        (4, 2, "misaligned"),
        (8, 64, "shift is undefined"),
        (8, 1, "constexpr"),
    ],
)
def test_the_interpreter_refuses(simulated_gpu, byte, count, message):
    words = torch.tensor([0, 3], device=simulated_gpu)
    launch(shift_word, (1,), words.device, words, 8, 2)
    assert words.tolist() == [12, 3]
    with pytest.raises(InterpreterError, match=message):
        launch(shift_word, (1,), words.device, words, byte, count)


def test_the_simulation_refuses_tensors_in_the_wrong_place(simulated_gpu):
    host = torch.tensor([0, 1])
    there = host.to(simulated_gpu)
    for use, builtin, message in [
        (there.numpy, TypeError, "to NumPy"),
        (lambda: there + host, RuntimeError, "same device"),
        (lambda: host[there], RuntimeError, "same device"),
        (lambda: there.view(torch.uint64)[there], NotImplementedError, "uint64"),
        (lambda: launch(shift_word, (1,), there.device, host, 8, 2), ValueError, "cpu tensor"),
    ]:
        with pytest.raises(builtin, match=message):
            use()


def test_the_simulation_finds_a_missing_wait_and_an_early_free(simulated_gpu):
    words, side = torch.tensor([0, 3], device=simulated_gpu), torch.cuda.Stream()
    words.tolist()
    launch(shift_word, (1,), words.device, words, 8, 2)
    with torch.cuda.stream(side), pytest.raises(AssertionError, match="without waiting"):
        words.clone()
    words = torch.tensor([0, 3], device=simulated_gpu)  # the error's traceback holds the last
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        launch(shift_word, (1,), words.device, words, 8, 2)
    del words
    assert streams.faults.pop() == f"memory was freed while {side} may still use it"
