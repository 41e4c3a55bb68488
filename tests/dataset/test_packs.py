"""`rl.open_packed` of many packs, and states over rows that grow."""

import json
import os
import pickle

import numpy as np
import pytest
from support import refused

import rowlane as rl


def write(path, values, feature="x"):
    path.parent.mkdir(exist_ok=True)
    rl.open({"x": np.array(values, np.int64)}).pack({"x": feature}, path=path).close()
    return path


def values_of(rows):
    return rows.take(np.arange(len(rows)))["x"].tolist()


@pytest.fixture
def days(tmp_path):
    parts = {"c/0.rowlane": [5], "b.rowlane": [], "a[1].rowlane": [1, 2], "_old.rowlane": [9]}
    return {name[0]: write(tmp_path / "days" / name, parts[name]) for name in reversed(parts)}


def test_globs_and_folders_are_sorted_and_a_list_keeps_its_order(days, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", str(tmp_path))
    a, c = days["a"], days["c"]
    for source in "days", "~/days/", "days/**/*.rowlane", {c, a}, tmp_path.glob("**/[a0]*.rowlane"):
        assert values_of(rl.open_packed(source)) == [1, 2, 5]
    assert values_of(rl.open_packed([c, "days/*.rowlane", c])) == [5, 1, 2, 5]
    assert values_of(rl.open_packed(a)) == values_of(rl.open_packed("days/a*")) == [1, 2]
    assert values_of(pickle.loads(pickle.dumps(rl.open_packed("days")))) == [1, 2, 5]


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
def test_closing_lets_go_of_every_file(days, tmp_path):
    def held():
        links = (os.path.realpath(one.path) for one in os.scandir("/proc/self/fd"))
        return {link for link in links if link.startswith(str(tmp_path / "days"))}

    with rl.open_packed([days["a"], days["c"]]) as rows:
        assert values_of(rows) == [1, 2, 5]
        assert len(held()) == 2
    assert not held()


def test_an_error_names_the_file(days, tmp_path):
    folder = tmp_path / "days"
    write(folder / "d.rowlane", [1], rl.hashed("x", 8))
    with refused(ValueError, r"d\.rowlane' cannot follow pack .*a\[1\]\.rowlane'.*'x' differs"):
        rl.open_packed(folder)
    os.truncate(folder / "d.rowlane", 300)
    with refused(ValueError, r"d\.rowlane.*(damaged|truncated)"):
        rl.open_packed(folder)
    (folder / "d.rowlane").write_text("{}")
    with refused(ValueError, r"d\.rowlane' is not a pack.*glob"):
        rl.open_packed(folder)
    for nothing in folder / "*.parquet", [days["a"], folder / "absent"], []:
        with refused(FileNotFoundError, r"\*\.parquet|absent|empty"):
            rl.open_packed(nothing)
    with refused(TypeError, "takes a path, not 3"):
        rl.open_packed([days["a"], 3])


def epoch(loader):
    return np.concatenate([batch["x"] for batch in loader]).tolist()


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": "block"}, {"drop_last": True}, {"order": lambda n: [n, 0, 3]}]
)
def test_a_state_from_between_epochs_loads_over_more_rows(options, tmp_path):
    state = None
    for day in range(3):
        write(tmp_path / f"{day}.rowlane", range(10 * day, 10 * day + 10))
        loader, fresh = (rl.Loader(rl.open_packed(tmp_path), 4, **options) for _ in range(2))
        if state:
            loader.load_state_dict(json.loads(state))
        fresh.set_epoch(day)
        assert epoch(loader) == epoch(fresh)
        state = json.dumps(loader.state_dict())


def test_a_budget_carries_over_too():
    old, new = (rl.open({"x": [[n] * n for n in part]}).pack(["x"]) for part in ([1, 2], [3]))
    list(before := rl.Loader(old, rl.Budget("x", 4)))
    (after := rl.Loader(rl.concat([old, new]), rl.Budget("x", 4))).load_state_dict(
        before.state_dict()
    )
    assert sorted(n for batch in after for n in batch["x"].lengths) == [1, 2, 3]
    assert after.state_dict()["epoch"] == 2


