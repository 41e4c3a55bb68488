"""The format has no checksums, so every number in a file may be a lie."""

import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import vortex
import zstandard
from support import ROOT, refused
from vortex_cases import made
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
    scalar,
)

import rowlane as rl

U8, TEN = pa.uint8(), np.arange(10, dtype="u1")
LISTS, ZERO = pa.list_(U8), constant(0, U8)


def nested(depth):
    return ZERO if depth == 0 else Node("fastlanes.for", scalar(1, U8), (), (nested(depth - 1),))


def doubling(depth):
    """Each dictionary uses the validity of its codes twice, so the steps double with each."""
    nullable = primitive(TEN, bools(TEN > 0))
    return with_children("dict", [10], doubling(depth - 1), nullable) if depth else nullable


def with_children(name, metadata, *children):
    return Node(f"vortex.{name}", message(*metadata), (), children)


def zstd_claiming(size, count):
    return made("zstd-strings-False", 10, False)[1]._replace(
        metadata=message(0, message(size, count))
    )


def zstd_holding(text, count=10):
    return Node("vortex.zstd", message(0, message(len(text), count)), (zstandard.compress(text),))


def fsst(codes, symbol_length=1):
    """Each row has one code, and there is one symbol."""
    children = constant(1, U8), primitive(np.arange(11, dtype="u1"))
    return Node("vortex.fsst", b"", (bytes(24), bytes([symbol_length]), codes), children)


def onpair(bounds, code):
    """Each row has the same code, and there is one token."""
    starts = primitive(np.arange(11, dtype="u1"))
    children = primitive(np.array(bounds, "u1")), constant(code, U8), starts, ZERO
    return Node("vortex.onpair", message(0, None, 1, 10), (bytes(20),), children)


def views(size, buffer, offset, rows=10):
    described = struct.pack("<4I", size, 0, buffer, offset) * rows
    return Node("vortex.varbinview", b"", (bytes(20), described))


def varbin(offsets, data):
    return Node("vortex.varbin", b"", (data,), (primitive(np.array(offsets, "u1")),))


LIES = [
    ("has 9 bytes, but its values need 10", U8, primitive(TEN[:9])),
    ("packed to 9 bits", U8, bit_packed(TEN, 4)._replace(metadata=message(9))),
    (
        "has 512 bytes, but its values need 640",
        U8,
        bit_packed(TEN, 4)._replace(metadata=message(5)),
    ),
    ("need 1024", U8, bit_packed(TEN, 4)._replace(metadata=message(4, 1020))),
    ("cannot hold string", pa.string(), primitive(TEN)),
    ("code lies beyond", U8, with_children("dict", [9], primitive(TEN), primitive(TEN))),
    (
        "code lies beyond its",
        pa.string(),
        with_children("dict", [9], primitive(TEN), made("varbin", 9, False)[1]),
    ),
    ("beyond the last run", U8, with_children("runend", [0, 10], primitive(TEN), ZERO)),
    ("lacks a child", U8, with_children("dict", [9], primitive(TEN))),
    (
        "list lies outside",
        LISTS,
        with_children("list", [8], ZERO, primitive(np.arange(11, dtype="u1"))),
    ),
    (
        "a list lies",
        LISTS,
        with_children("list", [99], ZERO, primitive(np.arange(11, dtype="u1")[::-1])),
    ),
    ("expands beyond its limit", U8, with_children("dict", [2**40], ZERO, ZERO)),
    ("chunk expands beyond", LISTS, with_children("list", [2**40], ZERO, ZERO)),
    (
        "more items than one batch",
        LISTS,
        with_children("listview", [2**25, 0, 2], ZERO, ZERO, constant(2**25, pa.uint32())),
    ),
    ("more than 32 levels", U8, nested(40)),
    ("exponent out of range", pa.float32(), with_children("alp", [11], constant(0, pa.int32()))),
    ("does not fit uint8", U8, Node("vortex.sequence", message(scalar(250, U8), scalar(1, U8)))),
    ("that claims 1,099", pa.string(), zstd_claiming(2**40, 10)),
    ("shorter than it claims", pa.string(), zstd_claiming(9999, 10)),
    ("fewer strings than it has rows", pa.string(), zstd_holding(bytes(36), 9)),
    ("past the end of its zstd", pa.string(), zstd_holding(bytes(36) + b"\2\0\0\0a")),
    ("(?i:utf8)", pa.string(), zstd_holding(bytes(36) + b"\2\0\0\0a\xff")),
    ("a string lies outside its data", pa.string(), fsst(bytes(9))),
    ("a string lies outside its data", pa.string(), fsst(bytes(9) + b"\1")),
    ("a string lies outside its data", pa.string(), fsst(bytes(9) + b"\xff")),
    ("a string lies outside its data", pa.string(), varbin(range(11), bytes(9))),
    ("a string lies outside its data", pa.string(), varbin([0, 2, *range(1, 10)], bytes(10))),
    ("a string lies outside its data", pa.string(), views(13, 0, 8)),
    ("a string lies outside its data", pa.string(), onpair([0, 17], 1)),
    ("a token is too long", pa.string(), onpair([0, 17], 0)),
    ("a token is too long, or lies outside", pa.string(), onpair([19, 21], 0)),
    ("a string lies outside its data", pa.string(), views(13, 1, 0)),
    ("fewer views than rows", pa.string(), views(0, 0, 0, rows=9)),
    ("symbol that is too long", pa.string(), fsst(bytes(10), symbol_length=9)),
    ("more registers or steps", U8, doubling(12)),
    ("(?i:utf)", pa.string(), varbin(range(11), b"\xff" * 10)),
    ("more values than rows", U8, Node("vortex.pco", message(b"", message(message(2**40))))),
    ("vortex.later", U8, Node("vortex.later")),
]


