import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from support import refused
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close

import rowlane as rl
from rowlane._system import recycling

ROWS = 11
IDS = torch.tensor([3, 0, 3, 7, 10, 3, 3, 1, 7])
OFFSETS = torch.tensor([0, 0, 2, 5, 5, 7])  # two bags are empty, and one holds only 3s


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class DenseGradient(torch.autograd.Function):
    """`gradcheck` takes no sparse gradient for a dense input."""

    forward = staticmethod(lambda ctx, table: table.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.to_dense())


def twins(name, rows=ROWS, width=5, **options):
    ours, theirs = (getattr(nn, name)(rows, width, **options) for nn in (rl.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    return ours, theirs


def assert_alike(ours, theirs, *inputs):
    got, expected = ours(*inputs), theirs(*inputs)
    assert_close(got, expected)
    gradient = torch.randn_like(got)
    got.backward(gradient)
    expected.backward(gradient)
    assert ours.weight.grad.is_sparse == ours.sparse
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())


def plain_bags(table, ids, bounds, weights, gradient, *, mean, padding=None, by_frequency=False):
    """The result, and the gradients of the table and the weights, in float64."""
    out, of_table, of_weights = np.zeros_like(gradient), np.zeros_like(table), np.zeros(len(ids))
    frequency = np.bincount(ids[: bounds[-1]])
    for bag, (start, stop) in enumerate(itertools.pairwise(bounds)):
        items = [at for at in range(start, stop) if ids[at] != padding]
        for at in items:
            share = weights[at] / (len(items) if mean else 1)
            out[bag] += share * table[ids[at]]
            of_table[ids[at]] += share * gradient[bag] / (frequency[ids[at]] if by_frequency else 1)
            of_weights[at] = table[ids[at]] @ gradient[bag]
    return out, of_table, of_weights


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("ids", [IDS, IDS.view(3, 3).T.int(), IDS[:1], IDS[:0]], ids=str)
def test_an_embedding_matches_torchs(ids, padding_idx, sparse):
    assert_alike(*twins("Embedding", padding_idx=padding_idx, sparse=sparse), ids)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_bag_matches_torchs(mode, padding_idx, sparse):
    options = {"mode": mode, "padding_idx": padding_idx, "sparse": sparse}
    assert_alike(*twins("EmbeddingBag", **options), IDS, OFFSETS)
    assert_alike(*twins("EmbeddingBag", **options), IDS.int(), OFFSETS.int())
    assert_alike(*twins("EmbeddingBag", **options), IDS.view(3, 3).T)
    assert_alike(*twins("EmbeddingBag", **options), IDS[:0], OFFSETS[:2])
    with_last = torch.tensor([0, 4, 9])
    assert_alike(*twins("EmbeddingBag", include_last_offset=True, **options), IDS, with_last)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Embedding", {"max_norm": 1.0}),
        ("Embedding", {"scale_grad_by_freq": True}),
        ("EmbeddingBag", {"mode": "max"}),
        ("EmbeddingBag", {"max_norm": 1.0, "norm_type": 1.0}),
    ],
)
def test_rare_options_go_to_torch(name, options):
    ours, theirs = twins(name, **options)
    assert_alike(ours, theirs, IDS.view(3, 3))
    assert torch.equal(ours.weight, theirs.weight)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "mode", "options"),
    [
        (torch.float64, 1, "sum", {}),
        (torch.float64, 67, "mean", {"padding_idx": 0}),
        (torch.float32, 131, "sum", {"padding_idx": 0}),
        (torch.float32, 16, "mean", {"scale_grad_by_freq": True}),
        (torch.float32, 3, "sum", {"scale_grad_by_freq": True}),
        (torch.bfloat16, 83, "mean", {}),
        (torch.float16, 40, "sum", {}),
    ],
)
def test_a_large_bag_matches_a_plain_loop(dtype, width, mode, options, sparse, monkeypatch):
    rng = np.random.default_rng(width)
    ids = np.minimum(rng.zipf(1.2, 5000) - 1, 2999)
    bounds = np.array([0, *np.sort(rng.integers(0, 4900, 400))])  # the last ids are in no bag
    module = rl.nn.EmbeddingBag(3000, width, mode=mode, sparse=sparse, dtype=dtype, **options)
    weights = torch.rand(len(ids), dtype=dtype, requires_grad=True) if mode == "sum" else None
    gradient = torch.randn(400, width, dtype=dtype)

    def step():
        out = module(rl.Ragged(ids, bounds), per_sample_weights=weights)
        leaves = [module.weight] + [weights] * (mode == "sum")
        return [one.to_dense() for one in (out, *torch.autograd.grad(out, leaves, gradient))]

    results = step()
    expected = plain_bags(
        module.weight.detach().double().numpy(),
        ids,
        bounds,
        np.ones(len(ids)) if weights is None else weights.detach().double().numpy(),
        gradient.double().numpy(),
        mean=mode == "mean",
        padding=options.get("padding_idx"),
        by_frequency=options.get("scale_grad_by_freq"),
    )
    precision = torch.finfo(dtype).eps
    for got, plain in zip(results, expected, strict=False):
        slack = max(1e-4, precision) if dtype != torch.float64 else 1e-11
        assert_close(got.double(), torch.from_numpy(plain), rtol=precision, atol=slack)
    monkeypatch.setenv("ROWLANE_THREADS", "1")
    assert all(map(torch.equal, step(), results))


