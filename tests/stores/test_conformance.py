"""What every kind of store must do. Sharded rows pass the same checks in `rank_jobs`."""

import numpy as np
import pyarrow as pa
import pytest
from gpu_checks import assert_same_on
from store_kinds import Decoded, Reversed, assert_loads, assert_takes
from support import assert_same, refused

import rowlane as rl
from rowlane._loader import passes
from rowlane._loader.feed import PlainFeed
from rowlane._records import container
from rowlane._records.layout import Record
from rowlane._stores import cpu
from rowlane._stores import rows as rows_module
from rowlane._stores.mapped import MappedSection, Part
from rowlane._system.memory import address

ROWS = 6000
KINDS = {
    "pack": lambda open_: open_("all"),
    "compiled pack": lambda open_: specialised(open_("all")),
    "concat": lambda open_: rl.concat([open_("head"), open_("tail")]),
    "native view from outside": lambda open_: rl.Rows(Reversed(open_("reversed")._store)),
    "view of a view of a concat": lambda open_: rl.Rows(
        Reversed(Reversed(KINDS["concat"](open_)._store))
    ),
    "in place": lambda open_: in_place(open_("all")),
    "Python from outside": lambda open_: rl.Rows(Decoded(DATA, open_("all").features)),
}


def specialised(rows):
    rows._store.sections["records"].specialise()
    return rows


def in_place(pack):
    """Arrays have no lists, so those come from the pack."""
    arrays = rl.open(pack._store.container.path.parent / "*.npz").in_place(["i", "wide"])
    return rl.zip([arrays, pack.select(["skewed", "pairs"])]).select(TABLE.column_names)


def lists(rng, lengths, width):
    offsets = np.cumsum([0, *lengths])
    items = pa.array(rng.integers(0, 2**40, offsets[-1] * width))
    items = pa.FixedSizeListArray.from_arrays(items, width) if width > 1 else items
    return pa.LargeListArray.from_arrays(offsets, items)


def table():
    rng = np.random.default_rng(0)
    rarely_long = np.where(np.arange(ROWS) % 1999 == 7, 50_000, rng.integers(0, 3, ROWS))
    return pa.table(
        {
            "skewed": lists(rng, rarely_long, 1),
            "i": np.arange(ROWS),
            "pairs": lists(rng, rng.integers(0, 4, ROWS), 2),
            "wide": pa.FixedSizeListArray.from_arrays(rng.random(ROWS * 50), 50),
        }
    )


TABLE = table()
DATA = rl.open(TABLE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    parts = {"all": TABLE, "head": TABLE[:999], "tail": TABLE[999:], "reversed": TABLE[::-1]}
    for name, part in parts.items():
        rl.open(part).pack(TABLE.column_names, path=folder / name)
    for name in "head", "tail":
        np.savez(folder / name, **rl.open(parts[name]).read(["i", "wide"]))
    return folder


@pytest.fixture(scope="module")
def take():
    """The reference, in NumPy."""
    whole = DATA.read(TABLE.column_names)

    def of(values, indices):
        if not isinstance(values, rl.Ragged):
            return values[indices]
        lengths = values.lengths[indices]
        offsets = np.concatenate([[0], lengths.cumsum()])
        shifts = np.repeat(values.offsets[:-1][indices] - offsets[:-1], lengths)
        return rl.Ragged(values.values[shifts + np.arange(offsets[-1])], offsets)

    return lambda indices: {name: of(one, np.array(indices, int)) for name, one in whole.items()}


@pytest.fixture(params=KINDS)
def rows(request, folder, monkeypatch):
    """Newly opened, with no block checked yet, and cut into many runs and parts."""
    monkeypatch.setattr(container, "VERIFIED_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(passes, "RUN_BYTES", 100_000)
    monkeypatch.setattr(passes, "STAGE_RUN_BYTES", 500_000)
    monkeypatch.setattr(rows_module, "PART_BYTES", 1 << 20)
    return KINDS[request.param](lambda name: rl.open_packed(folder / name))


def test_takes(rows, take):
    assert_takes(rows, take)
    assert_same(rows[7]["skewed"], take([7])["skewed"].values)
    out = {"wide": np.zeros((3, 50))}
    assert rows.take([5000, 0, 7], out=out)["wide"] is out["wide"]
    assert_same(out["wide"], take([5000, 0, 7])["wide"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"shuffle": "block", "rank": 1, "world_size": 2},
        {"order": lambda epoch: [7] * 9 + [*range(2000)], "transform": lambda batch, rng: batch},
    ],
    ids=["shuffled", "sequential", "blocks", "transformed"],
)
def test_a_loader(rows, take, options, monkeypatch):
    monkeypatch.setattr(PlainFeed, "sample", lambda feed: None)  # which checks the blocks first
    assert_loads(rows, take, 90, **options)


def test_a_state_resumes_on_any_other_kind(rows, folder, take):
    loader = rl.Loader(rl.open_packed(folder / "all"), 4000)
    next(iter(loader))
    resumed = rl.Loader(rows, 4000)
    resumed.load_state_dict(loader.state_dict())
    assert_same(next(iter(resumed)), take(loader._order_of(0).rows(4000, ROWS)))


def test_a_device_gets_the_same_values(rows, take, monkeypatch):
    monkeypatch.setenv("ROWLANE_KERNELS", "triton")
    (batch,) = rl.Loader(rows, 2, order=lambda epoch: [5999, 3], device="cpu")
    assert_same_on("cpu", batch, take([5999, 3]))


def test_a_short_list_does_not_hold_the_room_of_long_ones(rows):
    rows.take([7])
    values = rows.take([8])["skewed"].values
    assert (values if values.base is None else values.base).size <= 4 * len(values) + 4


def test_a_view_checks_only_the_blocks_that_it_reads(folder, monkeypatch):
    monkeypatch.setattr(container, "VERIFIED_AT_ONCE_BYTES", 0)
    base = rl.open_packed(folder / "all")._store
    rows = rl.Rows(Reversed(base))
    rows.take([0])
    assert base.container.sections["records"].blocks["is_checked"].tolist() == [False, False, True]
    with refused(ValueError, "only packs in this host's files can move"):
        rows._store.copied_to("cpu")


@pytest.mark.parametrize(
    "span", [(-1, 1), (0, -1), (3, 3), (2**63 - 1, 2**63 - 1), (6, 0), (100, 3), (200, 0)]
)
def test_a_list_outside_its_own_heap_is_caught(span):
    heap = MappedSection("heap.0", [Part(Record([]), 0, 5, 0), Part(Record([]), 100, 102, 0)])
    spans = np.array([(0, 5), (100, 2), (5, 0), span])
    assert [heap.examine(address(spans), count, True) for count in (3, 4)] == [
        cpu.DONE,
        cpu.OUTSIDE,
    ]