@pytest.mark.parametrize("steps", [1, 3])
def test_an_epoch_that_is_under_way_is_finished_over_its_own_rows(steps, tmp_path):
    before = rl.Loader(rl.open_packed(write(tmp_path / "0", range(10))), 4)
    seen = [x for _, batch in zip(range(steps), before, strict=False) for x in batch["x"]]
    write(tmp_path / "1", range(10, 15))
    grown, state = rl.open_packed(tmp_path), before.state_dict()
    with refused(ValueError, r"within an epoch.*rows.subset\(slice\(10\)\)"):
        rl.Loader(grown, 4).load_state_dict(state)
    (rest := rl.Loader(grown.subset(slice(10)), 4)).load_state_dict(state)
    assert sorted([*seen, *(x for batch in rest for x in batch["x"])]) == list(range(10))
    (after := rl.Loader(grown, 4)).load_state_dict(rest.state_dict())
    assert sorted(epoch(after)) == list(range(15))


@pytest.mark.parametrize("kind", ["packs", "shards", "lists"])
def test_new_files_may_sort_anywhere(kind, tmp_path):
    state = None
    for count, number in enumerate([8, 9, 10, 85, 100], 1):
        values = np.arange(20) + 100 * number
        if kind == "lists":
            lists = {"x": values, "lists": [[number] * (n % 3) for n in range(20)]}
            rl.open(lists).pack(["x", "lists"], path=tmp_path / f"{number}.rowlane").close()
            rows = rl.open_packed(tmp_path)
        elif kind == "packs":
            rows = rl.open_packed(write(tmp_path / f"{number}.rowlane", values).parent)
        else:
            np.save(tmp_path / f"{number}.npy", values)
            rows = rl.open(tmp_path).in_place({"x": "values"})
        loader = rl.Loader(rows, 8)
        if state:
            loader.load_state_dict(json.loads(state))
        assert len(set(epoch(loader))) == 20 * count
        assert loader.state_dict()["epoch"] == count
        state = json.dumps(loader.state_dict())


def test_fewer_rows_and_other_rows_are_refused(tmp_path):
    epoch(before := rl.Loader(rl.open_packed(write(tmp_path / "9", range(10))), 4))
    fewer = rl.open_packed(write(tmp_path / "10", range(10, 15)))
    with refused(ValueError, "rows=10, but this loader has rows=5"):
        rl.Loader(fewer, 4).load_state_dict(before.state_dict())
    write(tmp_path / "9", range(1, 11))
    with refused(ValueError, r"not found among these.*set_epoch\(1\)"):
        rl.Loader(rl.open_packed(tmp_path), 4).load_state_dict(before.state_dict())


def shards(folder, number, rows):
    np.save(folder / f"{number}.npy", np.arange(rows) + 1000 * number)
    return rl.open(folder).in_place({"x": "values"})


def test_a_first_shard_that_is_shorter_than_a_sampled_run(tmp_path):
    shards(tmp_path, 1, 3)
    epoch(before := rl.Loader(shards(tmp_path, 2, 20), 8))
    (after := rl.Loader(shards(tmp_path, 10, 20), 8)).load_state_dict(before.state_dict())
    assert len(set(epoch(after))) == 43


def split_in_place(folder, by):
    return rl.open(folder).in_place({"x": "values"}).split([0.7, 0.3], by=by and "x")


def split_and_packed(folder, by):
    sides = rl.open(folder).split([0.7, 0.3], by=by and "values")
    return [one.pack({"x": "values", "y": "values"}).select(["x"]) for one in sides]


@pytest.mark.parametrize("split", [split_in_place, split_and_packed])
@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize("number", [3, 10])
def test_new_shards_never_move_held_out_rows_into_training(tmp_path, number, by, split):
    (folder := tmp_path / "shards").mkdir()
    for old in 1, 2:
        shards(folder, old, 50)
    train, held_out = split(folder, by)
    epoch(before := rl.Loader(train, 64))
    shards(folder, number, 50)
    after = rl.Loader(split(folder, by)[0], 64)
    if (number, by) == (10, None):
        with refused(ValueError, "by position .* sort last"):
            after.load_state_dict(before.state_dict())
    else:
        after.load_state_dict(before.state_dict())
        assert set(epoch(after)).isdisjoint(values_of(held_out))
