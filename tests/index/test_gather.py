import gc
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import arrays, indexed, numbers
from support import assert_same, refused

import rowlane as rl


@given(st.data())
def test_any_rank_and_stride_equals_numpy(data):
    table, indices = data.draw(indexed("int32"))
    expected = np.asarray(table[indices])
    out = data.draw(arrays(expected.shape, "int32"))
    for _ in range(2):  # the second call may take the shortcut
        assert_same(rl.gather(table, indices), expected)
    assert rl.gather(table, indices, out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("count", "size"), [(37, 1), (150_000, 12), (132_000, 256), (5000, 511), (8200, 4112)]
)
def test_rows_of_any_size_on_any_threads(count, size, threads, monkeypatch):
    monkeypatch.setenv("ROWLANE_THREADS", str(threads))
    rng = np.random.default_rng(0)
    table, indices = numbers(rng, (300, size), "uint8"), rng.integers(0, 300, count)
    indices[-1] = -1
    expected = table[indices]
    assert np.array_equal(rl.gather(table, indices), expected)
    assert np.array_equal(rl.gather(torch.from_numpy(table), indices.astype(np.int32)), expected)
    unaligned = np.empty(expected.size + 1, np.uint8)[1:].reshape(expected.shape)
    assert np.array_equal(rl.gather(table, indices, out=unaligned), expected)


@pytest.mark.parametrize("dtype", ["?", "f2", ">f8", "c16", "M8[ns]", "U3", "i2,f4", np.longdouble])
def test_an_array_keeps_any_plain_type(dtype):
    table = np.arange(5).astype(dtype)
    for _ in range(2):
        got = rl.gather(table, torch.tensor([4, 0, -2]))
        assert (got.dtype, got.tolist()) == (table.dtype, table[[4, 0, -2]].tolist())


