"""The Triton kernel that turns records into one output array. It is built from all codecs."""

import types
from collections.abc import Callable

import triton
import triton.language as tl

from rowlane._records.codecs import CODECS
from rowlane._torch.gpu_words import Lanes, low_bits, store_sized

FIELD = "bit", "width", "reference", "step", "flag", "own_words", "first_exception", "table"
"""A field as words. `own_words` and `table` are places among all words. No `table` is 0."""

FIELD_WORDS = tl.constexpr(len(FIELD))
BIT, WIDTH, REFERENCE, STEP, FLAG, OWN_WORDS, FIRST_EXCEPTION, TABLE = map(
    tl.constexpr, range(len(FIELD))
)
TILE = tl.constexpr(1024)
FLAGS = {codec: 1 << number for number, codec in enumerate(CODECS)}
LAST_FLAG = tl.constexpr(max(FLAGS.values()))


def _jitted(function: Callable[..., Lanes], suffix: str, **names: object) -> triton.JITFunction:
    """A copy of a function that sees more global names, `tl` among them.

    So a codec need not import Triton. Triton tells functions apart by their names alone.
    """
    copy = types.FunctionType(function.__code__, {**function.__globals__, "tl": tl, **names})
    copy.__qualname__ += f"_{suffix}"
    return triton.jit(copy)


@triton.jit
def _values(
    point: Lanes, flag: Lanes, words: Lanes, size: Lanes, flags: Lanes, OWN_FLAG: tl.constexpr
) -> Lanes:
    return point


# Each codec adds a link to a chain of functions, in which these two names are its own. Its flag
# is an argument: Triton's cache key lists constants of one name in the order of their addresses.
OWN_VALUES = EARLIER_VALUES = _values


def _link(
    point: Lanes, flag: Lanes, words: Lanes, size: Lanes, flags: Lanes, OWN_FLAG: tl.constexpr
) -> Lanes:
    value = EARLIER_VALUES(point, flag, words, size, flags, OWN_FLAG // 2)
    if flags & OWN_FLAG:
        is_own = flag == OWN_FLAG
        value = tl.where(is_own, OWN_VALUES(point, words, is_own, size), value)
    return value


for _codec, _kind in CODECS.items():
    _values = _jitted(
        _link, _codec, OWN_VALUES=_jitted(_kind.unpack_on_gpu, _codec), EARLIER_VALUES=_values
    )


@triton.jit
def _codes(records: Lanes, bit: Lanes, width: Lanes) -> Lanes:
    """Up to 64 bits from any position, which lie in two aligned words at most."""
    word, shift = records + (bit >> 6), (bit & 63).to(tl.int32)
    low = tl.load(word, mask=width > 0, other=0).to(tl.uint64)
    high = tl.load(word + 1, mask=shift + width > 64, other=0).to(tl.uint64)
    joined = low >> shift.to(tl.uint64) | high << ((64 - shift) & 63).to(tl.uint64)
    return low_bits(joined, width).to(tl.int64)


@triton.jit(
    do_not_specialize=["stride", "member_words", "rows", "columns", "count", "size", "flags"],
    do_not_specialize_on_alignment=["members"],
)
def unpack(
    records: Lanes,
    indices: Lanes,
    members: Lanes,
    fields: Lanes,
    words: Lanes,
    out: Lanes,
    stride: Lanes,
    member_words: Lanes,
    rows: Lanes,
    columns: Lanes,
    count: Lanes,
    size: Lanes,
    flags: Lanes,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills `out[rows, columns]` with values of `size` bytes. Each field gives `count` columns.

    Records lie `stride` bytes apart, in order or at `indices`. If their layouts differ, `members`
    says for each which set of fields applies, and those lie `member_words` apart. `flags` has the
    flag of each codec among the fields.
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

    point = code * tl.load(field + STEP) + tl.load(field + REFERENCE)
    own_words = words + tl.load(field + OWN_WORDS)
    value = _values(point, tl.load(field + FLAG), own_words, size, flags, LAST_FLAG)
    entry, table = code - tl.load(field + FIRST_EXCEPTION), tl.load(field + TABLE)
    is_exception = (table > 0) & (entry >= 0)
    value = tl.where(
        is_exception, tl.load(words + table + entry, mask=is_exception, other=0), value
    )
    is_inside = (out_row < rows) & (out_column < columns)
    store_sized(out, out_row * columns + out_column, value, size, is_inside)
