"""`gather`, `scatter_add` and `rl.nn` on the GPU's kernels, against NumPy."""

import contextlib
import re

import numpy as np
import pytest
import torch
from gpu_targets import compiling, recording
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from layouts import arrays, indexed, numbers
from spans import spans_of
from support import refused, run_python
from torch.autograd import gradgradcheck
from torch.testing import assert_close
from triton.runtime.errors import InterpreterError

import rowlane as rl
from rowlane._index import functions
from rowlane._index.gpu import adding, bags, checked, rows
from rowlane.nn._accelerate import _index_put_on_gpu

IDS, BOUNDS = [3, 0, 3, 2, 4, 3, 1], [0, 0, 2, 6]
TYPES = "bool", "uint8", "int16", "uint32", "int64", "float32", "float64", "complex128"
KERNELS = (
    *(rows.copy_rows, adding.add_compared, adding.list_rows, adding.add_runs),
    *(bags.add_bags, bags.list_items, bags.dot_rows),
)
few_examples = settings(max_examples=20, suppress_health_check=list(HealthCheck))


@pytest.fixture
def device(torch_device):
    return torch_device


@pytest.fixture(autouse=True)
def on_the_device(device, monkeypatch):
    monkeypatch.setattr(functions, "_shortcut", None)  # it takes host tensors without asking


