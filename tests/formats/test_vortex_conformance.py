"""One suite for every encoding. vortex-data reads each file too, which checks the encoders."""

import struct

import numpy as np
import pyarrow as pa
import pytest
import vortex
from hypothesis import given
from hypothesis import strategies as st
from vortex_cases import CASES, made
from vortex_checks import assert_reads_as, by_vortex_data, exact
from vortex_files import (
    Layout,
    Node,
    bit_packed,
    bools,
    constant,
    file_bytes,
    flat,
    message,
    one_column,
    primitive,
)

import rowlane as rl
from rowlane._formats.vortex.cpu.nodes import RULES
from rowlane._formats.vortex.survey import survey


def check(path, expected):
    assert exact(by_vortex_data(path)["x"].cast(expected.type)) == exact(expected)
    assert_reads_as(path, pa.table({"x": expected}))


def encodings(path, column="x"):
    return survey(rl.open(path)._union.readers, column)


@pytest.mark.parametrize("name", list(CASES))
def test_an_encoding_gives_its_values(tmp_path, name):
    for number, (rows, has_nulls) in enumerate(
        [(1, False), (1024, True), (2077, False), (1025, True)]
    ):
        expected, node = made(name, rows, has_nulls)
        path = tmp_path / str(number)
        path.write_bytes(one_column(expected.type, node, rows))
        check(path, expected)
        (found,) = encodings(path)
        is_theirs = "delta" in found.tree or "zstd-num" in name
        assert ("vortex-data" in found.decoder) == is_theirs


def test_every_rule_has_a_case():
    def ids(node):
        return {node.id}.union(*map(ids, node.children))

    covered = set().union(*(ids(made(name, 9, True)[1]) for name in CASES))
    assert set(RULES) - covered == {"vortex.pco", "vortex.fsst", "vortex.onpair"}  # see below


def test_encodings_that_only_vortex_data_writes(tmp_path):
    rng, decoders = np.random.default_rng(0), []
    words = ["".join(rng.choice(list("abcdefghij"), rng.integers(3, 9))) for _ in range(3000)]
    options = vortex.io.VortexWriteOptions
    older = options.default().with_edition("core2025.10.0")
    for rows, writer in (200, options.default()), (900, older), (9000, options.compact()):
        texts = [f"http://x.org/{words[a]}/{words[b]}" for a, b in rng.integers(0, 3000, (rows, 2))]
        values = rng.lognormal(3, 1, rows).astype("i8") if rows == 9000 else texts
        table, path = (
            pa.table({"x": pa.array(values, mask=rng.random(rows) < 0.2)}),
            tmp_path / str(rows),
        )
        writer.write(table, str(path))
        assert_reads_as(path, table)
        decoders += [(one.tree.partition("(")[0], one.decoder) for one in encodings(path)]
    assert decoders == [
        ("onpair", "by string"),
        ("fsst", "by string"),
        ("pco", "vortex-data, for vortex.pco"),
    ]


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_every_packed_width(tmp_path, size):
    rng, path = np.random.default_rng(size), tmp_path / "a"
    for width in range(8 * size + 1):
        values = np.frombuffer(rng.bytes(2100 * size), f"u{size}") >> (8 * size - width)
        values = values.view(f"{'iu'[width % 2]}{size}")
        path.write_bytes(
            one_column(pa.from_numpy_dtype(values.dtype), bit_packed(values, width), 2100)
        )
        dataset, picks = rl.open(path), np.arange(0, 2100, 19)
        assert np.array_equal(dataset.read(["x"])["x"], values)
        assert np.array_equal(dataset.take(picks, ["x"])["x"], values[picks])


@given(
    names=st.sampled_from(
        [
            ["packed-i4-19-17", "plain-i4", "zigzag-4", "sparse-plain-i4-0", "sequence-i4--3"],
            ["alp-4-7-3", "alp_rd-4", "dictionary-plain-f4", "run_ends-plain-f4-0", "run_lengths"],
            ["varbin", "dictionary-varbin", "zstd-strings-False", "repeated-string"],
            ["lists-dictionary-varbin"],
        ]
    ).flatmap(lambda kinds: st.lists(st.sampled_from(kinds), min_size=2, max_size=3)),
    sizes=st.lists(st.sampled_from([1, 7, 130, 1023, 1024, 1025]), min_size=3, max_size=3),
    has_nulls=st.booleans(),
)
def test_chunks_of_any_size_and_encoding_follow_each_other(
    tmp_path_factory, names, sizes, has_nulls
):
    parts = [made(name, rows, has_nulls) for name, rows in zip(names, sizes, strict=False)]
    expected = pa.concat_arrays([values for values, _ in parts])
    chunks = tuple(flat(node, len(values)) for values, node in parts)
    path = tmp_path_factory.mktemp("chunks") / "a"
    path.write_bytes(one_column(expected.type, Layout("vortex.chunked", len(expected), chunks)))
    check(path, expected)


@pytest.mark.parametrize("inner", ["plain-f8", "varbin"])
def test_a_dictionary_that_chunks_share(tmp_path, inner):
    values, node = made(inner, 50, True)
    rng = np.random.default_rng(0)
    codes, present = rng.integers(0, 50, 3000).astype("u2"), rng.random(3000) < 0.9
    chunks = tuple(
        flat(primitive(codes[cut], bools(present[cut])), 1500)
        for cut in (slice(1500), slice(1500, None))
    )
    children = flat(node, 50), Layout("vortex.chunked", 3000, chunks)
    column = Layout("vortex.dict", 3000, children, message(1, True))
    (tmp_path / "a").write_bytes(one_column(values.type, column))
    check(tmp_path / "a", values.take(pa.array(codes, mask=~present)))


def test_views_that_share_their_bytes_get_the_room_that_they_need(tmp_path):
    text = b"a long string " * 500
    view = struct.pack("<I4sII", len(text), text[:4], 0, 0)
    node = Node("vortex.varbinview", b"", (text, view * 300))
    (tmp_path / "a").write_bytes(one_column(pa.string(), node, 300))
    check(tmp_path / "a", pa.array([text.decode()] * 300))


def test_a_constant_list_gets_the_room_that_its_plans_need(tmp_path):
    kind, items = pa.list_(pa.int32()), list(range(300))
    (tmp_path / "a").write_bytes(one_column(kind, constant(items, kind), 3))
    assert rl.open(tmp_path / "a").to_arrow()["x"].to_pylist() == [items] * 3


def test_a_layout_that_we_lack_goes_to_vortex_data(tmp_path):
    """A table that is stored in chunks of structs, and not by column."""
    expected, node = made("structs", 500, False)
    root = Layout("vortex.chunked", 1000, (flat(node, 500),) * 2)
    (tmp_path / "a").write_bytes(file_bytes(list(expected.type), root))
    table = pa.Table.from_struct_array(pa.concat_arrays([expected] * 2))
    assert_reads_as(tmp_path / "a", table)
    assert list(encodings(tmp_path / "a", "a")) == [("", "vortex-data, for the file's layout")]
