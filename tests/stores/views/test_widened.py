"""Packed bfloat16 keeps its bits in tensors, and is float32 in NumPy, through every view."""

import pickle

import numpy as np
import pytest
import torch
from store_kinds import Reversed
from support import assert_same, refused

import rowlane as rl
from rowlane._stores.views.selected import Selected

COUNT = 1500


@pytest.fixture(scope="module")
def twins():
    """Rows of any bits, as bfloat16 and as the float32 that torch makes of them."""
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(0, 12, COUNT).cumsum())
    shapes = {"wide": (COUNT, 131), "one": (COUNT,), "lists": (offsets[-1],)}
    bits = {name: rng.integers(0, 2**16, shape, np.uint16) for name, shape in shapes.items()}
    bits["wide"].flat[: 2**16] = np.arange(2**16)

    def packed(dtype):
        own = {n: torch.from_numpy(one).view(torch.bfloat16).to(dtype) for n, one in bits.items()}
        own |= {"lists": rl.Ragged(own["lists"], offsets), "n": np.arange(COUNT) % 700 - 1}
        data = rl.open(own | {"name": [str(at) for at in range(COUNT)]})
        return data.pack({name: name for name in own} | {"name": rl.text("name")})

    return packed(torch.bfloat16), packed(torch.float32)


def fixed(rows):
    return rows.select(["n", "wide", "one"])


def lists(rows):
    return rows.select("lists")


VIEWS = {
    "pack": lambda rows: rows,
    "fixed": fixed,
    "pickle": lambda rows: pickle.loads(pickle.dumps(fixed(rows).subset(slice(None, None, -2)))),
    "concat": lambda rows: rl.concat([rows.subset(slice(9)), rows]),
    "zip": lambda rows: rl.zip([lists(rows), fixed(rows)]),
    "windows": lambda rows: fixed(rows).windows(3),
    "groups": lambda rows: fixed(rows).groups("n"),
    "join": lambda rows: rows.select("n").join(
        rows.select(["wide", "one", "lists"]),
        on="n",
        missing={"wide": -0.5, "one": torch.tensor(3, dtype=torch.bfloat16)},
    ),
    "padded": lambda rows: lists(rows).padded(pad={"lists": -1.5}, mask="mask"),
    "to a length": lambda rows: lists(rows).padded(pad={"lists": float("-inf")}, length=12),
    "sequences": lambda rows: lists(rows).sequences(9, pad={"lists": -0.0}),
    "another kind": lambda rows: rl.Rows(Reversed(fixed(rows)._store)),
    "in python": lambda rows: rl.Rows(Selected(rows._store, ["lists", "wide"])),
}


def widened(values):
    """A batch of tensors in NumPy. Its floats must have been bfloat16."""
    if isinstance(values, dict):
        return {name: widened(one) for name, one in values.items()}
    if isinstance(values, rl.Ragged):
        return rl.Ragged(*map(widened, values))
    if not isinstance(values, torch.Tensor):
        return values
    assert values.dtype in (torch.bfloat16, torch.int64, torch.bool)
    return (values.float() if values.is_floating_point() else values).numpy()


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_what_they_do_for_float32(twins, view):
    halves, singles = map(VIEWS[view], twins)
    for indices in np.random.default_rng(1).integers(0, len(halves), 1100), [3], []:
        expected = singles.take(indices)
        assert_same(halves.take(indices), expected)
        assert_same(widened(halves.take(indices, device="cpu")), expected)
    loaders = rl.Loader(singles, 601), rl.Loader(halves, 601), rl.Loader(halves, 601, device="cpu")
    for expected, arrays, tensors in zip(*loaders, strict=True):
        assert_same(arrays, expected)
        assert_same(widened(tensors), expected)


@pytest.mark.parametrize("view", ["fixed", "windows", "another kind"])
def test_a_large_take_goes_by_tiles_to_any_address(twins, view, monkeypatch):
    monkeypatch.setattr("rowlane._stores.views.widened.STREAMED_BYTES", 0)
    monkeypatch.setattr("rowlane._stores.views.widened.TILE_BYTES", 5000)
    halves, singles = map(VIEWS[view], twins)
    for start, count in enumerate([0, 1, 17, 18, 19, 100, 1400]):
        expected = singles.take(indices := np.arange(count)[::-1])
        memory = np.full(start + expected["wide"].size + 20, 7, np.float32)
        out = memory[start:-20].reshape(expected["wide"].shape)
        assert_same(halves.take(indices, out={"wide": out}), expected)
        assert set(memory[:start]) | set(memory[-20:]) == {7}


def test_parts_of_a_take_are_padded_to_one_width(twins, monkeypatch):
    monkeypatch.setattr("rowlane._stores.rows.PART_BYTES", 64)
    halves, singles = map(VIEWS["padded"], twins)
    assert_same(halves.take(range(40)), singles.take(range(40)))


def test_single_rows_and_indices_with_a_shape(twins):
    halves, singles = map(fixed, twins)
    assert_same(halves[-1], singles[-1])
    assert_same(halves.take([[1, 2], [0, 1]]), singles.take([[1, 2], [0, 1]]))
    batches = (next(iter(torch.utils.data.DataLoader(one, 5))) for one in (halves, singles))
    assert_same(*({name: one.numpy() for name, one in batch.items()} for batch in batches))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_mixtures_blocks_and_transforms(twins, device):
    def epochs(rows, device):
        mixed = rl.mix({"a": rows, "b": rows.subset(slice(50))}, weights={"a": 1, "b": 2})
        yield from rl.Loader(mixed, 800, device=device)
        yield from rl.Loader(rows, 800, shuffle="block", device=device)
        yield from rl.Loader(rows, 800, transform=lambda batch, _: batch["one"][:5], device=device)

    for got, expected in zip(epochs(twins[0], device), epochs(twins[1], None), strict=True):
        assert_same(widened(got), expected)


def test_a_value_takes_two_bytes_and_a_fresh_mapping_is_checked(tmp_path):
    values = torch.randn(4096, 256, generator=torch.Generator().manual_seed(0)).relu().bfloat16()
    rl.open({"x": values}).pack(["x"], path=tmp_path / "x.rowlane").close()
    with rl.open_packed(tmp_path / "x.rowlane") as rows:
        assert 0 < rows.nbytes - 2 * values.numel() < 20_000
        assert (rows.features["x"].dtype, rows.features["x"].size) == ("bfloat16", None)
        assert_same(rows.take(np.arange(4096))["x"], values.float().numpy())
    with refused(ValueError, "closed"):
        rows[0]


def test_few_distinct_values_still_shrink():
    values = np.random.default_rng(0).choice(np.float32([-0.0, 0, 2**-130, -3]), (4096, 64))
    rows = rl.open({"x": torch.from_numpy(values).bfloat16()}).pack(["x"])
    assert rows.nbytes < values.size / 2
    assert_same(rows.take(np.arange(4096))["x"], values)