def test_a_bag_takes_the_loaders_ragged_batches():
    lists = {"ids": [[1, 2], [], [4]], "weights": [[0.5, 2.0], [], [3.0]]}
    features = {
        "ids": rl.ragged(rl.column("ids", dtype="int16")),
        "weights": rl.ragged(rl.column("weights", dtype="float32")),
    }
    rows = rl.open(lists).pack(features)
    table = torch.arange(5.0)[:, None]
    for device in None, "cpu":
        (batch,) = rl.Loader(rows, 3, shuffle=False, device=device)
        total = rl.nn.EmbeddingBag.from_pretrained(table, mode="sum")
        assert total(batch["ids"], per_sample_weights=batch["weights"]).tolist() == [
            [4.5],
            [0],
            [12],
        ]
        largest = rl.nn.EmbeddingBag.from_pretrained(table, mode="max")
        assert largest(batch["ids"]).tolist() == [[2], [0], [4]]


def test_a_bag_makes_no_row_for_each_index(monkeypatch):
    monkeypatch.setattr(recycling, "_pool", recycling._Pool())
    module, ids = rl.nn.EmbeddingBag(100, 512, mode="sum"), torch.randint(100, (4, 5000))
    weights = torch.rand(4, 5000, requires_grad=True)
    module(ids, None, weights).sum().backward()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        tracemalloc.start()
        module(ids, None, weights).sum().backward()
        _, numpy_peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    largest = max(event.cpu_memory_usage for event in profile.events())
    blocks = recycling._pool.kept.values()
    assert 0 < max(largest, numpy_peak, *blocks) < ids.numel() * 512 * 4 // 8


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("optimiser", ["SGD", "Adagrad", "SparseAdam"])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients_are_coalesced_and_train_as_torchs(name, optimiser):
    modules = ours, theirs = twins(name, sparse=True, padding_idx=0)
    optimisers = [getattr(torch.optim, optimiser)(one.parameters(), lr=0.1) for one in modules]
    for _ in range(3):
        for module, optimiser in zip(modules, optimisers, strict=True):
            optimiser.zero_grad()
            module(IDS.view(3, 3)).square().sum().backward()
            optimiser.step()
        assert ours.weight.grad.is_coalesced()
        assert ours.weight.grad.indices().tolist() == [[1, 3, 7, 10]]
    assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("kind", ["plain", "mean", "weighted"])
