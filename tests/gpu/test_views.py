"""Views, budgets and text on a device give the host's bits."""

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import scipy.sparse
import torch
import view_stacks
from documents import documents
from gpu_checks import GPU, assert_same_on
from view_stacks import STEPS, random_stack

import rowlane as rl
from rowlane._stores.views import device_sequences
from rowlane._stores.views.expanded import Expanded

BATCH_BYTES = 4096  # to spare the interpreter


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    return view_stacks.foundation(lambda data, names: data.pack(names, path=folder / min(names)))


def assert_loads_alike(device, rows, size):
    """A shuffle of few rows takes the interpreter many rounds."""
    loaders = (rl.Loader(rows, size, shuffle=bool(GPU), device=one) for one in (device, None))
    for got, expected in zip(*loaders, strict=True):
        assert_same_on(device, got, expected)


@pytest.mark.parametrize("seed", range(2 * len(STEPS)))
def test_a_stack_equals_its_model(device, packed, seed):
    stack = random_stack(packed, seed, depth=3)
    print(stack.story)
    rows = stack.rows.to(device) if seed < len(STEPS) else stack.rows
    assert_same_on(device, rows.take([], device=device), stack.take([]))
    assert all(rows._device_stores.values())
    size = min(len(rows), 7, BATCH_BYTES // rows._store.row_bytes + 1)
    indices = np.random.default_rng(0).integers(0, len(rows) or 1, size)
    for batch in rl.Loader(rows, 9, order=lambda epoch: indices, device=device):
        assert_same_on(device, batch, stack.take(indices))
    if GPU:
        assert_loads_alike(device, rows, 16)
    elif seed < len(STEPS) and size:  # so many ranks that each has one row, as a tensor
        share = {"rank": indices[0], "world_size": len(rows)}
        (batch,) = rl.Loader(rows, 1, shuffle=False, device=device, **share)
        assert_same_on(device, batch, stack.take(indices[:1]))


@pytest.mark.parametrize("mode", ["concat", "best_fit"])
def test_sequences_unpack_a_few_rows_at_a_time(device, mode, monkeypatch):
    monkeypatch.setattr(device_sequences, "ITEMS_AT_ONCE", 30)
    rows = documents([3, 40, 0, 9, 17, 2], labels="uint16").to(device)
    packed = rows.sequences(8, mode=mode, pad={"labels": 65535}, blank_first="labels")
    every = np.arange(len(packed))
    assert_same_on(device, packed.take(every, device=device), packed.take(every))
    assert packed._device_stores.popitem()[1].is_resident


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_budget_gives_the_same_padded_batches(device, placed, side):
    rows = placed(documents([3, 14, 0, 9, 17, 2, 5], labels="uint16"))
    padded = rows.padded(pad={"labels": 65535}, side=side, multiple_of=2, mask="mask")
    assert_loads_alike(device, padded, rl.Budget("labels", 40))


@pytest.mark.parametrize("names", [["text", "i", "blob"], ["blob"]])
def test_strings_stay_on_the_host(device, placed, names):
    texts = pa.array(["", None, "é", "longer " * 9] * 3)
    dataset = rl.open({"text": texts, "i": np.arange(12), "blob": texts.cast("binary")})
    features = {"text": rl.text("text"), "i": "i", "blob": rl.binary("blob")}
    rows = placed(dataset.pack({name: features[name] for name in names}))
    assert_same_on(device, rows.take([5, 0], device=device), rows.take([5, 0]))
    assert any(rows._device_stores.values()) == (len(names) > 1)
    assert_loads_alike(device, rows, 5)
    assert_same_on(device, dataset.read(rows.features, device=device), rows.take(range(12)))
    assert_same_on(device, next(dataset.scan(rows.features, device=device)), rows.take(range(12)))


def test_a_request_is_encoded_as_its_row_is_read(device):
    table = pa.table({"city": ["b", "a", None], "paid": [1.5, None, 7], "seen": [[1], [], [2, 3]]})
    paid = rl.standardize(rl.log1p(rl.column("paid", fill="mean")))
    fitted = rl.open(table).fit({"city": rl.vocab("city"), "paid": paid, "seen": "seen"})
    expected = rl.open(table).read(fitted)
    assert_same_on(device, fitted.encode(table.to_pylist(), device=device), expected)
    assert_same_on(device, rl.open(table).read(fitted, device=device), expected)


def test_rows_in_place_keep_every_type(device, placed, tmp_path):
    bits = torch.arange(-(2**15), 2**15, 1023).short()[:60].reshape(10, 6)
    types = torch.bool, torch.uint16, torch.uint32, torch.float16, torch.bfloat16
    columns = {str(one)[6:]: bits > 0 if one is torch.bool else bits.view(one) for one in types}
    for half in 0, 1:
        own = {name: one[5 * half : 5 * half + 5].clone() for name, one in columns.items()}
        safetensors.torch.save_file(own, tmp_path / f"{half}.safetensors")
    rows, order = placed(rl.open(tmp_path).in_place(list(columns))), [9, 0, 4, 5, 5]
    for some in rows, rows.subset(slice(None)):
        loader = rl.Loader(some, 5, order=lambda epoch: order, device=device)
        for batch in *loader, some.take(order, device=device):
            for name, one in columns.items():
                assert batch[name].dtype == one.dtype
                expected = one.view(torch.uint8)[order].numpy()
                assert_same_on(device, batch[name].view(torch.uint8), expected)
    assert_loads_alike(device, rows.select(["bool", "uint32"]), 4)


def test_a_sparse_matrix_comes_dense(device, placed):
    dense = np.random.default_rng(0).integers(0, 9, (12, 40)) // 7 * np.arange(40)
    dense[3] = 0
    dataset = rl.open({"x": scipy.sparse.csr_array(dense)})
    features = {"x": rl.column("x", dtype="uint16"), "shifted": rl.column("x") + 0.5}
    expected = rl.open({"x": dense}).read(features)
    rows = dataset.pack(features)
    assert isinstance(rows._store, Expanded)
    assert_same_on(device, placed(rows).take(range(12), device=device), expected)
    assert_same_on(device, placed(rows).take([], device=device), rows.take([]))
    assert_same_on(device, dataset.read(features, device=device), expected)
    assert_loads_alike(device, placed(rows), 5)
