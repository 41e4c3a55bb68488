"""However a table waits for its layout, its pack is the same."""

import collections
import errno
import itertools
import shutil

import numpy as np
import pyarrow as pa
import pytest
from support import assert_same, refused, write_parquet

import rowlane as rl
from rowlane._dataset.selection import Selection
from rowlane._records import container
from rowlane._system import filling
from rowlane._system.memory import HUGE_PAGE
from rowlane._writing import columns, draft, held, plan, sampling, writer

ROWS = 70_000
FEATURES = {
    "numbers": rl.stack(["price", "noise"], dtype="float32", fill=0),
    "ids": rl.stack(["count", rl.hashed("city", 1000)], dtype="int64"),
    "seen": rl.ragged("seen"),
    "embedding": "embedding",
    "pixels": "pixels",
}


def fixed_lists(matrix):
    return pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("table")
    offsets = np.cumsum([0, *rng.integers(0, 4, ROWS)])
    table = pa.table(
        {
            "price": pa.array(rng.lognormal(3, 1, ROWS).round(2), mask=rng.random(ROWS) < 0.1),
            "noise": rng.normal(size=ROWS),
            "count": rng.zipf(1.7, ROWS),
            "city": rng.choice(["Oslo", "Lima", "Pune"], ROWS),
            "seen": pa.ListArray.from_arrays(offsets, rng.integers(0, 999, offsets[-1])),
            "embedding": fixed_lists(rng.normal(size=(ROWS, 8)).astype("f4")),
            "pixels": fixed_lists(rng.integers(0, 200, (ROWS, 32), "u1")),
        }
    )
    for number, start in enumerate(range(0, ROWS, 25_000)):
        write_parquet(folder / f"{number}.parquet", table[start : start + 25_000])
    return folder


@pytest.fixture
def rows_read(monkeypatch):
    """How many rows of each column are read."""
    counts, read = collections.Counter(), Selection._read

    def counting(self, piece, picked, start, request, names, **hints):
        for chunk in read(self, piece, picked, start, request, names, **hints):
            counts.update(dict.fromkeys(names, len(chunk.positions)))
            yield chunk

    monkeypatch.setattr(Selection, "_read", counting)
    return counts


def fill_disk(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(held, "write_at", refuse)


def leave_little_disk(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=10**6))


@pytest.mark.parametrize(
    ("memory", "hindrance", "reads"),
    [(300_000, None, 1), (0, None, 1), (0, fill_disk, 2), (0, leave_little_disk, 2)],
)
def test_what_is_spilled_or_read_again_gives_the_same_bytes(
    files, tmp_path, monkeypatch, rows_read, memory, hindrance, reads
):
    dataset = rl.open(files)
    dataset.pack(FEATURES, path=tmp_path / "held")
    monkeypatch.setattr(held, "MEMORY_BYTES", memory)
    monkeypatch.setattr(columns, "CHUNK_ROWS", 7001)
    monkeypatch.setattr(writer, "WRITE_BYTES", 200_000)
    if hindrance:
        hindrance(monkeypatch)
    rows_read.clear()
    rows = dataset.pack(FEATURES, path=tmp_path / "other")
    # Beside a sample. What needs no survey is read once in any case.
    assert {name: count // ROWS for name, count in rows_read.items()} == {
        **dict.fromkeys(["price", "count", "seen"], reads),
        **dict.fromkeys(["noise", "city", "embedding", "pixels"], 1),
    }
    assert (tmp_path / "other").read_bytes() == (tmp_path / "held").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_file()) == ["held", "other"]
    assert_same(rows.take(np.arange(ROWS)), dataset.read(FEATURES))
    assert rows.features == dataset.fit(FEATURES)


