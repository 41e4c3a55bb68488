import contextlib
import threading

import numpy as np
import pytest
import torch
from spans import spans_of
from support import assert_same

import rowlane as rl

IDS = torch.tensor([3, 0, 3, -1, 2, 3])
ALL = slice(None)


def step(key, x):
    x = x.detach().requires_grad_()
    out = x[key]
    out.backward(torch.arange(out.numel()).view(out.shape).to(out.dtype))
    return out.detach(), out.stride(), x.grad, x.grad.stride()


def adds_of(action):
    return len(spans_of("scatter_add", action))


@pytest.mark.parametrize(
    ("key", "is_covered"),
    [
        (IDS, True),
        (IDS.int().view(2, 3), True),
        (IDS.view(2, 3).T, True),
        ([1, 1], True),
        ((ALL, IDS), True),
        ((..., IDS.view(2, 3)), True),
        ((slice(1, 3), IDS, slice(None, None, 2)), True),
        ((None, 2, IDS), True),
        ((IDS, IDS), False),
        ((IDS, ALL, IDS), False),
        (torch.tensor([True, False, True, True]), False),
        (IDS[:0], False),
    ],
    ids=str,
)
def test_a_step_gives_what_torch_gives(key, is_covered):
    x = torch.arange(4 * 5 * 6.0).view(4, 5, 6)
    for table in x, x.transpose(1, 2), x.double() * 1j:
        expected = step(key, table)
        with rl.nn.accelerate():
            torch.testing.assert_close(step(key, table), expected, rtol=0, atol=0)
            assert adds_of(lambda table=table: step(key, table)) == is_covered


def test_equal_indices_in_an_inner_dimension():
    x, ids = torch.zeros(3, 40_000, requires_grad=True), torch.full((114_688,), 7)
    with rl.nn.accelerate():
        (span,) = spans_of("scatter_add", lambda: x[:, ids].sum().backward())
    assert span["indices"] == len(ids)
    assert x.grad[:, 7].tolist() == [114_688] * 3
    assert x.grad.count_nonzero() == 3


def test_large_gradients_start_from_zero_each_time():
    x, rng = torch.zeros(5000, 128, requires_grad=True), np.random.default_rng(0)
    with rl.nn.accelerate():
        for _ in range(3):
            ids, gradient = rng.integers(0, 5000, 3000), rng.random((3000, 128), np.float32)
            x.grad, expected = None, np.zeros(x.shape, np.float32)
            x[torch.from_numpy(ids)].backward(torch.from_numpy(gradient))
            np.add.at(expected, ids, gradient)
            assert_same(x.grad.numpy(), expected)


def test_index_put_adds_sets_and_counts_a_version():
    x = torch.zeros(4, 2)
    with rl.nn.accelerate():
        assert adds_of(lambda: x.index_put_((IDS,), torch.tensor(2.0), accumulate=True)) == 1
        assert x._version > 0
        x[torch.tensor([0, 1])] = 5
        x[torch.tensor([1, 1])] += 1
        assert x.new_zeros(2, dtype=torch.int8).tolist() == [0, 0]
    assert x[:, 0].tolist() == [5, 6, 2, 8]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x[IDS + 9],
        lambda x: x[IDS.float()],
        lambda x: x.index_put_((IDS + 1,), torch.ones(6, 2), accumulate=True),
        lambda x: x.index_put_((IDS,), torch.ones(5, 2), accumulate=True),
        lambda x: x.index_put_((IDS,), torch.ones(6, 2).double(), accumulate=True),
        lambda x: x.index_put_((IDS, IDS, IDS), torch.ones(6), accumulate=True),
    ],
)
def test_errors_are_torchs_own(misuse):
    errors = []
    for context in contextlib.nullcontext(), rl.nn.accelerate():
        with context, pytest.raises((IndexError, RuntimeError)) as caught:
            misuse(torch.zeros(4, 2))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_it_nests_holds_for_all_threads_and_ends():
    def one_step():
        thread = threading.Thread(target=step, args=(IDS, torch.ones(4)))
        thread.start()
        thread.join()

    with rl.nn.accelerate():
        with contextlib.suppress(KeyError), rl.nn.accelerate():
            raise KeyError
        assert adds_of(one_step) == 1
    assert adds_of(one_step) == 0


def test_other_threads_may_index_while_it_comes_and_goes():
    x, stop, results = torch.arange(4.0), threading.Event(), set()

    def keep_indexing():
        while not stop.is_set():
            results.add(tuple(x[IDS].tolist()))

    thread = threading.Thread(target=keep_indexing)
    thread.start()
    for _ in range(200):
        with rl.nn.accelerate():
            x[IDS]
    stop.set()
    thread.join()
    assert results == {(3, 0, 3, 3, 2, 3)}


def test_second_derivatives_pass_through():
    x = torch.rand(2, 4, dtype=torch.float64, requires_grad=True)
    with rl.nn.accelerate():
        assert torch.autograd.gradgradcheck(lambda x: x[:, IDS].square(), x)


def test_operands_that_overlap_are_refused_as_torch_does():
    x = torch.tensor([1, 0])
    for indices, values in (x.clone(), x), (x, x.clone()):
        with rl.nn.accelerate(), pytest.raises(RuntimeError, match="single memory location"):
            x.index_put_((indices,), values, accumulate=True)


def test_a_hook_gets_the_zeros_that_it_asks_for():
    made, x = [], torch.ones(3, requires_grad=True)
    with rl.nn.accelerate():
        rows = x[torch.tensor([1])]
        rows.register_hook(lambda gradient: made.append(gradient.new_zeros(2, device="meta")))
        rows.backward()
    assert made[0].is_meta
