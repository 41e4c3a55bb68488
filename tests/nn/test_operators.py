"""`index`, and how the operators get on with the rest of torch."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
from support import refused
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import rowlane as rl

IDS, BOUNDS = torch.tensor([3, 0, 3, 2, 4, 3]), torch.tensor([0, 0, 2, 6])
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


def floats(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator, requires_grad=True)


class Model(torch.nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.items = rl.nn.Embedding(5, 4, padding_idx=0, sparse=sparse)
        self.bags = rl.nn.EmbeddingBag(5, 4, mode="sum", sparse=sparse)
        self.weigh = torch.nn.Linear(4, 1)

    def forward(self, ids, offsets):
        weights = self.weigh(self.items(ids))[:, 0]
        ragged = self.bags(rl.Ragged(ids, offsets), per_sample_weights=weights)
        return rl.nn.index(ragged + self.bags(ids, offsets[:-1]), ids % 4 - 1, dim=1).square().sum()


def gradients(model, *inputs):
    return torch.autograd.grad(model(*inputs), list(model.parameters()))


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize("ids", [IDS - 5, IDS.view(2, 3).T.int(), IDS[0], IDS[:0]], ids=str)
def test_index_matches_torch_in_every_dimension(ids, dim):
    for x in floats(5, 6, 7), floats(7, 6, 5).permute(2, 1, 0):
        got, expected = rl.nn.index(x, ids, dim=dim), x[(*[slice(None)] * (dim % 3), ids)]
        assert torch.equal(got, expected)
        gradient = floats(*got.shape)
        assert_close(*(torch.autograd.grad(out, x, gradient) for out in (got, expected)))


def test_index_takes_lists_arrays_and_tables_of_integers():
    for ids in [1, -1], np.array([1, -1]), np.array([1, 4], np.uint8):
        assert rl.nn.index(torch.arange(5), ids).tolist() == [1, 4]


@pytest.mark.parametrize("dim", [0, 1])
def test_index_has_first_and_second_derivatives(dim):
    for check in gradcheck, gradgradcheck:
        assert check(lambda x: rl.nn.index(x, IDS.view(2, 3), dim=dim), floats(5, 5, 2))


def test_half_gradients_round_once():
    for dtype in torch.float16, torch.bfloat16:
        x = torch.zeros(2, 3, dtype=dtype, requires_grad=True)
        rl.nn.index(x, torch.ones(4096, dtype=torch.int64)).sum().backward()
        assert x.grad.tolist() == [[0] * 3, [4096] * 3]


@pytest.mark.parametrize(
    ("x", "ids", "dim", "builtin", "message"),
    [
        (torch.ones(3), torch.tensor([3]), 0, IndexError, "index 3 is out of range for 3 rows"),
        (torch.ones(9, 2), torch.tensor([-3]), 1, IndexError, "index -3 is out of range for 2"),
        (torch.ones(3), torch.tensor([True] * 3), 0, TypeError, "must be int32 or int64"),
        (torch.ones(3), [0.5], 0, TypeError, "must be integers"),
        (torch.ones(3), IDS, 1, ValueError, "dim must be at most 0"),
        (torch.ones(()), IDS, 0, ValueError, "at least one dimension"),
        (np.ones(3), IDS, 0, TypeError, "must be a tensor"),
    ],
)
def test_bad_arguments_are_named(x, ids, dim, builtin, message):
    with refused(builtin, message):
        rl.nn.index(x, ids, dim=dim)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("index", (floats(2, 5, 3), IDS.view(2, 3), 1)),
        ("index_gradient", (floats(2, 6, 3), IDS, 1, 5)),
        ("embedding", (floats(5, 3), IDS, 3, False)),
        ("bag", (floats(5, 3), IDS, BOUNDS, floats(6), 3, False, False, True)),
        ("bag_gradient", (floats(3, 3), IDS, BOUNDS, None, -1, True, 5)),
        ("bag_sparse_gradient", (floats(3, 3).detach(), IDS, BOUNDS, None, -1, True, 5)),
        ("bag_dots", (floats(5, 3), floats(3, 3), IDS, BOUNDS, 3)),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_operators_pass_opcheck(name, arguments):
    assert rl.nn
    outcomes = torch.library.opcheck(getattr(torch.ops.rowlane, name).default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("sparse", [False, True])
def test_a_compiled_model_gives_the_same_gradients(sparse):
    model = Model(sparse)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for inputs in (IDS, BOUNDS), (IDS.repeat(2), torch.tensor([0, 1, 5, 5, 12])):
        assert_close(gradients(compiled, *inputs), gradients(model, *inputs), rtol=0, atol=0)


def test_a_compiled_bag_refuses_weights_with_other_offsets():
    torch.compiler.reset()
    compiled = torch.compile(rl.nn.EmbeddingBag(5, 2, mode="sum"), backend="eager", fullgraph=True)
    compiled(rl.Ragged(IDS, BOUNDS), None, rl.Ragged(torch.ones(6), BOUNDS.clone()))
    with pytest.raises(RuntimeError, match="same offsets"):
        compiled(rl.Ragged(IDS, BOUNDS), None, rl.Ragged(torch.ones(6), torch.tensor([0, 1, 2, 6])))


def test_autocast_leaves_tables_in_their_type():
    model = Model()
    expected = gradients(model, IDS, BOUNDS)
    with torch.autocast("cpu"):
        assert model.items(IDS).dtype == model.bags(IDS[None]).dtype == torch.float32
        got = gradients(model, IDS, BOUNDS)
    assert_close(got, expected, rtol=0.05, atol=0.5)


def test_function_transforms_and_other_devices_go_to_torch():
    x = floats(5, 2).detach()
    gradient = torch.func.grad(lambda x: rl.nn.index(x, IDS).sum())(x)
    assert gradient[:, 0].tolist() == IDS.bincount().tolist()
    assert torch.equal(torch.vmap(lambda ids: rl.nn.index(x, ids))(IDS[None])[0], x[IDS])
    with torch.autograd.forward_ad.dual_level():
        out = rl.nn.index(torch.autograd.forward_ad.make_dual(x, 2 * x), IDS)
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(out).tangent, 2 * x[IDS])
    assert rl.nn.Embedding(5, 2, device="meta")(IDS.to("meta")).shape == (6, 2)


def test_tables_stay_resizable_as_sharding_needs():
    model = Model()
    gradients(model, IDS, BOUNDS)
    assert all(one.untyped_storage().resizable() for one in model.parameters())


@pytest.mark.parametrize("sparse", [False, True])
def test_ddp_averages_dense_and_sparse_gradients(sparse, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    models, batches = [Model(sparse), Model(sparse)], [(IDS, BOUNDS), (4 - IDS, BOUNDS)]
    each = [gradients(models[0], *batch) for batch in batches]
    store = torch.distributed.HashStore()

    def train(rank):
        group = torch.distributed.ProcessGroup(store, rank, 2)
        gloo = torch.distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=60))
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
        group._set_default_backend(group.BackendType.GLOO)
        shared = torch.nn.parallel.DistributedDataParallel(models[rank], process_group=group)
        shared(*batches[rank]).backward()
        return group  # if DDP drops it last, it waits for gloo's threads, and they for its GIL

    with ThreadPoolExecutor(2) as ranks:
        assert all(list(ranks.map(train, range(2))))
    for model in models:
        for parameter, first, second in zip(model.parameters(), *each, strict=True):
            assert_close(parameter.grad.to_dense(), (first + second).to_dense() / 2)


@pytest.mark.parametrize("shape", [(9,), (9, 4), (9, 2, 3), (9, 0)])
@pytest.mark.parametrize("indices", [[[8, -1], [0, -7]], []])
def test_a_sparse_index_has_the_dense_gradient_in_each_row_once(shape, indices):
    x, indices = torch.randn(shape, requires_grad=True), torch.tensor(indices, dtype=torch.int32)
    taken = rl.nn.index(x, indices, sparse=True)
    taken.backward(gradient := torch.randn_like(taken))
    assert torch.equal(taken, x[indices])
    assert x.grad.indices().tolist() == [[0, 2, 8] if len(indices) else []]
    assert torch.equal(x.grad.to_dense(), torch.autograd.grad(x[indices], x, gradient)[0])
    if x.ndim > 1:
        with pytest.raises(rl.Error, match="dim must be 0"):
            rl.nn.index(x, indices, dim=1, sparse=True)