def test_spilled_files_are_freed_as_they_are_read(files, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWLANE_THREADS", "1")
    monkeypatch.setattr(held, "MEMORY_BYTES", 0)
    monkeypatch.setattr(held, "LEAST_FILE_BYTES", 1)
    monkeypatch.setattr(columns, "CHUNK_ROWS", 3000)
    dataset, still_open, fetch = rl.open(files), [], held.Holder.fetch

    def counting(self, chunk):
        fetched = fetch(self, chunk)
        still_open.append(sum(not file.stream.closed for file in self._files))
        return fetched

    monkeypatch.setattr(held.Holder, "fetch", counting)
    rows = dataset.pack(FEATURES, path=tmp_path / "rows")
    assert_same(rows.take(np.arange(ROWS)), dataset.read(FEATURES))
    assert (
        len(still_open) / 2 > still_open[0] > still_open[len(still_open) // 2] > still_open[-1] == 0
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_whole_numbers_among_floats_keep_their_bits_in_every_codec(dtype, tmp_path, monkeypatch):
    """Some tiles hold them as integers. Which do depends on the chunks, but the pack does not."""
    rng, rows = np.random.default_rng(0), 20_000

    def rarely(others, usual):
        return np.where(rng.random(rows) < 3e-4, rng.choice(others, rows), usual)

    counts, is_late = rng.integers(-40, 200, rows), np.arange(rows) > 3000
    table = {
        "counts": counts,
        "outliers": rarely([-(10**6), 77_777, 2**23], counts),
        "strays": rarely([-0.0, 0.1, np.nan, np.inf], counts),
        "marker": np.where(rng.random(rows) < 0.2, -9999, counts),
        "steps": rarely([1], counts * 60),
        "few": rarely(np.arange(50), rng.choice([-3, 0, 1000, 4 * 10**6], rows)),
        "prices": counts + is_late * rng.integers(0, 100, rows) / 100,
        "noise": np.where(is_late, rng.normal(size=rows), counts),
        "constant": np.full(rows, -7),
    }
    table = {name: one.astype(dtype) for name, one in table.items()}
    packed = rl.open(table).pack(list(table), path=tmp_path / "one")
    assert_same(packed.take(np.arange(rows)), table)
    codecs = {group.fields[0].codec for group in packed._store.groups}
    assert codecs == {"scaled", "dict", "for", "raw"}
    monkeypatch.setattr(columns, "CHUNK_ROWS", 777)
    rl.open(table).pack(list(table), path=tmp_path / "other")
    assert (tmp_path / "other").read_bytes() == (tmp_path / "one").read_bytes()


def test_a_small_table_is_read_just_once(files, rows_read):
    rl.open(files).pack({name: FEATURES[name] for name in ("numbers", "ids")})
    assert set(rows_read.values()) == {ROWS}


@pytest.mark.parametrize("rows", [1, 17, 16_385, 70_001])
def test_ranks_take_the_same_sample_between_them(rows):
    dataset = rl.open({"x": np.arange(rows), "y": np.arange(rows).astype("f4"), "z": [7] * rows})
    leaves = columns.packed_leaves(dataset.fit(["x", "y", "z"]))
    reader = columns.ColumnReader(leaves, dataset._names)

    def sample(own):
        taken = sampling.SpreadSample(own, rows, 3)
        for part in dataset._select().parts_at(np.array(own, "i8")):
            for chunk in reader.read(part):
                taken.add(own.start + part.start, chunk.pieces["records"])
        return [taken.of(leaf.columns) for leaf in leaves]

    whole, cuts = sample(range(rows)), [0, rows // 3, rows // 3 + 1, rows]
    shares = [sample(range(*pair)) for pair in itertools.pairwise(cuts)]
    for expected, *pieces in zip(whole, *shares, strict=True):
        assert_same(np.concatenate(pieces), expected)
    assert (
        whole[0].tolist()
        == whole[1].astype("i4").view("f4").tolist()
        == sorted(set(whole[0].tolist()))
    )
    assert set(whole[2].tolist()) == {7}
    assert whole[0][-1] > 0.98 * (rows - 1) - 1


@pytest.mark.parametrize("change", [[1, 2, 3], [], [10**9]])
def test_lists_that_change_before_they_are_read_again(monkeypatch, change):
    monkeypatch.setattr(held, "MEMORY_BYTES", 0)
    dataset, decide = rl.open({"seen": [[1]] * 50}), plan.PackPlan.decide

    def decide_and_change(self):
        decide(self)
        other = rl.open({"seen": [[1]] * 49 + [change]})
        self.source = self.source._replace(parts=other._select().parts())

    monkeypatch.setattr(plan.PackPlan, "decide", decide_and_change)
    with refused(ValueError, "'seen' changed while they were packed"):
        dataset.pack(["seen"])


@pytest.mark.parametrize("seed", range(3))
def test_a_draft_takes_pieces_in_any_order_and_writes_whole_pages(tmp_path, monkeypatch, seed):
    rng, writes, write_at = np.random.default_rng(seed), [], draft.write_at
    sections = {
        name: np.frombuffer(rng.bytes(size), "u1")
        for name, size in [("a", 7_000_001), ("b", 0), ("c", 2_500_000)]
    }
    pieces = []
    for name, data in sections.items():
        cuts = np.sort([0, *rng.integers(0, len(data) + 1, 4**seed), len(data)]).tolist()
        pieces += [(name, start, data[start:stop]) for start, stop in itertools.pairwise(cuts)]

    def noting(descriptor, data, offset):
        writes.append(offset)
        write_at(descriptor, data, offset)

    monkeypatch.setattr(draft, "write_at", noting)
    monkeypatch.setattr(filling, "SMALL_FILE_BYTES", 0)
    with (tmp_path / "pack").open("w+b") as file:
        shapes = {name: data.shape for name, data in sections.items()}
        made = draft.Draft(file.fileno(), {"version": "1"}, shapes)
        for at in rng.permutation(len(pieces)):
            made.write(*pieces[at])
        assert {one for one in writes if one % HUGE_PAGE} == {
            made.start_of("a"),
            made.start_of("c"),
        }
        made.seal({})
        opened = container.Container(file.fileno(), None)
    for name, data in sections.items():
        assert opened.sections[name].read().tobytes() == data.tobytes()


def test_a_sample_reaches_every_column_of_a_matrix():
    matrix = np.random.default_rng(0).integers(0, 10**6, (sampling.SAMPLE_VALUES, 3, 3)) / 100
    matrix[:, 0, 0] = matrix[:, 0, 0].round()
    (field,) = rl.open({"m": matrix}).pack(["m"])._store.groups[0].fields
    assert (field.codec, field.width) == ("scaled", 20)
