"""The pack and unpack kernels on random layouts, against the plain reference."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from records.examples import (
    SHAPES,
    assert_unpacks,
    guarded,
    pack_records,
    random_records,
    reference_unpack,
)
from support import assert_same

from rowlane._compile import vector
from rowlane._records import generator, reader, step_code
from rowlane._records.codecs import Dictionary, FrameOfReference, Raw, Scaled
from rowlane._records.codecs.field import MAX_WIDTH
from rowlane._records.codecs.grid import OFF_GRID
from rowlane._records.layout import FieldGroup, Record
from rowlane._records.pack import MisfitError
from rowlane._records.unpack import StepUnpacker, Unpacker
from rowlane._system.memory import address

LENGTHS = [1, 2, 3, 5, 8, 13, 26, 140]
DTYPES = ["u1", "i2", "f2", "i4", "f4", "i8", "f8"]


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


def random_group(rng, name, length, is_array, dtype=None):
    dtype = np.dtype(dtype or rng.choice(DTYPES))
    fields = tuple(random_field(rng, dtype) for _ in range(1 if is_array else length))
    return FieldGroup(str(name), dtype.name, (length,), length if is_array else 1, fields)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("length", LENGTHS)
def test_unpacking_rows(shape, length, monkeypatch):
    """A stack and an array of each length. Short ones come in every type."""
    monkeypatch.setattr(generator, "VECTORS_A_FUNCTION", 12)
    rng = np.random.default_rng([length, shape.lanes])
    dtypes = DTYPES if length in (1, 5) else [None]
    kinds = itertools.product([False, True], dtypes)
    record = Record([random_group(rng, at, length, *kind) for at, kind in enumerate(kinds)])
    assert_unpacks(rng, Unpacker(record, shape=shape), [record], [12], takes=(1, 9, 2100))
    if shape is vector.ANY_BYTE_SHUFFLE:  # as on a CPU without AVX2
        monkeypatch.setattr(step_code, "shuffles_bytes", lambda: False)
    assert_unpacks(rng, StepUnpacker(record), [record], [12], takes=(1, 9, 600))


@pytest.mark.parametrize("size", [0, 1, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 4096, 4097])
@pytest.mark.parametrize("bulk", [0, 9])
def test_steps_fetch_records_of_any_size(size, bulk):
    groups = [FieldGroup("x", "uint8", (size,), size, (FrameOfReference(8, 3),))]
    record = Record([FieldGroup("y", "float32", (bulk,), bulk, (Raw(32),)), *groups])
    unpacker = StepUnpacker(record)
    assert_unpacks(np.random.default_rng(size), unpacker, [record], [5], takes=(1, 70))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("packs", [1, 3])
def test_short_lanes_give_the_same_floats(shape, packs):
    """Small points are divided as float32. Some fields lie just beyond where that is exact."""
    rng = np.random.default_rng([packs, shape.lanes])

    def field(at):
        width, exponent = int(rng.integers(2, 25)), int(rng.integers(11)) + 11 * (at == 20)
        reference = int(rng.choice([0, -(2**24), 2**24 - 2**width])) + 2**25 * (at == 30)
        table = rng.integers(0, 2**32, at % 3, np.uint64)
        others = {5: Raw(32), 9: FrameOfReference(31, -7), 11: Dictionary(2, table=table)}
        return others.get(at, Scaled(width, reference, 1, table, min(exponent, 18)))

    stacks = [tuple(map(field, range(35))) for _ in range(packs)]
    layouts = [Record([FieldGroup("x", "float32", (35,), 1, fields)]) for fields in stacks]
    assert sum(field.fits_half_word for field in stacks[0]) == 33
    unpacker = Unpacker(*layouts, firsts=np.arange(packs + 1) * 60, shape=shape)
    assert_unpacks(rng, unpacker, layouts, [60] * packs, takes=[400])
    assert_unpacks(rng, StepUnpacker(layouts[0]), layouts[:1], [60], takes=[400])


@pytest.mark.parametrize("shape", SHAPES)
@given(st.integers(0, 2**32))
@settings(max_examples=20)
def test_unpacking_lists(shape, seed):
    rng = np.random.default_rng(seed)
    dtype, count = np.dtype(rng.choice(["u1", "f4", "i8"])), int(rng.choice([1, 1, 11]))
    record = Record(
        [group := FieldGroup("x", dtype.name, (count,), count, (random_field(rng, dtype),))]
    )
    records = random_records(rng, record, 40)
    spans = rng.integers(0, 21, (30, 2))
    offsets = np.cumsum([0, *spans[:, 1]])
    out, _ = guarded(group, offsets[-1])
    Unpacker(record, lists=True, shape=shape).take_lists(address(records.base), spans, offsets, out)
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
@pytest.mark.parametrize(("packs", "share"), [(2, 1), (3, 0.1), (5, 1), (5, 0.1)])
def test_unpacking_rows_of_several_layouts(shape, packs, share, monkeypatch):
    monkeypatch.setattr(reader, "MAX_WIDE_VARIANTS", 3)
    monkeypatch.setattr(generator, "WARM_TABLE_BYTES", 100)
    rng = np.random.default_rng([packs, shape.lanes, int(share)])
    lengths = rng.permutation(LENGTHS[:-2])[:4].tolist()
    groups = [random_group(rng, at, length, at == 0) for at, length in enumerate(lengths)]
    counts = rng.choice([1, 1, 2, 9], packs)
    layouts = [Record([varied(rng, group, share) for group in groups]) for _ in counts]
    unpacker = Unpacker(*layouts, firsts=np.cumsum([0, *counts]), shape=shape)
    assert_unpacks(rng, unpacker, layouts, counts)


@pytest.mark.parametrize("packs", [1, 3])
def test_many_groups_that_share_their_code(packs):
    """Each has fields like those of some others, but its own widths, numbers and tables."""
    rng = np.random.default_rng(packs)
    kinds = [(1, False, "f4"), (1, False, "i8"), (2, False, "f8"), (2, True, "u1")]
    models = [random_group(rng, "", *kind) for kind in kinds * 2]
    models.append(FieldGroup("", "float32", (9,), 9, (Raw(32),)))

    def like(field):
        if field.is_verbatim:
            return field
        reference = 0 if field.codec == "dict" else field.reference // int(rng.integers(1, 9))
        width = min(field.width + int(rng.integers(3)), MAX_WIDTH)
        table = rng.permutation(field.table)
        return dataclasses.replace(field, width=width, reference=reference, table=table)

    layouts = [
        Record(
            [
                model._replace(feature=str(at), fields=tuple(map(like, model.fields)))
                for at, model in enumerate(models * 8)
            ]
        )
        for _ in range(packs)
    ]
    assert len(layouts[0].groups) > generator.FEW_GROUPS
    unpacker = Unpacker(*layouts, firsts=np.arange(packs + 1) * 4)
    assert_unpacks(rng, unpacker, layouts, [4] * packs, takes=(1, 400))


@pytest.mark.parametrize("kind", ["scalars", "arrays", "bulk", "stack"])
def test_no_function_grows_with_the_features(kind, monkeypatch):
    """LLVM's time grows faster than a function's length, and Ctrl-C must wait for it."""
    monkeypatch.setattr(generator, "VECTORS_A_FUNCTION", 6)
    monkeypatch.setattr(generator, "VECTORS_A_LOOP", 2)
    monkeypatch.setattr(generator, "FEW_GROUPS", 4)
    monkeypatch.setattr(generator, "MAX_FETCHED_BYTES", 0)
    monkeypatch.setattr(generator, "PREFETCH_BYTES", 64)
    lines, compiled = [], vector._compiled

    def counting(source, arguments):
        lines.append(source.count("\n"))
        return compiled(source, arguments)

    def longest_function(count):
        field = FrameOfReference(16)
        groups = {
            "scalars": [FieldGroup("", "int64", (), 1, (field,))] * count,
            "arrays": [FieldGroup("", "int64", (3,), 3, (field,))] * count,
            "bulk": [FieldGroup("", "int64", (n,), n, (Raw(64),)) for n in range(4, 4 + count)],
            "stack": [FieldGroup("", "int64", (8 * count,), 1, (field,) * 8 * count)],
        }[kind]
        lines.clear()
        Unpacker(Record([group._replace(feature=str(at)) for at, group in enumerate(groups)]))
        return max(lines)

    monkeypatch.setattr(vector, "_compiled", counting)
    assert longest_function(36) < 1.2 * longest_function(12)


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
    records = pack_records(record, values, rows)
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
    record = Record([FieldGroup("x", column.dtype.name, (), 1, (field,))])
    pack_records(record, {"x": [column[:1]]}, 1)
    with pytest.raises(MisfitError):
        pack_records(record, {"x": [column]}, 2)


@given(st.floats() | st.decimals(-1e6, 1e6, places=2).map(float), st.integers(0, 4))
def test_scaling_is_exact_or_declines(value, exponent):
    out = Scaled(0, 7, exponent=exponent).points(np.array([value]).view("i8"), 8)
    whole = round(value * 10**exponent) if abs(value * 10**exponent) < 2**51 else math.nan
    is_exact = (
        np.float64(whole / 10**exponent).tobytes() == np.float64(value).tobytes() and value == value
    )
    assert out[0] == (whole - 7 if is_exact else OFF_GRID)
