"""Plain lists with a shape, and the fields of lists of structs."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
import vortex
from support import assert_same, lists_of, read, refused, run_python, write_parquet

import rowlane as rl

LAYOUTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]
MESSAGES = [[{"role": "a", "n": 1}, None, {"role": "b", "n": 2}], None, [], [{"role": "a", "n": 3}]]


def opened(kind, table, folder):
    if kind == "vortex":
        vortex.io.write(table, str(folder / "a"))
    elif kind == "parquet":
        write_parquet(folder / "a", table)
    return rl.open(table if kind == "memory" else folder / "a")


@pytest.mark.parametrize("kind", ["memory", "parquet", "vortex"])
def test_plain_lists_with_a_shape_are_a_matrix(tmp_path, kind):
    matrix = np.random.default_rng(0).random((9000, 4), "float32")
    table = pa.table({"x": pa.array(list(matrix), pa.list_(pa.float32()))})
    dataset, features = opened(kind, table, tmp_path), {"x": rl.column("x", shape=4)}
    assert_same(dataset.read(features)["x"], matrix)
    assert_same(dataset.take([8999, 3], features)["x"], matrix[[8999, 3]])
    rows = dataset.pack(features)
    assert_same(rows.take(range(9000))["x"], matrix)
    rows.features.save(tmp_path / "features")
    assert_same(dataset.read(rl.Features.load(tmp_path / "features"))["x"], matrix)


@pytest.mark.parametrize("lists", LAYOUTS)
def test_a_null_list_at_any_level_is_nulls(lists):
    values = [[[0]], [[1, 2], None], None, [[None, 3], [4, 5]]]
    array = pa.array(values, lists(lists(pa.int8())))[1:]
    got = read(array, rl.column("x", shape=(2, 2), fill=9))
    assert got.tolist() == [[[1, 2], [9, 9]], [[9, 9], [9, 9]], [[9, 3], [4, 5]]]
    assert read([None], rl.column("x", shape=2, fill=9), lists(pa.int8())).tolist() == [[9, 9]]


def test_what_lies_under_a_null_list_does_not_count():
    lists = pa.ListArray.from_arrays([0, 3, 5], [7, 7, 7, 1, 2], mask=pa.array([True, False]))
    assert read(lists, rl.column("x", shape=2, fill=0)).tolist() == [[0, 0], [1, 2]]


@pytest.mark.parametrize("kind", ["memory", "parquet", "vortex"])
@pytest.mark.parametrize("use", ["read", "pack"])
def test_another_length_names_its_row(tmp_path, kind, use):
    values = [[1.0, 2.0]] * 70_000 + [[1.0], [1.0, 2.0, 3.0]]  # the total is right
    dataset = opened(kind, pa.table({"x": values}), tmp_path)
    with refused(ValueError, "'x' has, in row 70000, a list of 1 items where its shape needs 2"):
        getattr(dataset, use)({"x": rl.column("x", shape=2)})


def test_inner_lists_name_the_row_that_they_lie_in():
    values = [[[1], [2]], [[3], []]]
    with refused(ValueError, "in row 1, a list of 0 items"):
        read(values, rl.column("x", shape=(2, 1)))
    with refused(ValueError, "in row 2, a list of 0 items"):
        read([[], *values], rl.ragged(rl.column("x", shape=1)))
    points = read([[[1, 2], [3, 4]], [], [[5, 6]]], rl.ragged(rl.column("x", shape=2)))
    assert lists_of(points) == [[[1, 2], [3, 4]], [], [[5, 6]]]


def test_a_feature_fitted_with_a_shape_takes_plain_lists():
    fitted = rl.open({"x": np.array([[5, 6, 7]])}).fit({"x": "x", "ids": rl.vocab("x")})
    got = rl.open({"x": [[7, 6, 0]]}).read(fitted)
    assert (got["x"].tolist(), got["ids"].tolist()) == ([[7, 6, 0]], [[4, 3, 1]])


@pytest.mark.parametrize(
    ("values", "shape", "message"),
    [
        ([1], 1, r"rows of \(1,\), not \(\)"),
        ([[1, 2]], (1, 2), r"rows of \(1, 2\), not list<"),
        ([[[1]]], 1, "give rl.column their shape"),
        ([[1]], -1, "at least 0"),
        ([[1]], "1", "must be an integer"),
    ],
)
def test_a_shape_that_cannot_fit_is_refused(values, shape, message):
    with refused(ValueError, message):
        read(values, rl.column("x", shape=shape))


@pytest.mark.parametrize("kind", ["memory", "parquet", "vortex"])
def test_a_field_of_lists_of_structs_is_ragged(tmp_path, kind):
    dataset = opened(kind, pa.table({"m": MESSAGES * 3000}), tmp_path)
    features = {"n": rl.column("m.n", fill=0), "role": rl.vocab("m.role")}
    got = dataset.pack(features).take(range(4, 8))
    assert lists_of(got["n"]) == [[1, 0, 2], [], [], [3]]
    assert lists_of(got["role"]) == [[2, 0, 3], [], [], [2]]
    assert dataset.to_arrow(["m.n"])["m.n"][:4].to_pylist() == [[1, None, 2], None, [], [3]]
    with refused(ValueError, "such as 'm.(role|n)'"):
        dataset.read(["m"])


@pytest.mark.parametrize("lists", LAYOUTS)
def test_fields_are_found_through_any_lists_and_structs(lists):
    point = pa.struct({"at": pa.list_(pa.struct({"x": pa.int8()}), 2)})
    values = [{"path": [{"at": [{"x": n}, {"x": -n}]}] * n} for n in range(3)]
    array = pa.array(values, pa.struct({"path": lists(point)}))[1:]
    assert lists_of(read(array, "x.path.at.x")) == [[[1, -1]], [[2, -2], [2, -2]]]


def test_no_glob_matches_a_field_in_lists():
    dataset = rl.open({"m": [[{"n": 1}]], "s": [{"n": 2}]})
    assert dataset.read({"x": rl.stack("*.n")})["x"].tolist() == [[2]]


def test_hugging_faces_arrays_have_their_shapes(tmp_path):
    """Also in a process that has not imported the library, where they are plain lists."""
    cubes = np.arange(48, dtype="int16").reshape(2, 2, 3, 2, 2)
    features = {
        "two": datasets.Array2D((2, 2), "int16"),
        "four": datasets.Array4D((2, 3, 2, 2), "int16"),
        "any": datasets.Array2D((None, 2), "int16"),
        "many": datasets.List(datasets.Array2D((2, 2), "int16")),
        "in": {"side": datasets.Array3D((3, 2, 2), "int16")},
    }
    rows = [
        {"two": cube[0, 0], "four": cube, "any": cube[0, :n, 0], "many": list(cube[0, :n])}
        | {"in": {"side": cube[1]}}
        for n, cube in enumerate(cubes, 1)
    ]
    made = datasets.Dataset.from_list(rows, datasets.Features(features))
    made.to_parquet(tmp_path / "a.parquet")
    made.save_to_disk(tmp_path / "saved")
    paths = [tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow")]
    expected = {
        "two": cubes[:, 0, 0],
        "four": cubes,
        "any": rl.Ragged(np.r_[cubes[0, 0, :1, 0], cubes[1, 0, :2, 0]], np.array([0, 1, 3])),
        "many": rl.Ragged(np.r_[cubes[0, 0, :1], cubes[1, 0, :2]], np.array([0, 1, 3])),
        "in.side": cubes[:, 1],
    }
    for source in made, *paths:
        assert_same(rl.open(source).read(list(expected)), expected)
        assert rl.open(source).to_arrow(["in.side"])[0].to_pylist() == cubes[:, 1].tolist()
    code = """
        import sys, rowlane as rl
        for path in sys.argv[1:]:
            print(rl.open(path).read(["two", "four", "any", "many", "in.side"]))
        assert "datasets" not in sys.modules
    """
    assert run_python(code, *paths) == f"{expected}\n" * 2


def test_an_array_that_belies_its_declared_shape_is_named():
    name = "datasets.features.features.Array2DExtensionType"
    notes = {"ARROW:extension:name": name, "ARROW:extension:metadata": '[[1, 2], "int64"]'}
    schema = pa.schema([pa.field("x", pa.list_(pa.list_(pa.int64())), metadata=notes)])
    dataset = rl.open(pa.table({"x": [[[1, 2]], [[3]]]}, schema))
    for feature in "x", rl.vocab("x"):
        with refused(ValueError, "'x' has.* a list of 1 items where its shape needs 2"):
            dataset.pack({"x": feature})
