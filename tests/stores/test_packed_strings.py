"""Text and bytes in packs and Loaders. Stacks of views have them too, in `view_stacks`."""

import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import stored
import torch
from gpu_checks import assert_same_on
from store_kinds import assert_loads, assert_takes
from support import FIXTURES, assert_same, refused, write_parquet

import rowlane as rl
from rowlane._features import encode
from rowlane._formats import ipc
from rowlane._loader import passes
from rowlane._records import container
from rowlane._stores import joined_lists
from rowlane._stores import rows as rows_module
from rowlane._stores.outputs import Outputs
from rowlane._writing import columns, held
from rowlane._writing.draft import Draft

FEATURES = {"text": rl.text("text"), "i": "i", "blob": rl.binary("blob"), "list": "list"}


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(3, 2, count).astype(int)
    text = [None if n % 7 == 0 else f"é{seed}" * (n % 9) for n in lengths]
    blobs = [None if n % 5 == 1 else rng.bytes(n) for n in lengths]
    return pa.table(
        {
            "text": pa.array(text, pa.large_string()),
            "i": np.arange(count),
            "blob": pa.array(blobs, pa.large_binary()),
            "list": pa.array([[n] * (n % 3) for n in lengths.tolist()], pa.list_(pa.int64())),
        }
    )


def taking(data):
    """The reference: Arrow's own take, for the strings."""

    def take(indices):
        own = data.take(np.array(indices, int) % len(data))
        numbers = rl.open(own).read(["i", "list"])
        return {
            name: numbers[name] if name in numbers else own[name].combine_chunks()
            for name in FEATURES
        }

    return take


TABLE = table(3000)


@pytest.fixture(scope="module")
def rows():
    return rl.open(TABLE).pack(FEATURES)


def test_takes_in_one_part_and_in_many(rows, monkeypatch):
    assert list(rows.features) == list(FEATURES)
    assert_takes(rows, taking(TABLE))
    assert_takes(pickle.loads(pickle.dumps(rows)), taking(TABLE))
    monkeypatch.setattr(rows_module, "PART_BYTES", 20_000)
    assert_takes(rows, taking(TABLE))


def test_the_parts_of_a_take_write_long_rows_in_place(rows, monkeypatch):
    """In a zip, only the first member's items can be counted, so the others' are copied."""
    monkeypatch.setattr(rows_module, "PART_BYTES", 20_000)
    monkeypatch.setattr(joined_lists, "LONG_LIST_BYTES", 0)
    monkeypatch.setattr(container, "VERIFIED_AT_ONCE_BYTES", 0)
    halves = rows.select(["text", "i"]), rows.select(["blob", "list"])
    chained = rl.concat([rows.subset(slice(999)), rows.subset(slice(999, None))])
    for view in rl.zip(halves), chained, pickle.loads(pickle.dumps(rows)):
        assert_takes(view, taking(TABLE))
    written, collect = [], Outputs.collect

    def note(outputs):
        written.append(outputs.arrays["blob"].ctypes.data)
        return collect(outputs)

    monkeypatch.setattr(Outputs, "collect", note)
    assert rows.take(range(len(rows)))["blob"].buffers()[2].address == min(written) < max(written)


@pytest.mark.parametrize("shuffle", [True, False, "block"])
def test_batches_stay_whole_while_the_ring_goes_on(rows, shuffle, monkeypatch):
    monkeypatch.setattr(passes, "RUN_BYTES", 30_000)
    assert_loads(rows, taking(TABLE), 50, shuffle=shuffle)


def test_one_row_is_str_bytes_or_none(rows):
    wanted = TABLE.select(["text", "blob"])[:40].to_pylist()
    strings = rows.select(["text", "blob"])
    assert [strings[at] for at in range(40)] == strings.__getitems__(range(40)) == wanted
    assert {type(one) for row in wanted for one in row.values()} == {str, bytes, type(None)}
    assert list(rows[0]) == list(FEATURES)


def test_packs_with_and_without_nulls_concatenate():
    days = [table(500, 1), table(0), table(300, 2).drop_null(), table(1, 3)]
    joined = rl.concat([rl.open(day).pack(FEATURES) for day in days])
    assert_takes(joined, taking(pa.concat_tables(days)))
    text, binary = (rl.open(TABLE).pack({"x": make("text")}) for make in (rl.text, rl.binary))
    with refused(ValueError, "'x' differs"):
        rl.concat([text, binary])


