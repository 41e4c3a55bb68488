"""Means, deviations and quantiles: against other libraries, and however the rows are cut."""

import math
import statistics
import threading
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler
from support import assert_same, lists_of, read, refused, write_parquet

import rowlane as rl
from rowlane._dataset.union import Union
from rowlane._features.statistics import quantiles
from rowlane._features.statistics.moments import Moments
from rowlane._features.statistics.quantiles import Quantiles
from rowlane._queue.ranks import Ranks
from rowlane.distributed import _messages

NAN, INF = math.nan, math.inf


def fit(values, feature):
    return rl.open({"x": values}).fit({"x": feature})["x"]


def awkward_columns():
    rng = np.random.default_rng(0)
    gaps = np.where(rng.random(2000) < 0.3, NAN, rng.lognormal(0, 2, 2000))
    return {"offset": 1e9 + rng.random(2000), "gaps": gaps, "same": np.full(2000, 0.1)}


def test_standardize_is_scikit_learns():
    table = awkward_columns()
    matrix, dataset = np.column_stack([*table.values()]), rl.open(table)
    scaler = StandardScaler().fit(matrix)
    z = dataset.fit({"z": rl.standardize(rl.stack("*"), dtype="float64")})["z"]
    np.testing.assert_allclose([z.mean, z.std], [scaler.mean_, scaler.scale_], 1e-9)
    got = dataset.read({"z": z})["z"]
    np.testing.assert_allclose(got, scaler.transform(matrix), atol=1e-4)
    np.testing.assert_array_equal(got, (matrix - z.mean) / z.std)
    assert fit(matrix, rl.standardize("x")).mean == z.mean  # a matrix also goes by columns
    assert_same(
        read(pa.array(matrix.tolist()), rl.standardize(rl.column("x", shape=3))), got.astype("f4")
    )


@pytest.mark.parametrize(
    "values",
    [
        [1e16, 1, -1e16],
        [1.7e308, 1.7e308, -3.0],
        [5e-324, 3e-310, 0],
        [2.0**52 + n for n in range(9)],
    ],
)
def test_moments_are_exact(values):
    fitted = fit(pa.array(values, pa.float64()), rl.standardize("x"))
    assert fitted.mean == float(sum(map(Fraction, values)) / len(values))
    assert fitted.std == statistics.pstdev(values)


@pytest.mark.parametrize("values", [pa.nulls(2), pa.array([NAN, None]), pa.array([], pa.int8())])
def test_a_column_without_values_has_neutral_statistics(values):
    z = fit(values, rl.standardize("x"))
    assert (z.mean, z.std, fit(values, rl.bucket("x", quantiles=4)).edges) == (0, 1, ())
    for name in "mean", "median":
        assert read(values, rl.column("x", fill=name)).tolist() == [0] * len(values)


def test_an_infinity_has_a_rank_but_no_mean():
    with refused(ValueError, "'x' has an infinite value.*rl.clip"):
        fit([1, -INF], rl.standardize("x"))
    assert fit([-INF, 1, 2, INF, INF], rl.bucket("x", quantiles=[0, 0.5, 0.9])).edges == (
        -INF,
        2,
        INF,
    )


@pytest.mark.parametrize("name", ["mean", "median"])
def test_statistical_fills_are_scikit_learns(name):
    table = awkward_columns()
    expected = SimpleImputer(strategy=name).fit_transform(pd.DataFrame(table))
    dataset = rl.open(
        table | {"gaps": pa.array(table["gaps"], mask=table["gaps"] != table["gaps"])}
    )
    for source in dataset, rl.open(table):
        got = source.read(source.fit({"x": rl.stack("*", dtype="float64", fill=name)}))["x"]
        np.testing.assert_allclose(got, expected, 1e-14)
    assert_same(read([1, None, 2], rl.column("x", fill=name)), np.float32([1, 1.5, 2]))
    with refused(ValueError, f"the {name} of 'x' holds 1.5, which does not fit int32"):
        read([1, None, 2], rl.column("x", dtype="int32", fill=name))
    matrix = pa.array([[1, None], [None, 4], [3, 8]])
    assert read(matrix, rl.column("x", shape=2, fill=name)).tolist() == [[1, 6], [2, 4], [3, 8]]


def test_a_whole_median_fills_integers():
    rows = rl.open({"x": [1, None, 3]}).pack({"x": rl.column("x", dtype="int8", fill="median")})
    assert_same(rows.take(range(3))["x"], np.int8([1, 2, 3]))
    assert rows.features["x"].size == 4


def test_quantiles_of_few_values_are_pandas_and_equal_ones_merge():
    x = np.random.default_rng(0).normal(size=1001)
    assert fit(x, rl.bucket("x", quantiles=8)).edges == tuple(pd.qcut(x, 8, retbins=True)[1][1:-1])
    merged = fit([0] * 90 + [1] * 10, rl.bucket("x", quantiles=4))
    assert (merged.edges, merged.size) == ((0,), 3)
    assert fit(np.arange(6).reshape(3, 2), rl.bucket("x", quantiles=2)).edges == (2.5,)


