"""The pack and unpack kernels, against the format written out with Python's integers."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import assert_same

from rowlane._compile import vector
from rowlane._records import cpu, generator, reader
from rowlane._records.codecs import Dictionary, FrameOfReference, Raw, Scaled
from rowlane._records.codecs.field import MAX_WIDTH
from rowlane._records.codecs.grid import OFF_GRID
from rowlane._records.codecs.scaled import scale
from rowlane._records.layout import FieldGroup, Record
from rowlane._records.pack import MisfitError, Packer
from rowlane._records.unpack import Unpacker
from rowlane._system.memory import address

SHAPES = [vector.ANY_BYTE_SHUFFLE, vector.SIXTEEN_BYTE_SHUFFLE]
LENGTHS = [1, 2, 3, 5, 8, 13, 26, 140]


def value_of(field, code, dtype):
    """A value's bits, from its code."""
    if field.codec == "dict":
        return int(field.table[min(code, len(field.table) - 1)])
    if code >= field.first_exception:
        return int(field.table[code - field.first_exception])
    whole = field.reference + code * field.step
    if field.codec == "scaled":
        return int(np.array(whole / 10**field.exponent, dtype).view(f"u{dtype.itemsize}"))
    return whole % 2 ** (8 * dtype.itemsize)


def reference_unpack(record, records, group):
    dtype, values = np.dtype(group.dtype), []
    for row in records:
        word = int.from_bytes(row.tobytes(), "little")
        for field, start in zip(group.fields, record.starts[group.feature], strict=True):
            codes = (
                word >> start + item * field.width & 2**field.width - 1
                for item in range(group.count)
            )
            values += [value_of(field, code, dtype) for code in codes]
    return np.array(values, f"u{dtype.itemsize}").view(dtype).reshape(len(records), *group.shape)


def random_field(rng, dtype):
    bits = 8 * dtype.itemsize
    codec = rng.choice(["raw", "for", "dict", *["scaled"] * (dtype in ("f4", "f8"))])
    if codec == "raw":
        return Raw(bits)
    width = int(rng.integers(0, (40 if codec == "scaled" else min(bits - 1, MAX_WIDTH)) + 1))
    entries = min(2**width, int(rng.choice([1, 5, 300] if codec == "dict" else [0, 1, 3, 300])))
    table = rng.integers(0, 2**bits, entries, np.uint64)
    reference = int(
        rng.integers(-(2**40), 2**40) if codec == "scaled" else rng.integers(-(2**63), 2**63)
    )
    step = int(rng.choice([1, 1, 60]))
    if codec == "scaled":
        return Scaled(width, reference, step, table, int(rng.integers(0, 5)))
    return (
        Dictionary(width, table=table)
        if codec == "dict"
        else FrameOfReference(width, reference, step, table)
    )


def random_group(rng, name, lengths=LENGTHS):
    dtype = np.dtype(rng.choice(["u1", "i2", "f2", "i4", "f4", "i8", "f8"]))
    length = int(rng.choice(lengths))
    if rng.random() < 0.4:
        return FieldGroup(name, dtype.name, (length,), length, (random_field(rng, dtype),))
    return FieldGroup(
        name, dtype.name, (length,), 1, tuple(random_field(rng, dtype) for _ in range(length))
    )


def random_records(rng, record, rows):
    """Any bytes are valid records, as a damaged file's would be. Slack follows them."""
    memory = rng.integers(0, 256, rows * record.size + vector.OVERREAD, np.uint8)
    memory[: record.size] = 255
    return memory[: rows * record.size].reshape(rows, record.size), memory


def guarded(group, rows):
    """An output, and the bytes around it, which must stay as they are."""
    size = rows * group.row_bytes
    memory = np.full(size + 128, 0xA5, np.uint8)
    return memory[64 : 64 + size].view(group.dtype).reshape(rows, *group.shape), memory


