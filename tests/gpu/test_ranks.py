"""Packing and training in a group of NCCL's, or of gloo's on the host. One GPU holds one rank."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gpu_checks import GPU, assert_same_on

import rowlane as rl
from rowlane._loader import ranks
from rowlane.distributed import _pack


@pytest.fixture(autouse=True)
def group(monkeypatch):
    monkeypatch.delenv("ROWLANE_HOST", raising=False)
    for name in "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME":
        monkeypatch.setenv(name, "lo")
    monkeypatch.setattr(ranks, "_has_seen_a_group", ranks._has_seen_a_group)
    dist.init_process_group("nccl" if GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_ranks_meet_and_their_rows_reach_the_device(device, placement, monkeypatch):
    monkeypatch.setattr(_pack, "group_size", lambda group: 2)  # or a lone rank would not meet
    dataset = rl.open({"x": np.arange(40) * 3, "seen": [[1, 2], [], [3], [4]] * 10})
    expected = rl.Loader(dataset.pack(["x", "seen"]), 16)
    with rl.distributed.pack(dataset, ["x", "seen"], placement=placement) as rows:
        for got, wanted in zip(rl.Loader(rows, 16, device=device), expected, strict=True):
            assert_same_on(device, got, wanted)
        assert all(rows._device_stores.values())


def test_an_embeddings_gradient_passes_through_the_group(torch_device):
    module = rl.nn.Embedding(5, 2, device=torch_device)
    model = torch.nn.parallel.DistributedDataParallel(module)
    for batch in rl.Loader(rl.open({"id": [3, 0, 3, 4]}).pack(["id"]), 2, device=torch_device):
        model(batch["id"]).sum().backward()
    assert module.weight.grad[:, 0].tolist() == [1, 0, 0, 2, 1]