@pytest.mark.parametrize(
    "name", ["bool", "uint16", "int64", "float16", "bfloat16", "float8_e5m2", "complex64"]
)
@pytest.mark.parametrize("count", [2, 500_000])
def test_a_tensor_keeps_any_type(name, count):
    table, indices = torch.arange(8).view(4, 2).to(getattr(torch, name)), torch.arange(count) % 4
    for _ in range(2):
        got = rl.gather(table, indices.view(2, -1))
        assert (got.dtype, got.shape) == (table.dtype, (2, count // 2, 2))
        assert torch.equal(got.view(count, 2).view(torch.uint8), table.view(torch.uint8)[indices])


@pytest.mark.parametrize(
    "indices", [2, [], [[0], [-1]], range(2), np.array([1], np.uint8)], ids=str
)
def test_indices_may_be_any_integers(indices):
    table = np.frombuffer(b"rows", np.uint8)
    assert_same(rl.gather(table, indices), np.asarray(table[np.asarray(indices, int)]))


def test_lazy_signs_are_applied():
    table, first = torch.tensor([1 + 2j]).conj(), torch.tensor([0])
    for _ in range(2):
        assert rl.gather(table, first).tolist() == [1 - 2j]
        assert rl.gather(table.imag, first).tolist() == [-2]
    last = torch.tensor([1], dtype=torch.int16)._neg_view()
    assert rl.gather(np.arange(3), last).tolist() == [2]


def test_a_field_that_is_called_mask_is_no_mask():
    assert rl.gather(np.rec.fromarrays([[4, 5]], names="mask"), [1])["mask"] == 5


def test_out_may_be_the_table_or_the_indices():
    for _ in range(2):
        table, indices = np.array([5, 6, 7]), np.array([2, 0, 1])
        assert rl.gather(table, indices, out=table).tolist() == [7, 5, 6]
        assert rl.gather(table, indices[::-1], out=indices).tolist() == [5, 7, 6]


def test_autograd_notices_a_write_to_out():
    out = torch.ones(1)
    for indices in [0], torch.tensor([0]):
        version = out._version
        rl.gather(torch.ones(3), indices, out=out)
        assert out._version > version


def test_calls_leak_no_references():
    table, good, bad = np.arange(4.0), np.array([1]), np.array([4])
    rl.gather(table, good)
    gc.collect()
    before = [sys.getrefcount(one) for one in (table, table.dtype, good, bad)]
    for _ in range(50):
        assert sys.getrefcount(rl.gather(table, good)) == sys.getrefcount(table[good])
        assert sys.getrefcount(rl.gather(torch.ones(4), good)) == sys.getrefcount(torch.ones(4))
        with refused(IndexError, "index 4"):
            rl.gather(table, bad)
    gc.collect()
    assert [sys.getrefcount(one) for one in (table, table.dtype, good, bad)] == before


@pytest.mark.parametrize("count", [2, 300_000])
@pytest.mark.parametrize("bad", [4, -5, 2**32, -(2**63)])
def test_a_bad_index_leaves_out_untouched(bad, count):
    table, indices, out = np.ones(4), np.zeros(count, np.int64), np.zeros(count)
    rl.gather(table, indices)
    indices[-1] = bad
    for target in None, out:
        with refused(IndexError, f"index {bad} is out of range for 4 rows"):
            rl.gather(table, indices, out=target)
    assert not out.any()


@pytest.mark.parametrize(
    ("table", "out", "builtin", "message"),
    [
        (np.ones(3), np.ones(3), ValueError, r"must have the shape \(2,\), not \(3,\)"),
        (np.ones(3), np.ones(2, np.int64), TypeError, "out must be float64, not int64"),
        (np.ones(3), np.frombuffer(bytes(16)), ValueError, "out is read-only"),
        (np.ones(3), [0, 0], TypeError, "out must be an array"),
        (torch.ones(3), torch.ones(1).expand(2), ValueError, "out repeats its memory"),
        (torch.ones(3), torch.ones(2, requires_grad=True), ValueError, "out requires a gradient"),
        (torch.ones(3, requires_grad=True), None, ValueError, "rl.nn.index"),
        (np.array([None, 1]), None, TypeError, "plain values"),
        (np.ma.array([1, 2]), None, TypeError, "or a mask"),
        (np.ones((1, 0)), None, IndexError, "index 1 is out of range"),
        (np.ones(0), None, IndexError, "out of range for 0 rows"),
    ],
)
def test_a_bad_argument_is_named(table, out, builtin, message):
    with refused(builtin, message):
        rl.gather(table, np.array([0, 1]), out=out)


@pytest.mark.parametrize("size", [0, 12])
def test_a_tensor_whose_storage_was_released_or_shrunk_is_refused(size):
    for table in torch.ones(4), torch.ones(9000)[5000:], torch.ones(4)[::3]:
        rl.gather(table, [0])
        table.untyped_storage().resize_(size)
        with refused(TypeError, "has no memory"):
            rl.gather(table, torch.tensor([0]))
        with refused(TypeError, "has no memory"):
            rl.nn.index(table, torch.tensor([0]))
    bag = rl.nn.EmbeddingBag(9000, 4, mode="sum")
    bag.weight.untyped_storage().resize_(size)
    with refused(TypeError, "has no memory"):
        bag(torch.tensor([[8999]]))


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_result_too_large_for_memory_says_what_to_pass(wrap):
    table = wrap(np.zeros((1, 2**27), np.uint8))
    rl.gather(table[:, :999], np.array([0]))  # which opens the shortcut
    endless = np.broadcast_to(np.int8(0), 2**50)
    for indices in np.zeros(2**20, np.int64), np.zeros((2**10, 2**10), np.int16), endless:
        with refused(MemoryError, "Pass fewer indices at a time, or an np.memmap as `out`"):
            rl.gather(table, indices)
    with refused(MemoryError, "Pass fewer indices and values"):
        rl.scatter_add(table, endless, 1)
    with refused(MemoryError, "Pass fewer indices at a time"):
        rl.nn.index(torch.as_tensor(table), torch.zeros(2**20, dtype=torch.int64))


@pytest.mark.parametrize("count", [2, 300_000])
def test_a_subclass_of_tensor_gives_its_own_kind(count):
    class Own(torch.Tensor):
        pass

    got = rl.gather(torch.arange(3.0).as_subclass(Own), torch.full((count,), 2))
    assert type(got) is Own
    assert (got == 2).all()


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace the builtin")
def test_a_compiled_function_makes_the_calls_between_its_graphs():
    graphs = []

    def step(table, indices):
        table = table * 2
        rl.scatter_add(table, indices, 0.5)
        return rl.gather(table, indices) + 1

    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    for indices in [2, 0], torch.tensor([2, 0]), torch.tensor([2, 0]):
        assert compiled(torch.arange(3.0), indices).tolist() == [5.5, 1.5]
    nodes = [node for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")]
    assert {node.name for node in nodes} == {"table", "add"}