def test_first_and_second_derivatives(kind, padding_idx, sparse):
    options = {"padding_idx": padding_idx, "sparse": sparse, "dtype": torch.float64}
    if kind == "plain":
        module = rl.nn.Embedding(ROWS, 2, **options)
    else:
        module = rl.nn.EmbeddingBag(ROWS, 2, mode="sum" if kind == "weighted" else kind, **options)
    # An embedding gives its padding row, yet no gradient for it.
    mask = torch.arange(ROWS)[:, None] != (3 if padding_idx and kind == "plain" else -1)

    def run(table, weights):
        inputs = {"plain": (IDS,), "mean": (IDS, OFFSETS), "weighted": (IDS, OFFSETS, weights)}
        return functional_call(module, {"weight": DenseGradient.apply(table * mask)}, inputs[kind])

    inputs = module.weight, torch.rand(len(IDS), dtype=torch.float64, requires_grad=True)
    assert gradcheck(run, inputs)
    assert gradgradcheck(run, inputs)


def test_the_table_may_change_between_the_passes_as_with_torch():
    for module in rl.nn.Embedding(ROWS, 2), rl.nn.EmbeddingBag(ROWS, 2, mode="sum"):
        out = module(IDS.view(3, 3)).mul_(2)
        torch.nn.init.zeros_(module.weight)
        out.sum().backward()
        assert module.weight.grad[:, 0].tolist() == (2 * IDS.bincount()).tolist()


def test_modules_pickle_and_print_as_torchs():
    for name in "Embedding", "EmbeddingBag":
        ours, theirs = twins(name, padding_idx=2)
        assert repr(ours) == repr(theirs)
        assert_alike(pickle.loads(pickle.dumps(ours)), theirs, IDS.view(3, 3))


@pytest.mark.parametrize("bad", [-1, ROWS, -(2**63)])
@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_negative_and_large_indices_are_refused(name, bad):
    module, _ = twins(name)
    module(IDS[None])
    with refused(IndexError, f"index {bad} is out of range for {ROWS} rows"):
        module(torch.tensor([[0, bad]]))


@pytest.mark.parametrize(
    ("inputs", "builtin", "message"),
    [
        ((IDS,), ValueError, "needs 1-D offsets"),
        ((IDS[None], OFFSETS), ValueError, "pass no offsets"),
        ((IDS[None, None],), ValueError, "one dimension or two"),
        ((IDS, torch.tensor([1, 2])), ValueError, "must start at 0"),
        ((IDS, torch.tensor([0, 5, 2])), ValueError, "2 follows 5"),
        ((IDS, torch.tensor([0, -3])), ValueError, "-3 follows 0"),
        ((IDS, torch.tensor([0, 10])), ValueError, "10 is past the 9 indices"),
        ((IDS.float(), OFFSETS), TypeError, "indices must be int32 or int64"),
        ((IDS, OFFSETS.float()), TypeError, "offsets must be int32 or int64"),
        ((IDS, OFFSETS, torch.ones(8)), ValueError, "must have the input's shape"),
        ((IDS, OFFSETS, torch.ones(9).double()), TypeError, "must be torch.float32"),
        ((rl.Ragged(IDS, OFFSETS), OFFSETS), ValueError, "has its own offsets"),
        ((rl.Ragged(IDS, OFFSETS[:0]),), ValueError, "must start at 0"),
        (
            (rl.Ragged(IDS, OFFSETS), None, rl.Ragged(torch.ones(9), OFFSETS // 2)),
            ValueError,
            "same offsets",
        ),
    ],
)
def test_bad_bags_are_named(inputs, builtin, message):
    with refused(builtin, message):
        rl.nn.EmbeddingBag(ROWS, 2, mode="sum")(*inputs)


def test_a_mean_takes_no_weights():
    with refused(ValueError, "need mode='sum'"):
        rl.nn.EmbeddingBag(ROWS, 2)(IDS, OFFSETS, torch.ones(9))