def test_statistics_of_lists_count_the_kept_items():
    lists = [[100, 1, 3], [], [5, 7]]
    z = rl.standardize(rl.ragged("x", max_len=2, keep="last"))
    assert (fit(lists, z).mean, fit(lists, rl.bucket("x", quantiles=2)).edges) == (4, (5,))
    assert lists_of(read([[1, None], [3]], rl.column("x", fill="mean"))) == [[1, 2], [3]]


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_quantiles_hold_their_rank_in_bounded_memory(order, monkeypatch):
    monkeypatch.setattr(quantiles, "BLOCK_ROWS", 1 << 13)  # as deep as for 16 times the rows
    x = 1e12 + np.random.default_rng(0).lognormal(5, 3, 1_000_000)
    x, found, shares = np.sort(x) if order == "sorted" else x, Quantiles(1), np.linspace(0, 1, 201)
    for first in range(0, len(x), 50_000):
        found.add(x[first : first + 50_000, None], range(first, first + 50_000), None)
        assert sum(len(one.values) for one in found._nodes.values()) <= 7 * quantiles.POINTS
    found.unite(Ranks())
    ranks = np.sort(x).searchsorted(found.at(shares.tolist())[0]) / len(x)
    assert 0 < np.abs(ranks - shares).max() < 0.0003


class ThreadRanks(Ranks):
    """Threads that exchange what real ranks would send."""

    def __init__(self, rank, barrier, letters):
        self.rank, self.size, self._barrier, self._letters = rank, barrier.parties, barrier, letters

    def exchange(self, values):
        self._letters[self.rank] = list(map(_messages.encode, values))
        self._barrier.wait()
        return [_messages.decode(self._letters[rank][self.rank]) for rank in range(self.size)]


def test_statistics_do_not_depend_on_chunks_or_ranks(monkeypatch):
    monkeypatch.setattr(quantiles, "BLOCK_ROWS", 500)
    monkeypatch.setattr(quantiles, "POINTS", 64)
    rng, results = np.random.default_rng(0), []
    x = np.where(rng.random((9999, 2)) < 0.1, NAN, rng.lognormal(0, 9, (9999, 2)))

    def run(chunks, rank, meetings):
        moments, found = Moments(2, "x"), Quantiles(2)
        for statistic, meeting in zip((moments, found), meetings, strict=True):
            for rows in chunks:
                statistic.add(x[rows.start : rows.stop], rows, None)
            statistic.unite(ThreadRanks(rank, *meeting))
        results.append((moments.means(), moments.deviations(), found.at([0.1, 0.5, 0.77])))

    for count in 1, 2, 3:
        cuts = [0, *sorted(rng.choice(len(x), 9 * (count - 1), replace=False).tolist()), len(x)]
        chunks = list(map(range, cuts, cuts[1:]))[::-1]
        meetings = [(threading.Barrier(count), {}) for _ in range(2)]
        threads = [
            threading.Thread(target=run, args=(chunks[rank::count], rank, meetings))
            for rank in range(count)
        ]
        for step in "start", "join":
            for thread in threads:
                getattr(thread, step)()
    assert results == results[:1] * 6


def test_a_wide_matrix_is_fitted_as_its_columns_are_but_not_one_by_one(monkeypatch):
    monkeypatch.setattr(quantiles, "BLOCK_ROWS", 7)
    monkeypatch.setattr(quantiles, "POINTS", 8)
    x = np.random.default_rng(0).normal(size=(45, 300))
    x[:, 0], x[:, 1], x[:30, 2], x[::2, 3] = NAN, x[:, 1].round(), NAN, -0.0
    x[::3, 4], x[1::3, 4], x[5:, 5] = INF, -INF, INF
    features = rl.column("x", fill="median"), rl.standardize(rl.clip("x", -9, 9))
    median, z = ([fit(x[:, at], one) for at in range(7)] for one in features)
    merges, merged = [], quantiles._merged
    monkeypatch.setattr(quantiles, "_merged", lambda *two: merges.append(1) or merged(*two))
    monkeypatch.setattr(Moments, "_sums_of", None)
    assert fit(x, features[0]).fill[:7] == tuple(one.fill for one in median)
    assert len(merges) == 45 // 7
    wide = fit(x, features[1])
    assert [*zip(wide.mean, wide.std, strict=True)][:7] == [(one.mean, one.std) for one in z]


def test_files_and_memory_fit_alike(tmp_path):
    table = pa.table({"x": np.random.default_rng(0).lognormal(0, 3, 300_000)})
    path = write_parquet(tmp_path / "a.parquet", table, row_group_size=70_001)
    features = {"z": rl.standardize(rl.log1p("x")), "b": rl.bucket("x", quantiles=50)}
    assert rl.open(path).fit(features) == rl.open(table).fit(features)


def test_all_features_share_one_pass_unless_statistics_nest(monkeypatch):
    reads, original = [], Union.read
    monkeypatch.setattr(Union, "read", lambda *given: reads.append(1) or original(*given))
    dataset = rl.open({"x": [1.0, None, 4.0, 4.0], "s": list("abab")})
    filled = rl.column("x", fill="median")
    dataset.fit({"z": rl.standardize("x"), "f": filled, "v": rl.vocab("s")})
    assert len(reads) == 1
    nested = dataset.fit({"z": rl.standardize(filled), "v": rl.vocab("s")})
    assert (len(reads), nested["z"].mean) == (3, 3.25)


@pytest.mark.parametrize(
    "make",
    [
        lambda: rl.standardize("x") + 1,
        lambda: rl.stack("x", fill="mean"),
        lambda: rl.bucket("x", quantiles=2),
    ],
)
def test_only_fit_and_pack_fit_and_pack_only_once(make):
    train, val, features = rl.open({"x": [1, 3]}), rl.open({"x": [7, 8]}), {"x": make()}
    with refused(ValueError, "'x' has a statistic that is not fitted"):
        train.read(features)
    rows = train.pack(features)
    with refused(ValueError, "rows.features"):
        val.pack(features)
    assert val.fit(rows.features) == val.pack(rows.features).features == rows.features