def test_a_join_gives_null_for_absent_strings():
    titles = rl.open({"title": ["Emma", None, ""]}).pack({"title": rl.text("title")})
    seen = rl.open({"book": [2, -1, 0, 1]}).pack(["book"])
    for missing in 1, {}, {"title": None}:
        joined = seen.join(titles, "book", missing=missing)
        assert joined.take(range(4))["title"].to_pylist() == ["", None, "Emma", None]
    with refused(ValueError, "no row is there"):
        seen.join(titles, "book")
    with refused(ValueError, "null for an absent 'title'"):
        seen.join(titles, "book", missing={"title": "unknown"})


def test_what_adds_an_axis_or_needs_a_key_refuses_strings(rows):
    rows, pairs = rows.select(["i", "text"]), rl.open({"on": np.ones((2, 2), int)}).pack(["on"])
    for view in (
        lambda: rows.windows(2),
        lambda: rows.groups("i"),
        lambda: rows.take([[0]]),
        lambda: pairs.join(rows, "on"),
    ):
        with refused(ValueError, r"add an axis to 'text'.* with select\.$"):
            view()
    with refused(ValueError, "'text' is large_string. Pack it with rl.vocab"):
        rows.split([0.5, 0.5], by="text")
    with refused(KeyError, "no feature"):
        rows.select(["text is not null"])


def test_a_budget_counts_bytes(rows):
    rows, lengths = rows.select(["i", "text"]), pc.binary_length(TABLE["text"]).fill_null(0)
    assert rows.lengths("text").tolist() == lengths.to_pylist()
    for batch in rl.Loader(rows, rl.Budget("text", 2000)):
        assert batch["text"].to_pylist() == TABLE["text"].take(batch["i"]).to_pylist()
        assert len(batch["i"]) * lengths.to_numpy()[batch["i"]].max() <= 2000


def test_a_mixture_keeps_each_row_whole(rows):
    other = table(70, 1).rename_columns(["words", "i", "blob", "list"])
    sources = {"a": rows, "b": rl.open(other).pack(FEATURES | {"text": rl.text("words")})}
    mixture = rl.mix(sources, weights={"a": 1, "b": 1}, length=400, label="from")
    assert list(mixture.features) == [*FEATURES, "from"]
    for batch in rl.Loader(mixture, 50):
        indices = batch["i"] + len(TABLE) * batch.pop("from")
        assert_same(batch, taking(pa.concat_tables([TABLE, table(70, 1)]))(indices))


def test_a_transform_gets_arrays_on_several_threads(rows):
    both, threads = threading.Barrier(2, timeout=60), set()

    def lengths(batch, rng):
        if threading.get_ident() not in threads and len(threads) < 2:
            threads.add(threading.get_ident())
            both.wait()
        return batch["i"].tolist(), batch["text"].to_pylist()

    for indices, text in rl.Loader(rows, 64, transform=lengths):
        assert text == TABLE["text"].take(indices).to_pylist()


@pytest.mark.parametrize("names", [list(FEATURES), ["blob"]])
def test_strings_stay_arrow_beside_tensors(names):
    dataset = rl.open(TABLE[:24])
    rows = dataset.pack({name: FEATURES[name] for name in names})
    assert_same_on("cpu", rows.take([5, 0], device="cpu"), rows.take([5, 0]))
    for got, wanted in zip(rl.Loader(rows, 10, device="cpu"), rl.Loader(rows, 10), strict=True):
        assert_same_on("cpu", got, wanted)
    assert_same_on("cpu", dataset.read(rows.features, device="cpu"), rows.take(range(24)))
    assert_same_on("cpu", next(dataset.scan(rows.features, device="cpu")), rows.take(range(24)))


def test_a_dataloader_collates_them():
    kept = rl.open(TABLE.drop_null()).pack({"text": rl.text("text")})
    batch = next(iter(torch.utils.data.DataLoader(kept, 5)))
    assert batch == TABLE.drop_null().select(["text"])[:5].to_pydict()


@pytest.mark.parametrize("other", ["b", "", None])
def test_a_state_notices_other_strings(other):
    def loader(last):
        return rl.Loader(rl.open({"x": ["a"] * 9 + [last]}).pack({"x": rl.text("x")}), 4)

    first = loader("" if other is None else None)
    next(iter(first))
    loader("" if other is None else None).load_state_dict(first.state_dict())
    with refused(ValueError, "'x( is not null)?' has other values"):
        loader(other).load_state_dict(first.state_dict())


