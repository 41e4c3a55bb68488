"""The Triton kernel that turns records into one output array. `layout.py` says what codes mean."""

import triton
import triton.language as tl

from rowlane._torch.gpu_words import Lanes, low_bits, store_sized

FIELD = "bit", "width", "reference", "step", "divisor", "first_table_code", "table", "entries"
"""A field as words. `divisor` is a float64's bits, or 0 if the field is not scaled."""

FIELD_WORDS = tl.constexpr(len(FIELD))
BIT, WIDTH, REFERENCE, STEP, DIVISOR, FIRST_TABLE_CODE, TABLE, ENTRIES = map(
    tl.constexpr, range(len(FIELD))
)
TILE = tl.constexpr(1024)


@triton.jit
def _codes(records: Lanes, bit: Lanes, width: Lanes) -> Lanes:
    """Up to 64 bits from any position, which lie in two aligned words at most."""
    word, shift = records + (bit >> 6), (bit & 63).to(tl.int32)
    low = tl.load(word, mask=width > 0, other=0).to(tl.uint64)
    high = tl.load(word + 1, mask=shift + width > 64, other=0).to(tl.uint64)
    joined = low >> shift.to(tl.uint64) | high << ((64 - shift) & 63).to(tl.uint64)
    return low_bits(joined, width).to(tl.int64)


@triton.jit
def _scaled(whole: Lanes, divisor: Lanes, size: Lanes) -> Lanes:
    double = whole.to(tl.float64) / divisor.to(tl.float64, bitcast=True)
    single = double.to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(size == 4, single, double.to(tl.int64, bitcast=True))


@triton.jit(
    do_not_specialize=["stride", "member_words", "rows", "columns", "count", "size", "is_scaled"]
)
def unpack(
    records: Lanes,
    indices: Lanes,
    members: Lanes,
    fields: Lanes,
    tables: Lanes,
    out: Lanes,
    stride: Lanes,
    member_words: Lanes,
    rows: Lanes,
    columns: Lanes,
    count: Lanes,
    size: Lanes,
    is_scaled: Lanes,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills `out[rows, columns]` with values of `size` bytes. Each field gives `count` columns.

    Records lie `stride` bytes apart, in order or at `indices`. If their layouts differ, `members`
    says for each which set of fields applies, and those lie `member_words` apart.
    """
    across = tl.cdiv(columns, COLUMNS)
    first_row = (tl.program_id(0) // across).to(tl.int64) * (TILE // COLUMNS)
    out_row = first_row + tl.arange(0, TILE // COLUMNS)[:, None]
    out_column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # Spare lanes repeat the last row and column, so only the store needs a mask.
    row, column = tl.minimum(out_row, rows - 1), tl.minimum(out_column, columns - 1)

    field = fields + column // count * FIELD_WORDS
    if members is not None:
        field = field + tl.load(members + row).to(tl.int64) * member_words
    if indices is not None:
        row = tl.load(indices + row)
    width = tl.load(field + WIDTH)
    bit = row * stride * 8 + (tl.load(field + BIT) + column % count * width)
    code = _codes(records, bit, width.to(tl.int32))

    value = code * tl.load(field + STEP) + tl.load(field + REFERENCE)
    if is_scaled:
        divisor = tl.load(field + DIVISOR)
        value = tl.where(divisor != 0, _scaled(value, divisor, size), value)
    entry, entries = code - tl.load(field + FIRST_TABLE_CODE), tl.load(field + ENTRIES)
    is_listed = (entries > 0) & (entry >= 0)
    listed = tables + tl.load(field + TABLE) + tl.minimum(entry, entries - 1)
    value = tl.where(is_listed, tl.load(listed, mask=is_listed, other=0), value)
    is_inside = (out_row < rows) & (out_column < columns)
    store_sized(out, out_row * columns + out_column, value, size, is_inside)
