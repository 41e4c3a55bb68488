import pickle

import numpy as np
import pyarrow as pa
import pytest
from support import assert_same, refused

import rowlane as rl

TABLE = {"i1": [4, 0], "i0": [2, -1], "f": [0.5, None], "s": ["a", "b"], "l": [[3], [9, 1]]}
FEATURES = {
    "ids": rl.stack(["i*", rl.hashed("s", 77), rl.vocab("s"), rl.row_index()]),
    "dense": rl.stack(["i1", "f"], dtype="float32", fill=float("inf")),
    "l": "l",
    "has": rl.valid("f"),
}


def test_sizes_are_the_same_from_fit_and_from_pack():
    dataset = rl.open(TABLE)
    fitted = dataset.fit(FEATURES)
    assert (fitted["ids"].sizes, fitted["dense"].sizes) == ((5, None, 77, 4, 2), (None, None))
    assert fitted["l"].size == 10
    assert dataset.pack(FEATURES).features == fitted


def test_fitted_features_stay_as_they_are_on_later_data():
    fitted = rl.open(TABLE).fit(FEATURES)
    later = rl.open({"i2": [1, 1]} | dict(reversed(TABLE.items())) | {"i1": np.array([4, 0], "u1")})
    assert_same(later.read(fitted), rl.open(TABLE).read(fitted))
    larger = rl.open(TABLE | {"i1": [99, 0], "s": ["z", "z"]})
    assert larger.fit(fitted) == fitted
    assert larger.pack(fitted).features["ids"].sizes == (100, *fitted["ids"].sizes[1:])


def test_a_time_unit_is_frozen():
    def times(value, unit):
        return rl.open({"t": pa.array([value], pa.timestamp(unit))})

    fitted = times(1, "ms").fit({"t": "t", "h": rl.hashed("t", 2**40), "v": rl.vocab("t")})
    assert_same(times(1000, "us").read(fitted), times(1, "ms").read(fitted))
    assert times(2, "s").read(fitted)["t"].tolist() == [2000]
    with refused(ValueError, "'t' cannot become timestamp\\[ms\\] without loss"):
        times(1, "us").read(fitted)
    with refused(ValueError, "fitted as timestamp\\[ms\\], but is int64"):
        rl.open({"t": [1]}).read(fitted)


def test_the_kind_of_a_hashed_key_is_frozen():
    fitted = rl.open({"x": ["4"]}).fit({"x": rl.hashed("x", 1000)})
    with refused(ValueError, "fitted with text keys, but is int64"):
        rl.open({"x": [4]}).read(fitted)


def test_integers_past_int64_have_no_size():
    dataset = rl.open({"x": np.array([1, 2**63], "u8")})
    assert dataset.fit(["x"])["x"].size is dataset.pack(["x"]).features["x"].size is None


def test_a_shape_is_frozen():
    fitted = rl.open({"x": np.zeros((1, 3))}).fit(["x"])
    with refused(ValueError, r"rows of \(3,\), not \(4,\)"):
        rl.open({"x": np.zeros((1, 4))}).read(fitted)


def test_saved_and_pickled_features_are_equal(tmp_path):
    fitted = rl.open(TABLE).fit(FEATURES)
    fitted.save(tmp_path / "features")
    for copy in rl.Features.load(tmp_path / "features"), pickle.loads(pickle.dumps(fitted)):
        assert copy == fitted
        assert_same(rl.open(TABLE).read(copy), rl.open(TABLE).read(fitted))
    assert [path.name for path in tmp_path.iterdir()] == ["features"]


def test_every_damage_to_saved_features_is_noticed(tmp_path):
    path = tmp_path / "features"
    rl.open(TABLE).fit(FEATURES).save(path)
    data = path.read_bytes()
    for at in range(0, len(data), 7):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]:
            path.write_bytes(damaged)
            with refused(OSError, "features"):
                rl.Features.load(path)


@pytest.mark.parametrize("act", [rl.Features.load, rl.open(TABLE).fit(["f"]).save])
def test_a_missing_place_is_named(tmp_path, act):
    with refused(FileNotFoundError, "nowhere"):
        act(tmp_path / "nowhere" / "features")