@pytest.fixture
def put(device):
    def put(values, dtype=None):
        """A tensor on the device, whose strides are the array's but for their signs."""
        array = np.asarray(values)
        strides = [abs(stride) // array.itemsize for stride in array.strides]
        plain = torch.from_numpy(array.copy())
        tensor = torch.empty_strided(array.shape, strides, dtype=plain.dtype, device=device)
        return tensor.copy_(plain).to(dtype or plain.dtype)

    return put


@pytest.fixture(params=["compared", "sorted"])
def strategy(request, monkeypatch):
    monkeypatch.setattr(adding, "FEW", adding.FEW if request.param == "compared" else 0)
    return request.param


def got(tensor):
    return tensor.detach().cpu().numpy()


def whole(shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def added(table, indices, values):
    np.add.at(table := table.copy(), indices, values)
    return table


@few_examples
@given(st.sampled_from(TYPES).flatmap(indexed), st.data())
def test_gather_takes_any_type_rank_and_strides(put, given, data):
    table, indices = given
    np.testing.assert_array_equal(got(rl.gather(put(table), put(indices))), table[indices])
    out = put(data.draw(arrays(table[indices].shape, table.dtype)))
    assert rl.gather(put(table), indices, out=out) is out
    np.testing.assert_array_equal(got(out), table[indices])


@pytest.mark.parametrize(("count", "width"), [(1100, 1), (70, 48), (2, 2100)])
def test_gather_covers_many_tiles(put, count, width):
    table, indices = whole((19, width)), whole(count, "int32", 1)
    np.testing.assert_array_equal(got(rl.gather(put(table), put(indices))), table[indices])


@few_examples
@given(st.sampled_from(TYPES).flatmap(indexed), st.data())
def test_scatter_add_takes_any_type_rank_and_strides(put, strategy, given, data):
    table, indices = given
    shape = [data.draw(st.sampled_from([size, size, 1])) for size in table[indices].shape]
    values = data.draw(arrays(shape[data.draw(st.integers(0, 1)) :], table.dtype))
    tensor, expected = put(table), added(table, indices, values)
    rl.scatter_add(tensor, put(indices), put(values))
    if table.dtype.kind in "fc":
        np.testing.assert_allclose(got(tensor), expected, atol=2e5 * np.finfo(table.dtype).eps)
    else:
        np.testing.assert_array_equal(got(tensor), expected)


def drawn(kind, count, rows):
    rng = np.random.default_rng(count)
    if kind == "runs":  # of lengths about a tile's, so that they end on and next to its edges
        lengths = rng.choice([1, 2, 63, 64, 64, 65, 128], count)
        return rng.permutation(np.repeat(np.arange(count) % rows, lengths)[:count])
    return {
        "unique": rng.permutation(rows)[:count],
        "hot": np.where(rng.random(count) < 0.5, 7, rng.integers(-12, 12, count)),
        "equal": np.full(count, -1),
        "far apart": np.r_[5, np.arange(6, count + 4), 5],
    }[kind]


@pytest.mark.parametrize(
    ("kind", "count", "width", "expected"),
    [
        ("unique", 70, 130, "compared"),
        ("hot", 90, 3, "compared"),
        ("equal", 100, 129, "compared"),
        ("far apart", 1100, 65, "compared"),
        ("unique", 4097, 1, "sorted"),
        ("equal", 4200, 3, "sorted"),
        ("runs", 2500, 33, "sorted"),
    ],
)
def test_every_skew_adds_up_exactly(put, kind, count, width, expected, device, monkeypatch):
    if kind == "runs":
        monkeypatch.setattr(adding, "FEW", 0)
    if kind == "far apart" and device == "cpu":  # fewer programs, to spare the interpreter
        monkeypatch.setattr(adding, "FEW_ITEMS", 256)
    table, indices = whole((count + 20, width)), drawn(kind, count, count + 20)
    values, tensor = whole((count, width), seed=1), put(table)
    spans = spans_of("scatter_add", lambda: rl.scatter_add(tensor, put(indices), put(values)))
    np.testing.assert_array_equal(got(tensor), added(table, indices, values))
    assert spans[0] == {"strategy": expected, "indices": count, "width": width}


def test_programs_take_turns_at_the_columns_of_wide_rows(put, monkeypatch):
    monkeypatch.setattr(adding, "FEW_PROGRAMS", 2)
    table, values = put(np.zeros((5, 600), "f4")), whole((7, 600))
    rl.scatter_add(table, IDS, put(values))
    np.testing.assert_array_equal(got(table), added(np.zeros((5, 600), "f4"), IDS, values))


def test_sums_are_the_same_on_every_run(put, strategy, device):
    count = 100 if device == "cpu" else 4096 if strategy == "compared" else 1_000_000
    values = put(numbers(np.random.default_rng(0), (count, 40), "float32"))
    indices, tables = put(drawn("hot", count, 12)), put(np.zeros((3, 12, 40), "f4"))
    for table in tables:
        rl.scatter_add(table, indices, values)
    assert (tables == tables[0]).all()
    exact = added(np.zeros((12, 40)), got(indices), got(values))
    np.testing.assert_allclose(got(tables[0]), exact, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_add_up_in_float32_and_round_once(put, strategy, dtype):
    table = put([2048, 0, 1, 1, 1], dtype)
    rl.scatter_add(table, put([0]).expand(32), 1)
    eps = torch.finfo(dtype).eps
    terms = [np.nan, eps / 2, eps, eps / 2, -np.inf]  # two ties, one of which rounds up
    rl.scatter_add(table, put([1, 2, 3, 3, 4]), put(terms, dtype))
    assert_close(
        table, put([2080, np.nan, 1, 1 + 2 * eps, -np.inf], dtype), rtol=0, atol=0, equal_nan=True
    )


def test_offsets_go_past_32_bits(device, strategy, tmp_path):
    shape = 2**21 + 1, 2**10
    if device == "cpu":  # a sparse file
        table = torch.from_numpy(np.memmap(tmp_path / "table", np.int8, "w+", shape=shape))
    else:
        table = torch.zeros(shape, dtype=torch.int8, device=device)
    last = torch.tensor([-1, 2**21], dtype=torch.int32, device=device)
    rl.scatter_add(table[:, -3:], last, 2)
    assert table[-1, -4:].tolist() == rl.gather(table, last)[1, -4:].tolist() == [0, 4, 4, 4]
    rl.scatter_add(table.view(-1), [table.numel() - 1] * 2, 1)
    assert rl.gather(table.view(-1), [-1]).tolist() == [6]


def test_operands_may_overlap_and_count_as_they_were(put):
    table = put(np.arange(5)[::-1].copy())
    rl.scatter_add(table, table[:3], table[2:])
    assert table.tolist() == [4, 3, 2, 2, 2]
    assert rl.gather(table, table % 3, out=table).tolist() == [3, 4, 2, 2, 2]


def test_operands_from_the_host_are_cast_and_moved(put):
    table, version = put(np.zeros((3, 2), "f4")), 1
    for indices, values in [
        ([0], [1, 2]),
        (np.array([255], "u1") % 254, np.ones(2)[::-1]),
        (torch.tensor([-1]), torch.tensor(3)),
        (put([2], torch.int16), put([1, 2], torch.bfloat16)),
    ]:
        rl.scatter_add(table, indices, values)
        assert table._version > version
        version = table._version
    assert table.tolist() == [[1, 2], [1, 1], [4, 5]]
    assert rl.gather(put([1j]).conj(), [0]).tolist() == [-1j]


def test_a_bad_argument_is_named_and_changes_nothing(put, device):
    table, long = put(np.zeros((4, 3), "i4")), np.zeros(checked.COPIED_FOR_CHECK + 1, "i8")
    long[-1], released = -5, put([0, 1])
    released.untyped_storage().resize_(0)
    for indices, values, builtin, message in [
        (put([0, 4]), 1, IndexError, "index 4 is out of range for 4 rows"),
        (put(long), 1, IndexError, "index -5 is out of range"),
        ([0, 4], 1, IndexError, "index 4"),
        (put([0.0]), 1, TypeError, "must be integers"),
        ([0], put([0.5]), TypeError, "float64 cannot be added to a table of int32"),
        ([0], put([1, 2]), ValueError, "do not broadcast"),
        ([0], 2**31, ValueError, "does not fit"),
        ([0], torch.ones(3, device="meta"), RuntimeError, f"on meta, but the table is on {device}"),
        (released, 1, TypeError, "indices has no memory"),
    ]:
        with refused(builtin, message):
            rl.scatter_add(table, indices, values)
    for out, indices, builtin, message in [
        (table[:2], [0, 2], IndexError, "index 2 is out of range for 2 rows"),
        (table, [0], ValueError, "must have the shape"),
        (table[0].expand(2, 3), [0, 1], ValueError, "repeats its memory"),
        (np.zeros((1, 3), "i4"), [0], RuntimeError, "out is not a tensor"),
    ]:
        with refused(builtin, message):
            rl.gather(put(np.ones((2, 3), "i4")), indices, out=out)
    with refused(ValueError, "requires a gradient"):
        rl.gather(put([1.0]).requires_grad_(), [0])
    assert not table.any()


def test_a_result_too_large_for_the_device_says_what_to_pass(put, device, monkeypatch):
    def allocate(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 128 TiB.")

    if device == "cpu":  # whose allocator fails in another way
        monkeypatch.setattr(rows, "allocate", allocate)
    with refused(MemoryError, "Pass fewer indices"):
        rl.gather(put([[0]], torch.uint8).expand(1, 2**47), [0])


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_index_and_its_backward_pass_in_every_dimension(put, strategy, dim):
    array, ids = whole((5, 6, 7)), np.array(IDS[:6]).reshape(2, 3) - 5
    key = (*[slice(None)] * dim, ids)
    gradient, x = whole(array[key].shape, seed=1), put(array).requires_grad_()
    for take in lambda: rl.nn.index(x, ids, dim=dim), lambda: x[(*key[:-1], put(ids))]:
        with rl.nn.accelerate():
            out, x.grad = take(), None
            spans = spans_of("scatter_add", lambda out=out: out.backward(put(gradient)))
        assert spans[0]["strategy"] == strategy
        np.testing.assert_array_equal(got(out), array[key])
        np.testing.assert_array_equal(got(x.grad), added(np.zeros_like(array), key, gradient))


def test_accelerate_leaves_the_rest_to_torch(put):
    x = put(np.zeros((3, 2)))
    with rl.nn.accelerate():
        x.index_put_((put([0, 0]), put([1, 1])), put([1.0, 2.0]), accumulate=True)
        x.index_put_((torch.tensor([1, 1]),), torch.tensor(1.0).double(), accumulate=True)
        x[put([2])] = 5
        with pytest.raises(RuntimeError, match=r"shape|size"):
            x.index_put_((put([0]),), put([1.0, 2.0, 3.0]), accumulate=True)
    assert x.tolist() == [[0, 3], [2, 2], [5, 5]]
    for place, outcome in ("meta", None), (x.device, x):  # without a GPU, torch never calls this
        assert _index_put_on_gpu(x, [put([0]).to(place)], put([5.0, 5]), True) is outcome
    assert x[0].tolist() == [5, 8]


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_small_backward_pass_is_one_launch_and_does_not_synchronise(put, device, monkeypatch):
    x, ids, launches = put(whole((5, 8))).requires_grad_(), put(IDS), []
    launch = adding.launch
    monkeypatch.setattr(adding, "launch", lambda *a, **k: launches.append(a[0]) or launch(*a, **k))
    with contextlib.ExitStack() as stack:
        if device != "cpu":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        for name in "sort", "item", "tolist", "cpu", "numpy", "__bool__":
            stack.enter_context(monkeypatch.context()).setattr(torch.Tensor, name, None)
        rl.nn.index(x, ids).sum().backward()
    assert launches == [adding.add_compared]


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_skips_its_padding(put, device, strategy, sparse):
    module = rl.nn.Embedding(5, 3, padding_idx=2, sparse=sparse, device=device)
    out, gradient = module(put([IDS])), whole((1, 7, 3))
    np.testing.assert_array_equal(got(out), got(module.weight)[[IDS]])
    out.backward(put(gradient))
    expected = added(np.zeros((5, 3)), np.array([IDS]), gradient) * (np.arange(5) != 2)[:, None]
    np.testing.assert_array_equal(got(module.weight.grad.to_dense()), expected)
    assert not sparse or module.weight.grad.indices().tolist() == [[0, 1, 3, 4]]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "mean", "padding_idx": 3, "sparse": True},
        {"mode": "mean", "scale_grad_by_freq": True},
        {"mode": "sum", "padding_idx": 0, "dtype": torch.bfloat16},
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [1, 130])
def test_bags_match_a_product_of_matrices(put, device, strategy, options, width):
    ids, bounds = np.array([*IDS, 3, 99]), np.array([0, 0, 2, 6, 6, 7, 8], "i4")  # 99 is in no bag
    module = rl.nn.EmbeddingBag(5, width, device=device, **options)
    dtype, table, gradient = module.weight.dtype, whole((5, width)), whole((6, width), seed=1)
    module.weight.data = put(table, dtype)
    at = np.arange(9)
    is_in = (
        (bounds[:-1, None] <= at) & (at < bounds[1:, None]) & (ids != options.get("padding_idx"))
    )
    names = (ids[:, None] == np.arange(5)).astype(float)
    if options["mode"] == "sum":
        weights = put(whole(9), dtype).requires_grad_()
        shares = is_in * whole(9)
    else:
        weights, shares = None, is_in / np.maximum(is_in.sum(1, keepdims=True), 1)
    out = module(rl.Ragged(put(ids), put(bounds)), per_sample_weights=weights)
    out.backward(put(gradient, dtype))
    divisors = names.sum(0)[:, None] if "scale_grad_by_freq" in options else 1
    assert_close(out, put(shares @ names @ table, dtype))
    assert_close(
        module.weight.grad.to_dense(), put((shares @ names).T @ gradient / divisors, dtype)
    )
    if weights is not None:
        assert_close(weights.grad, put((is_in.T @ gradient * (names @ table)).sum(1), dtype))


@pytest.mark.parametrize("sparse", [False, True])
def test_bags_may_be_rows_of_a_matrix_or_absent(put, device, sparse):
    module = rl.nn.EmbeddingBag(5, 2, mode="sum", sparse=sparse, device=device)
    none = put(np.zeros(0, int))
    for inputs, expected in [
        ((put([[1, 1], [0, 4]]),), module.weight[[1, 0]] + module.weight[[1, 4]]),
        ((none, put([0, 0])), torch.zeros(2, 2, device=device)),
        ((put([1]), none), torch.zeros(0, 2, device=device)),
    ]:
        assert_close(out := module(*inputs), expected)
        out.sum().backward()
    assert module.weight.grad.to_dense()[:, 0].tolist() == [1, 2, 0, 0, 1]


def test_where_bags_lie_in_a_batch_never_compiles_anew(put, device):
    module = rl.nn.EmbeddingBag(5, 2, device=device)
    ids, bounds = put([1] * 4), put([0] * 3)
    with recording(bags.add_bags, bags.list_items) as forms:
        for start in 0, 1:
            module(rl.Ragged(ids[start:], bounds[start:])).sum().backward()
    assert len(forms) == 4  # of each, for each make


def test_operators_have_second_derivatives(put):
    table, weights = (put(whole(shape, "f8")).requires_grad_() for shape in [(5, 2), 7])
    ids, bounds = put(IDS), put(BOUNDS)

    def both(table, weights):
        bagged = torch.ops.rowlane.bag(table, ids, bounds, weights, 0, False, False, False)
        return rl.nn.index(bagged, ids[:2] - 1)

    assert gradgradcheck(both, (table, weights), fast_mode=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_a_compiled_module_keeps_the_kernels(put, device):
    if device == "cpu":
        pytest.skip("tests/nn compiles the same operators")
    module, ids = rl.nn.EmbeddingBag(5, 2, device=device), put([IDS])
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert spans_of("scatter_add", lambda: compiled(ids).sum().backward())


BAD_CALLS = {
    "rl.nn.index(x, ids([0, -4]))": "an index is out of range",
    "rl.nn.Embedding(3, 2, device=x.device)(ids([-1]))": "an index is out of range",
    "rl.nn.EmbeddingBag(3, 2, device=x.device)(ids([[0, 3]]))": "an index is out of range",
    "rl.nn.EmbeddingBag(3, 2, device=x.device)(ids([0]), ids([0, 2]))": "offsets must start at 0",
    "with rl.nn.accelerate(): x.index_put_((ids([3]),), -x[0], True)": "an index is out of range",
}


@pytest.mark.parametrize(("call", "message"), BAD_CALLS.items(), ids=range(len(BAD_CALLS)))
def test_rl_nn_asserts_on_the_device(device, call, message):
    code = f"x = torch.ones(3, 2, device={device!r}); ids = x.long().new_tensor\n{call}\nx.cpu()"
    if device == "cpu":
        with pytest.raises(InterpreterError, match=message):
            exec(code, {"rl": rl, "torch": torch})
    else:  # which ends the GPU's use by its process
        with pytest.raises(AssertionError, match=message):
            run_python(f"import torch, rowlane as rl\n{code}")


def test_kernels_compile_for_both_vendors_without_atomics(put, device, monkeypatch):
    module = rl.nn.EmbeddingBag(5, 64, mode="sum", dtype=torch.bfloat16, device=device)
    x, ids = put(whole((5, 64))).requires_grad_(), put(IDS)
    weights = put(whole(7), torch.bfloat16).requires_grad_()
    with compiling(*KERNELS) as assembly:
        module(ids, put(BOUNDS), weights).sum().backward()
        monkeypatch.setattr(adding, "FEW", 0)
        rl.nn.index(x, ids).backward(put(whole((7, 64))))
    assert len(assembly) >= 2 * len(KERNELS)
    for text in assembly:  # AMD's report of a failed assertion has atomics, on integers
        assert not re.search(r"\s(atom\.|red\.|(\w+_atomic|ds)_\w*f(16|32|64))", text)
    assert sum("__assertfail" in text for text in assembly) == 3  # only where they are launched to