@pytest.mark.parametrize("shape", SHAPES)
@given(st.integers(0, 2**32))
@settings(max_examples=30)
def test_unpacking_rows(shape, seed):
    rng = np.random.default_rng(seed)
    record = Record([random_group(rng, str(name)) for name in range(rng.integers(1, 4))])
    records, memory = random_records(rng, record, 12)
    indices = rng.integers(0, 12, rng.choice([1, 9, 2100]))
    outputs = [guarded(group, len(indices)) for group in record.groups]
    addresses = np.array([address(out) for out, _ in outputs])
    Unpacker(record, shape=shape).take(address(memory), indices, addresses)
    for group, (out, around) in zip(record.groups, outputs, strict=True):
        assert_same(out, reference_unpack(record, records, group)[indices])
        assert (around[:64] == 0xA5).all()
        assert (around[-64:] == 0xA5).all()


@pytest.mark.parametrize("shape", SHAPES)
@given(st.integers(0, 2**32))
@settings(max_examples=20)
def test_unpacking_lists(shape, seed):
    rng = np.random.default_rng(seed)
    dtype, count = np.dtype(rng.choice(["u1", "f4", "i8"])), int(rng.choice([1, 1, 11]))
    record = Record(
        [group := FieldGroup("x", dtype.name, (count,), count, (random_field(rng, dtype),))]
    )
    records, memory = random_records(rng, record, 20)
    spans, offsets = rng.integers(0, 11, (30, 2)), np.empty(31, np.int64)
    assert cpu.list_offsets(spans, 20, offsets)
    out, _ = guarded(group, offsets[-1])
    Unpacker(record, lists=True, shape=shape).take_lists(address(memory), spans, offsets, out)
    items = np.concatenate([np.arange(start, start + length) for start, length in spans])
    assert_same(out, reference_unpack(record, records, group)[items])


def varied(rng, group, share):
    """The group as another pack might lay it out: some fields differ, a little or entirely."""

    def other(field):
        if field.codec == "for" and len(field.table) == 0 and rng.random() < 0.5:
            return dataclasses.replace(field, width=abs(field.width - 1))
        return random_field(rng, np.dtype(group.dtype))

    return group._replace(
        fields=tuple(other(f) if rng.random() < share else f for f in group.fields)
    )


@pytest.mark.parametrize("shape", SHAPES)
@given(st.integers(0, 2**32))
@settings(max_examples=15)
def test_unpacking_rows_of_several_layouts(shape, seed):
    rng = np.random.default_rng(seed)
    groups = [random_group(rng, str(name), LENGTHS[:-2]) for name in range(rng.integers(1, 4))]
    counts, share = rng.choice([1, 1, 2, 9], rng.integers(2, 6)), rng.choice([0.1, 1])
    layouts = [Record([varied(rng, group, share) for group in groups]) for _ in counts]
    packs = [random_records(rng, *pair) for pair in zip(layouts, counts, strict=True)]
    indices = rng.integers(0, counts.sum(), rng.choice([1, 9, 900]))
    outputs = [guarded(group, len(indices)) for group in groups]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "MAX_WIDE_VARIANTS", 3)
        patch.setattr(generator, "WARM_TABLE_BYTES", 100)
        unpacker = Unpacker(*layouts, firsts=np.cumsum([0, *counts]), shape=shape)
    directory = unpacker.place([address(memory) for _, memory in packs])
    unpacker.take(directory, indices, np.array([address(out) for out, _ in outputs]))
    for at, (out, around) in enumerate(outputs):
        each = zip(layouts, packs, strict=True)
        whole = [reference_unpack(one, records, one.groups[at]) for one, (records, _) in each]
        assert_same(out, np.concatenate(whole)[indices])
        assert (np.r_[around[:64], around[-64:]] == 0xA5).all()


