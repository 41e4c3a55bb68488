"""A case for each encoding: `case(rng, rows, present)` gives the expected array and its node."""

import decimal
import functools

import numpy as np
import pyarrow as pa
from vortex_files import (
    Node,
    bit_packed,
    bools,
    constant,
    message,
    patches,
    primitive,
    ptype,
    scalar,
    trailing,
    varint,
)

CASES = {}
WORDS = np.array(["", "a", "Oslo", "Tromsø", "a string of more than twelve bytes"], object)


def case(*variants):
    def register(function):
        for variant in variants or [()]:
            variant = variant if isinstance(variant, tuple) else (variant,)
            name = "-".join([function.__name__, *map(str, variant)])
            CASES[name] = functools.partial(function, *variant)
        return function

    return register


def array(values, present, kind=None):
    return pa.array(values, kind, mask=None if present is None else ~present)


def valid(present):
    return None if present is None else bools(present)


def anything(rng, rows, dtype):
    """Every bit pattern, NaNs included."""
    return np.frombuffer(rng.bytes(rows * np.dtype(dtype).itemsize), dtype)


def mostly_small(rng, rows, dtype, width):
    small = rng.integers(0, 2**width, rows).astype(dtype)
    return np.where(rng.random(rows) < 0.03, abs(anything(rng, rows, dtype) // 2), small)


@case("u1", "i2", "i4", "u8", "i8", "f2", "f4", "f8")
def plain(dtype, rng, rows, present):
    values = anything(rng, rows, dtype)
    return array(values, present), primitive(values, valid(present))


@case(0, 5)
def bits(offset, rng, rows, present):
    flags = rng.random(rows) < 0.5
    return array(flags, present), bools(flags, valid(present), offset)


@case()
def bytebool(rng, rows, present):
    flags = rng.random(rows) < 0.5
    node = Node("vortex.bytebool", b"", (flags.tobytes(),), trailing(valid(present)))
    return array(flags, present), node


CONSTANTS = {
    "int": (-7, pa.int16()),
    "uint": (2**64 - 1, pa.uint64()),
    "half": (1.5, pa.float16()),
    "float": (-0.0, pa.float32()),
    "double": (1e300, pa.float64()),
    "bool": (True, pa.bool_()),
    "decimal": (decimal.Decimal("-1.25"), pa.decimal128(9, 2)),
    "wide": (decimal.Decimal(-(10**25)), pa.decimal128(38, 0)),
    "string": ("Tromsø", pa.string()),
    "list": ([1, None, 3], pa.list_(pa.int32())),
    "fixed": ([0.5, 2.0], pa.list_(pa.float32(), 2)),
    "struct": ({"a": 1, "b": ["x"]}, pa.struct({"a": pa.int8(), "b": pa.list_(pa.string())})),
}


@case(*CONSTANTS)
def repeated(name, rng, rows, present):
    value, kind = CONSTANTS[name]
    value = value if present is None else None
    return pa.array([value] * rows, kind), constant(value, kind)


@case()
def nulls(rng, rows, present):
    return pa.nulls(rows), Node("vortex.null")


def with_nulls(node, present):
    return node if present is None else Node("vortex.masked", b"", (), (node, bools(present)))


@case(("i4", -3), ("u8", 2**50))
def sequence(dtype, step, rng, rows, present):
    expected = array(np.array([9 + step * row for row in range(rows)], dtype), present)
    metadata = message(scalar(9, expected.type), scalar(step, expected.type))
    return expected, with_nulls(Node("vortex.sequence", metadata), present)


@case(("u1", 3, 0), ("i2", 11, 700), ("u4", 0, 0), ("i4", 19, 17), ("u8", 47, 1023), ("i8", 5, 0))
def packed(dtype, width, offset, rng, rows, present):
    values = mostly_small(rng, rows, dtype, width)
    return array(values, present), bit_packed(values, width, valid(present), offset)


@case(
    ("i1", 120), ("u2", 65000), ("i4", -(2**31)), ("i4", 2**31 - 9), ("i8", -(2**62)), ("u8", 2**63)
)
def reference(dtype, base, rng, rows, present):
    """Some of these wrap around."""
    offsets = mostly_small(rng, rows, dtype, 5)
    expected = array(offsets + np.array(base, dtype), present)
    child = bit_packed(offsets, 5, valid(present))
    return expected, Node("fastlanes.for", scalar(base, expected.type), (), (child,))


@case(1, 4, 8)
def zigzag(size, rng, rows, present):
    values = anything(rng, rows, f"i{size}")
    child = primitive((values << 1 ^ values >> 8 * size - 1).view(f"u{size}"), valid(present))
    return array(values, present), Node("vortex.zigzag", b"", (), (child,))


@case((4, 7, 3), (8, 14, 11))
def alp(size, down, up, rng, rows, present):
    kind = np.dtype(f"f{size}").type
    digits = anything(rng, rows, f"i{size}") >> 4
    values = digits.astype(kind) * kind(f"1e{up}") * kind(f"1e-{down}")
    misfits = np.flatnonzero((np.arange(rows) % 97 == 0) & (True if present is None else present))
    values[misfits] = anything(rng, len(misfits), kind)
    described, children = (
        patches(misfits, primitive(values[misfits])) if len(misfits) else (None, ())
    )
    children = (primitive(digits, valid(present)), *children)
    return array(values, present), Node("vortex.alp", message(down, up, described), (), children)


@case(4, 8)
def alp_rd(size, rng, rows, present):
    width, table = 8 * size - 9, rng.integers(0, 2**9, 8).astype("u2")
    codes, right = rng.integers(0, 8, rows).astype("u2"), anything(rng, rows, f"u{size}") >> 9
    left, misfits = table[codes], np.arange(0, rows, 61)
    left[misfits] = rng.integers(0, 2**9, len(misfits))
    described, children = patches(misfits, primitive(left[misfits]))
    metadata = message(width, 8, b"".join(map(varint, table.tolist())), ptype(codes), described)
    children = (bit_packed(codes, 3, valid(present)), bit_packed(right, width), *children)
    values = (left.astype(right.dtype) << width | right).view(f"f{size}")
    return array(values, present), Node("vortex.alprd", metadata, (), children)


@case()
def run_lengths(rng, rows, present):
    blocks = -(-rows // 1024)
    indices = np.sort(rng.integers(0, 50, (blocks, 1024)).astype("u2")).ravel()
    starts, values = np.arange(blocks, dtype="u8") * 50 + 7, anything(rng, 50 * blocks, "f4")
    padded = None if present is None else np.append(present, np.ones(-rows % 1024, bool))
    metadata = message(len(values), len(indices), ptype(indices), blocks, ptype(starts))
    children = primitive(values), primitive(indices, valid(padded)), primitive(starts)
    expected = values[(indices + np.arange(len(indices)) // 1024 * 50)[:rows]]
    return array(expected, present), Node("fastlanes.rle", metadata, (), children)


@case("s", "us")
def datetime_parts(unit, rng, rows, present):
    ticks = {"s": 1, "us": 10**6}[unit]
    days, seconds = rng.integers(-9000, 9000, rows).astype("i2"), rng.integers(0, 86400, rows)
    rest = rng.integers(0, ticks, rows).astype("u4")
    children = primitive(days, valid(present)), bit_packed(seconds, 17), primitive(rest)
    node = Node("vortex.datetimeparts", message(*map(ptype, (days, seconds, rest))), (), children)
    return array(
        (days.astype("i8") * 86400 + seconds) * ticks + rest, present, pa.timestamp(unit)
    ), node


@case()
def extension(rng, rows, present):
    expected, child = packed("i8", 40, 0, rng, rows, present)
    return expected.cast(pa.timestamp("ns")), Node("vortex.ext", b"", (), (child,))


def decimals(unscaled, present, kind):
    return array([decimal.Decimal(f"{one}e-{kind.scale}") for one in unscaled], present, kind)


@case()
def byte_parts(rng, rows, present):
    unscaled = anything(rng, rows, "i4")
    child = primitive(unscaled, valid(present))
    node = Node("vortex.decimal_byte_parts", message(ptype(unscaled)), (), (child,))
    return decimals(unscaled, present, pa.decimal128(12, 2)), node


@case((1, 5), (3, 19), (4, 38), (4, 60), (5, 76))
def stored_decimals(storage, digits, rng, rows, present):
    size = 1 << storage
    unscaled = [int.from_bytes(rng.bytes(size), signed=True) >> 4 for _ in range(rows)]
    data = b"".join(one.to_bytes(size, "little", signed=True) for one in unscaled)
    kind = (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, 3)
    node = Node("vortex.decimal", message(storage), (data,), trailing(valid(present)))
    return decimals(unscaled, present, kind), node


@case()
def varbin(rng, rows, present):
    texts = rng.choice(WORDS, rows)
    offsets = np.cumsum([0, *(len(text.encode()) for text in texts)]).astype("u4")
    children = primitive(offsets), *trailing(valid(present))
    node = Node("vortex.varbin", message(ptype(offsets)), ("".join(texts).encode(),), children)
    return array(texts, present, pa.string()), node


@case()
def varbin_view(rng, rows, present):
    texts = rng.choice(WORDS, rows)
    _, views, *data = pa.array(texts, pa.string_view()).buffers()
    buffers = tuple(one.to_pybytes() for one in (*data, views[: 16 * rows]))
    node = Node("vortex.varbinview", b"", buffers, trailing(valid(present)))
    return array(texts, present, pa.string()), node


@case(("strings", False), ("strings", True), ("numbers", False))
def zstd(what, shares_a_dictionary, rng, rows, present):
    import zstandard

    values = rng.choice(WORDS, rows) if what == "strings" else anything(rng, rows, "i4")
    stored = [
        len(one.encode()).to_bytes(4, "little") + one.encode()
        if what == "strings"
        else one.tobytes()
        for one in (values if present is None else values[present])
    ]
    groups = [stored[first : first + 300] for first in range(0, len(stored), 300)]
    shared = "".join(WORDS).encode() * shares_a_dictionary
    compressor = zstandard.ZstdCompressor(dict_data=zstandard.ZstdCompressionDict(shared))
    frames = [compressor.compress(b"".join(group)) for group in groups]
    metadata = message(len(shared), [message(sum(map(len, one)), len(one)) for one in groups])
    node = Node(
        "vortex.zstd", metadata, (*[shared] * bool(shared), *frames), trailing(valid(present))
    )
    return array(values, present, pa.string() if what == "strings" else None), node


@case()
def delta(rng, rows, present):
    """Not ours. With no differences, each block repeats its bases."""
    blocks = -(-rows // 1024)
    children = primitive(np.full(32 * blocks, 7, "u4")), primitive(np.zeros(1024 * blocks, "u4"))
    node = Node("fastlanes.delta", message(1024 * blocks), (), children)
    return array(np.full(rows, 7, "u4"), present), with_nulls(node, present)


def some_present(rng, rows, present):
    return None if present is None else rng.random(rows) < 0.8


INNER = "plain-f4", "bits-0", "byte_parts", "stored_decimals-4-38", "varbin", "lists-plain-i2"


@case(*INNER)
def dictionary(inner, rng, rows, present):
    values, child = CASES[inner](rng, 37, some_present(rng, 37, present))
    codes = rng.integers(0, 37, rows).astype("u1")
    stored = codes if present is None else np.where(present, codes, 63)  # out of range, under nulls
    metadata = message(37, ptype(codes), True)
    node = Node("vortex.dict", metadata, (), (bit_packed(stored, 6, valid(present)), child))
    return values.take(array(codes, present)), node


@case(("plain-f4", 0), ("plain-i2", 3), ("bits-0", 3), ("varbin", 0))
def run_ends(inner, offset, rng, rows, present):
    ends = np.unique([*rng.integers(1, rows + 1, rows // 9), rows]).astype("u2") + offset
    values, child = CASES[inner](rng, len(ends), some_present(rng, len(ends), present))
    metadata = message(ptype(ends), len(ends), offset)
    node = Node("vortex.runend", metadata, (), (bit_packed(ends, 12), child))
    return values.take(ends.searchsorted(np.arange(rows) + offset, "right")), node


@case(("plain-i4", 0), ("plain-f8", 40), ("bits-0", 0), ("varbin", 0), ("fixed_lists-plain-i2", 0))
def sparse(inner, offset, rng, rows, present):
    places = np.unique(rng.integers(0, rows, rows // 20 + 1))
    values, child = CASES[inner](rng, len(places), some_present(rng, len(places), present))
    fill = (
        values.slice(0, 1) if present is None and inner != "plain-f8" else pa.nulls(1, values.type)
    )
    described, children = patches(places, child, offset)
    picks = np.full(rows, len(places))
    picks[places] = np.arange(len(places))
    node = Node(
        "vortex.sparse", message(described), (scalar(fill[0].as_py(), fill.type),), children
    )
    return pa.concat_arrays([values, fill]).take(picks), node


@case("plain-f8", "varbin", "dictionary-varbin")
def chunked(inner, rng, rows, present):
    bounds = np.array([0, rows // 3, rows // 3, rows], "u8")
    parts = [CASES[inner](rng, n, some_present(rng, n, present)) for n in np.diff(bounds).tolist()]
    arrays, children = zip(*parts, strict=True)
    return pa.concat_arrays(arrays), Node("vortex.chunked", b"", (), (primitive(bounds), *children))


def mask(present):
    return None if present is None else pa.array(~present)


@case("plain-i2", "dictionary-varbin", "structs")
def lists(inner, rng, rows, present):
    offsets = np.cumsum([2, *rng.integers(0, 4, rows)]).astype("i4")
    count = int(offsets[-1]) + 1
    items, child = CASES[inner](rng, count, some_present(rng, count, present))
    children = child, primitive(offsets), *trailing(valid(present))
    node = Node("vortex.list", message(count, ptype(offsets)), (), children)
    return pa.ListArray.from_arrays(offsets, items, mask=mask(present)), node


@case(50, 20_000)
def list_views(count, rng, rows, present):
    items, child = packed("i4", 19, 0, rng, count, None)
    starts, sizes = (
        rng.integers(0, count - 4, rows).astype("u2"),
        rng.integers(0, 5, rows).astype("u1"),
    )
    children = child, primitive(starts), primitive(sizes), *trailing(valid(present))
    node = Node("vortex.listview", message(count, ptype(starts), ptype(sizes)), (), children)
    rows = [
        items[start : int(start) + int(size)].to_pylist()
        for start, size in zip(starts, sizes, strict=True)
    ]
    return array(rows, present, pa.list_(items.type)), node


@case("plain-i2", "alp_rd-4", "dictionary-varbin", "fixed_lists-plain-i2")
def fixed_lists(inner, rng, rows, present):
    size = 100 if inner == "alp_rd-4" else 3
    items, child = CASES[inner](rng, rows * size, some_present(rng, rows * size, present))
    node = Node("vortex.fixed_size_list", b"", (), (child, *trailing(valid(present))))
    return pa.FixedSizeListArray.from_arrays(items, size, mask=mask(present)), node


@case()
def structs(rng, rows, present):
    fields = [CASES[inner](rng, rows, present) for inner in ("zigzag-4", "dictionary-varbin")]
    arrays, children = zip(*fields, strict=True)
    node = Node("vortex.struct", b"", (), (*trailing(valid(present)), *children))
    return pa.StructArray.from_arrays(arrays, ["a", "b"], mask=mask(present)), node


def made(name, rows, has_nulls, seed=0):
    rng = np.random.default_rng([seed, rows])
    return CASES[name](rng, rows, rng.random(rows) < 0.7 if has_nulls else None)
