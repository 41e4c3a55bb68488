"""What every Vortex file must do: give the values of its Arrow twin, on every path."""

import numpy as np
import pyarrow as pa
import pytest
import vortex
from support import assert_same

import rowlane as rl
from rowlane._features import arrow


def exact(values):
    """An array as Python values, with floats as their bits."""
    values = (
        pa.chunked_array([values]).combine_chunks()
        if isinstance(values, pa.Array)
        else values.combine_chunks()
    )
    values.validate(full=True)
    return values.view(_with_bits(values.type)).to_pylist()


def _with_bits(kind):
    if pa.types.is_floating(kind) or pa.types.is_temporal(kind):
        return pa.from_numpy_dtype(f"i{kind.byte_width}")
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_bits(field.type) for field in kind})
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_with_bits(kind.value_type), getattr(kind, "list_size", -1))
    return kind


def by_vortex_data(path):
    return vortex.open(str(path)).scan().read_all().to_arrow_table()


def features_of(name, kind):
    """Those that the type supports. Some of them are errors on some values."""
    yield rl.valid(name)
    if pa.types.is_struct(kind):
        for field in kind:
            yield from features_of(f"{name}.{field.name}", field.type)
        return
    inner, shape = arrow.element_type(kind.value_type if pa.types.is_list(kind) else kind)
    if arrow.is_text(inner):
        yield from (rl.hashed(name, 1000), rl.vocab(name, values=["Oslo", "a"]))
        yield rl.vocab(name, values=["", "a", "Oslo"], reserve=False)
    elif arrow.is_number(inner):
        yield from (rl.column(name), rl.column(name, fill=1), rl.column(name, dtype="float32"))
        yield from (rl.column(name, dtype=dtype, fill=0) for dtype in ("int32", "float64"))
        if inner == kind and not shape:
            yield rl.stack([name, rl.row_index(), rl.valid(name)] * 3, dtype="float64", fill=-1)


def assert_same_outcome(ours, reference):
    try:
        expected = reference()
    except rl.Error as error:
        with pytest.raises(type(error)):
            ours()
    else:
        assert_same(ours(), expected)


def assert_reads_as(path, table):
    dataset, twin = rl.open(path), rl.open(table)
    got, rng = dataset.to_arrow(), np.random.default_rng(0)
    half, twin_half = (one.split([0.5, 0.5])[0] for one in (dataset, twin))
    for field in twin.schema:
        assert got.schema.field(field.name).type == field.type
        assert exact(got[field.name]) == exact(twin.to_arrow([field.name])[0])
        assert exact(half.to_arrow([field.name])[0]) == exact(twin_half.to_arrow([field.name])[0])
        few = rng.integers(0, len(table), len(table) // 40 + 1) if len(table) else []
        for feature in features_of(field.name, field.type):
            one = {"x": feature}
            assert_same_outcome(lambda one=one: dataset.read(one), lambda one=one: twin.read(one))
            assert_same_outcome(lambda one=one: half.read(one), lambda one=one: twin_half.read(one))
            assert_same_outcome(
                lambda one=one, few=few: dataset.take(few, one),
                lambda one=one, few=few: twin.take(few, one),
            )