@given(st.lists(st.integers(1, 5) | st.integers(1, 2**40), min_size=2))
@example([2**33, *[1] * 364, 2**33])
@settings(max_examples=25)
def test_every_row_finds_its_pack_at_any_row_count(counts):
    """Records of no bytes need no memory, and each pack's one value is its number."""
    firsts = np.cumsum([0, *counts])
    layouts = [
        Record([FieldGroup("x", "int64", (), 1, (FrameOfReference(0, at),))])
        for at in range(len(counts))
    ]
    slack, unpacker = np.zeros(vector.OVERREAD, np.uint8), Unpacker(*layouts, firsts=firsts)
    indices, out = np.r_[firsts[:-1], firsts[1:] - 1], np.empty(2 * len(counts), np.int64)
    unpacker.take(unpacker.place([address(slack)] * len(counts)), indices, np.array([address(out)]))
    assert out.tolist() == [*range(len(counts))] * 2


@pytest.mark.parametrize("span", [(0, 6), (1 << 44, 3), (2 << 44, 0), (-1, 0), (6, 0)])
def test_a_list_outside_its_own_pack_is_caught(span):
    assert cpu.lists_fit(np.array([(0, 5), (1 << 44, 2), (5, 0)]), np.array([5, 2]))
    assert not cpu.lists_fit(np.array([span]), np.array([5, 2]))


@pytest.mark.parametrize("span", [(-1, 1), (0, -1), (3, 3), (2**63 - 1, 2**63 - 1), (6, 0)])
def test_a_list_outside_its_heap_is_caught(span):
    assert not cpu.list_offsets(np.array([(0, 5), span]), 5, np.empty(3, np.int64))


@given(st.integers(0, 2**32))
def test_packing(seed):
    rng = np.random.default_rng(seed)
    rows, groups, values = int(rng.choice([1, 255, 300])), [], {}
    for name in "abc":
        dtype, count = (
            np.dtype(rng.choice(["i1", "i2", "i4", "i8"])),
            int(rng.choice([1, 1, 7, 40])),
        )
        width = int(rng.integers(0, min(8 * dtype.itemsize - 1, MAX_WIDTH) + 1))
        reference = int(rng.integers(np.iinfo(dtype).min, 1))
        field = (
            Raw(8 * dtype.itemsize) if rng.random() < 0.3 else FrameOfReference(width, reference)
        )
        groups.append(FieldGroup(name, dtype.name, (count,), count, (field,)))
        values[name] = [(reference + rng.integers(0, 2**width, (rows, count))).astype(dtype)]
    record = Record(groups)
    records = Packer(record).pack(values, rows)
    for group in groups:
        assert_same(reference_unpack(record, records, group), values[group.feature][0])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (FrameOfReference(3, 10), 18),
        (FrameOfReference(3, 10), 9),
        (FrameOfReference(0, 10), 11),
        (FrameOfReference(3, 10, step=2), 11),
        (FrameOfReference(3, 10, table=np.array([99], np.uint64)), 17),
        (Dictionary(1, table=np.array([10, 99], np.uint64)), 11),
        (Scaled(8, 100, exponent=1), 10.25),
    ],
)
def test_a_value_outside_its_field_is_never_packed(field, value):
    column = np.array([10, value])
    packer = Packer(Record([FieldGroup("x", column.dtype.name, (), 1, (field,))]))
    packer.pack({"x": [column[:1]]}, 1)
    with pytest.raises(MisfitError):
        packer.pack({"x": [column]}, 2)


@given(st.floats() | st.decimals(-1e6, 1e6, places=2).map(float), st.integers(0, 4))
def test_scaling_is_exact_or_declines(value, exponent):
    out = np.empty(1, np.int64)
    scale(np.array([value]), 10.0**exponent, 7, out)
    whole = round(value * 10**exponent) if abs(value * 10**exponent) < 2**51 else math.nan
    is_exact = (
        np.float64(whole / 10**exponent).tobytes() == np.float64(value).tobytes() and value == value
    )
    assert out[0] == (whole - 7 if is_exact else OFF_GRID)