@pytest.mark.parametrize(("cause", "kind", "node"), LIES, ids=[lie[0] for lie in LIES])
def test_a_lie_is_refused_with_its_file_column_and_cause(tmp_path, cause, kind, node):
    (tmp_path / "lie").write_bytes(one_column(kind, node, 10))
    dataset = rl.open(tmp_path / "lie")
    features = {"x": rl.hashed("x", 9) if kind == pa.string() else "x"}
    for action in (
        dataset.to_arrow,
        lambda: dataset.read(features),
        lambda: dataset.take(range(10), features),
    ):
        with refused(OSError, f"column 'x' of '.*lie': .*{cause}"):
            action()


def test_codes_are_not_taken_for_strings_if_their_dictionarys_encoding_has_no_name(tmp_path):
    column = Layout("vortex.dict", 10, (flat(Node(""), 10), flat(primitive(TEN), 10)))
    (tmp_path / "lie").write_bytes(one_column(pa.string(), column))
    with refused(OSError, "column 'x' of '.*lie'"):
        rl.open(tmp_path / "lie").to_arrow()


def test_nesting_within_the_limit_is_read(tmp_path):
    (tmp_path / "a").write_bytes(one_column(U8, nested(30), 2))
    assert rl.open(tmp_path / "a").read(["x"])["x"].tolist() == [30, 30]


SOUND = one_column(U8, ZERO, 10)
FILES = {
    "format version 2": SOUND[:-8] + struct.pack("<H", 2) + SOUND[-6:],
    "limit is 17,179,869,184": one_column(U8, ZERO, 2**60),
    "disagree on the number of rows": file_bytes(
        [("x", U8)], Layout("vortex.struct", 9, (flat(ZERO, 10),))
    ),
    "do not add up": one_column(U8, Layout("vortex.chunked", 9, (flat(ZERO, 10),))),
    "a scale of 39": one_column(pa.decimal128(9, 39), ZERO, 1),
    "16777217 items each": one_column(pa.list_(U8, 2**24 + 1), ZERO, 1),
}


@pytest.mark.parametrize("cause", list(FILES))
def test_a_bad_footer_is_refused(tmp_path, cause):
    (tmp_path / "lie").write_bytes(FILES[cause])
    with refused(OSError, f"lie': .*{cause}"):
        rl.open(tmp_path / "lie").to_arrow()


def test_a_single_array_is_not_a_table(tmp_path):
    vortex.io.write(vortex.array([1, 2]), str(tmp_path / "a"))
    with refused(OSError, "a single array, not a table"):
        rl.open(tmp_path / "a")


def test_a_result_that_no_memory_holds_is_an_error_and_its_rows_can_be_taken(tmp_path):
    (tmp_path / "a").write_bytes(one_column(U8, constant(7, U8), 2**34))
    dataset, features = rl.open(tmp_path / "a"), {"x": rl.stack(["x"] * 4096, dtype="int64")}
    assert dataset.take([2**34 - 1], ["x"])["x"].tolist() == [7]
    with refused(MemoryError, "Scan them in batches"):
        dataset.read(features)


def test_ten_thousand_columns_are_within_the_limits(tmp_path):
    schema = [(f"column {number}", U8) for number in range(10_000)]
    columns = tuple(flat(constant(number % 256, U8), 3) for number in range(10_000))
    (tmp_path / "a").write_bytes(file_bytes(schema, Layout("vortex.struct", 3, columns)))
    got = rl.open(tmp_path / "a").read({"m": rl.stack("column 9*")})["m"]
    assert (got.shape, got[2, -1]) == ((3, 1111), 9999 % 256)


def test_damaged_files_of_every_encoding_give_values_or_an_error(tmp_path):
    command = [sys.executable, ROOT / "tests" / "vortex_fuzz.py", tmp_path / "fuzzed", "15", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    sound, total = map(int, done.stdout.split())
    assert 0.1 * total < sound < 0.9 * total