@pytest.mark.parametrize("way", ["spilled", "read again", "beside an embedding"])
def test_what_memory_cannot_hold_gives_the_same_pack(tmp_path, monkeypatch, way):
    vectors = np.random.default_rng(0).random(len(TABLE) * 16, np.float32)
    data = TABLE.append_column("vector", pa.FixedSizeListArray.from_arrays(vectors, 16))
    features = FEATURES | ({"vector": "vector"} if way == "beside an embedding" else {})
    whole = rl.open(data).pack(features)
    monkeypatch.setattr(held, "MEMORY_BYTES", 1)
    monkeypatch.setattr(columns, "CHUNK_ROWS", 1000)
    monkeypatch.setattr(encode, "EXPANDED_BYTES", 10_000)
    source = data if way == "read again" else write_parquet(tmp_path / "a.parquet", data)
    assert_same(rl.open(source).pack(features).take(range(3000)), whole.take(range(3000)))


@pytest.mark.parametrize("write", [None, pa.ipc.new_file, pa.ipc.new_stream])
def test_large_values_are_packed_a_little_at_a_time(tmp_path, monkeypatch, write):
    """From a dictionary in memory, or from Arrow files, whose batches have few rows."""
    monkeypatch.setattr(encode, "EXPANDED_BYTES", 1 << 20)
    monkeypatch.setattr("rowlane._dataset.cache.spill_folder", lambda key, path: None)
    monkeypatch.setattr(ipc, "BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(held, "MEMORY_BYTES", 1)
    images, codes = [bytes([n]) * 100_000 for n in range(3)], np.arange(400) % 3
    source = pa.table({"x": pa.DictionaryArray.from_arrays(codes, images)})
    if write is not None:
        plain, source = source.cast(pa.schema({"x": pa.binary()})), tmp_path / "a.arrow"
        with write(source, plain.schema) as writer:
            writer.write_table(plain, max_chunksize=4)
    dataset = rl.open(source)
    before, held_bytes, write_bytes = pa.total_allocated_bytes(), [], Draft.write

    def note(*arguments):
        held_bytes.append(pa.total_allocated_bytes() - before)
        write_bytes(*arguments)

    monkeypatch.setattr(Draft, "write", note)
    rows = dataset.pack({"x": rl.binary("x")}, path=tmp_path / "a.rowlane")
    assert max(held_bytes) < 8 << 20
    assert rows.take([399, 1, 200])["x"].to_pylist() == [images[0], images[1], images[2]]


def test_a_few_large_rows_do_not_make_large_runs(monkeypatch):
    """Their average says that the whole epoch would make one small run."""
    monkeypatch.setattr(passes, "MAX_BYTES_AHEAD", 6 << 20)
    large = [bytes([n]) * 200_000 for n in range(4)]
    rows = rl.open({"x": large + [None] * 20_000}).pack({"x": rl.binary("x")})
    for step, batch in enumerate(rl.Loader(rows.subset(np.arange(100) % 4), 1, shuffle=False)):
        assert batch["x"].to_pylist() == [large[step % 4]]
        assert batch["x"].buffers()[2].size <= 1 << 20


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_damaged_heap_is_never_given_out(tmp_path, monkeypatch, shuffle):
    path = tmp_path / "a.rowlane"
    rl.open({"x": ["plain text"] * 100}).pack({"x": rl.text("x")}, path=path).close()
    path.write_bytes(path.read_bytes().replace(b"plain text", b"plain \xffext", 1))
    monkeypatch.setattr(container, "VERIFIED_AT_ONCE_BYTES", 0)
    with pytest.raises(rl.Error, match=r"'heap.0' fails its checksum"):
        next(iter(rl.Loader(rl.open_packed(path), 10, shuffle=shuffle)))


def test_stored_strings_still_open():
    rows = rl.open_packed(FIXTURES / "version-2-strings.rowlane")
    assert_same(
        rows.take(range(5)), {name: stored.STRINGS[name].chunk(0) for name in rows.features}
    )
    assert list(rows.features) == ["text", "binary"]
    assert rl.open(stored.STRINGS).pack(rows.features)._store.container.metadata["version"] == "2"
