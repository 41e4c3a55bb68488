"""The Triton kernel that runs plans. `plan.py` says what each step computes.

A program decodes one tile of one chunk, so a launch takes any mix of chunks, columns and encodings,
and no file needs a compile of its own. `plan_buffer.py` lays out all that it reads.
"""

import triton
import triton.language as tl

from rowlane._decode import plan
from rowlane._decode import plan_buffer as layout
from rowlane._torch.gpu_words import Lanes, low_bits, store_sized

# Triton's cache notices a change to such a constant, but none to an attribute of a module.
UNPACK, PLAIN, BITS = map(tl.constexpr, (plan.UNPACK, plan.PLAIN, plan.BITS))
SEQUENCE, RUNS, COMBINE = map(tl.constexpr, (plan.SEQUENCE, plan.RUNS, plan.COMBINE))
MASK, PATCH, ADD = map(tl.constexpr, (plan.MASK, plan.PATCH, plan.ADD))
ZIGZAG, LOOKUP, ALP, CHECK = map(tl.constexpr, (plan.ZIGZAG, plan.LOOKUP, plan.ALP, plan.CHECK))
TO_FLOAT, DIVIDE, SELECT = map(tl.constexpr, (plan.TO_FLOAT, plan.DIVIDE, plan.SELECT))
BLOCK, FASTLANES_ORDER = tl.constexpr(plan.BLOCK), tl.constexpr(plan.FASTLANES_ORDER)
PACKED_ROW = tl.constexpr(plan.BLOCK // 8)
CHUNK_WORDS, STEP_WORDS = tl.constexpr(len(layout.CHUNK)), tl.constexpr(len(plan.Step._fields))
FIRST_STEP, END_STEP, FIRST, STOP, SHIFT, PICKS, OUT = map(tl.constexpr, range(len(layout.CHUNK)))
OP, SIZE, WIDTH, START, A, B, DATA, KEYS, TABLE, ENTRIES = map(
    tl.constexpr, range(len(plan.Step._fields))
)


@triton.jit
def _from_byte(buffer: Lanes, byte: Lanes) -> Lanes:
    """The bits from a byte to the end of its word. A value of any size is aligned, so it fits."""
    return tl.load(buffer + (byte >> 3)).to(tl.uint64) >> ((byte & 7) << 3).to(tl.uint64)


@triton.jit
def _unpack(buffer: Lanes, step: Lanes, rows: Lanes) -> Lanes:
    size, width = tl.load(step + SIZE).to(tl.int32), tl.load(step + WIDTH).to(tl.int32)
    size_log = (size >> 1) - (size >> 3)
    within = (rows & (BLOCK - 1)).to(tl.int32)
    lane = within & ((PACKED_ROW >> size_log) - 1)
    strip = ((within & 127) - lane) >> 4
    bit = (8 * ((FASTLANES_ORDER >> (3 * strip)) & 7) + (within >> 7)) * width
    shift = bit & (8 * size - 1)
    block = tl.load(step + DATA) + (rows >> 10) * (width * PACKED_ROW)
    byte = block + ((bit >> (size_log + 3)) * PACKED_ROW + lane * size)
    own = tl.minimum(width, 8 * size - shift)
    field = low_bits(_from_byte(buffer, byte) >> shift.to(tl.uint64), own)
    # A field that does not spill reads its own word again, and keeps none of it.
    spill = _from_byte(buffer, byte + tl.where(own < width, PACKED_ROW, 0))
    field |= low_bits(spill, width - own) << (own & 63).to(tl.uint64)
    return field.to(tl.int64) + tl.load(step + A)


@triton.jit
def _wrapped(values: Lanes, size: Lanes, sign: Lanes) -> Lanes:
    """The low `size` bytes, with their sign bit extended."""
    return (low_bits(values.to(tl.uint64), 8 * size).to(tl.int64) ^ sign) - sign


@triton.jit
def _count_up_to(keys: Lanes, count: Lanes, rows: Lanes) -> Lanes:
    """How many of `count` ascending keys do not exceed each row. All lanes take the same turns."""
    passed = rows * 0
    while count > 0:
        half = (count + 1) >> 1
        passed += tl.where(tl.load(keys + passed + (half - 1)) <= rows, half, 0)
        count -= half
    return passed


@triton.jit
def _search(keys: Lanes, count: Lanes, rows: Lanes, first_row: Lanes, last_row: Lanes) -> Lanes:
    """As `_count_up_to`. Lanes search only among the few keys that lie within their tile."""
    before = _count_up_to(keys, count, first_row)
    within = _count_up_to(keys + before, count - before, last_row)
    return before + _count_up_to(keys + before, within, rows)


@triton.jit
def _single(lanes: Lanes) -> Lanes:
    return lanes.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _double(lanes: Lanes) -> Lanes:
    return lanes.to(tl.float64, bitcast=True)


@triton.jit
def _bits(floats: Lanes) -> Lanes:
    if floats.dtype == tl.float32:
        lanes = floats.to(tl.uint32, bitcast=True).to(tl.int64)
    else:
        lanes = floats.to(tl.int64, bitcast=True)
    return lanes


@triton.jit
def _to_single(top: Lanes) -> tuple[Lanes, Lanes]:
    """Also says which overflow. A NaN keeps its sign and payload, which GPUs do not promise."""
    double = _double(top)
    single = _bits(double.to(tl.float32))
    nan = (top >> 32) & 0x80000000 | 0x7FC00000 | (top >> 29) & 0x3FFFFF
    overflows = (((top >> 52) & 0x7FF) != 0x7FF) & ((single & 0x7FFFFFFF) == 0x7F800000)
    return tl.where(double != double, nan, single), overflows


@triton.jit
def _to_double(top: Lanes) -> Lanes:
    nan = (top >> 31) << 63 | 0x7FF8000000000000 | (top & 0x3FFFFF) << 29
    return tl.where((top & 0x7FFFFFFF) > 0x7F800000, nan, _bits(_single(top).to(tl.float64)))


@triton.jit
def _to_float(integers: Lanes, size: Lanes) -> Lanes:
    return tl.where(size == 4, _bits(integers.to(tl.float32)), _bits(integers.to(tl.float64)))


@triton.jit
def _push(
    buffer: Lanes, tables: Lanes, step: Lanes, rows: Lanes, first_row: Lanes, last_row: Lanes
) -> tuple[Lanes, Lanes]:
    op, failed = tl.load(step + OP), rows < 0
    if op == UNPACK:
        top = _unpack(buffer, step, rows)
    elif op == PLAIN:
        size = tl.load(step + SIZE)
        word = _from_byte(buffer, tl.load(step + DATA) + rows * size)
        top = _wrapped(word, size, tl.load(step + A))
    elif op == BITS:
        top = (tl.load(buffer + (tl.load(step + DATA) >> 3) + (rows >> 6)) >> (rows & 63)) & 1
    elif op == SEQUENCE:
        top = tl.load(step + A) + tl.load(step + B) * rows
    else:
        entries = tl.load(step + ENTRIES)
        run = _search(tables + tl.load(step + KEYS), entries, rows, first_row, last_row)
        failed = run >= entries
        top = tl.load(tables + tl.load(step + TABLE) + run, mask=run < entries, other=0)
    return top, failed


@triton.jit
def _change(
    tables: Lanes, step: Lanes, top: Lanes, rows: Lanes, first_row: Lanes, last_row: Lanes
) -> tuple[Lanes, Lanes]:
    op, size, failed = tl.load(step + OP), tl.load(step + SIZE), rows < 0
    a, b = tl.load(step + A), tl.load(step + B)
    table, entries = tables + tl.load(step + TABLE), tl.load(step + ENTRIES)
    if op == PATCH:
        keys = tables + tl.load(step + KEYS)
        patch = _search(keys, entries, rows, first_row, last_row) - 1
        is_patched = tl.load(keys + patch, mask=patch >= 0, other=-1) == rows
        top = tl.where(is_patched, tl.load(table + patch, mask=is_patched, other=0), top)
    elif op == LOOKUP:
        failed = (top < 0) | (top >= entries)
        top = tl.load(table + top, mask=~failed, other=0)
    elif op == CHECK:
        failed = (top < a) | (top > b)
    elif op == ADD:
        top = _wrapped(top + a, size, b)
    elif op == ZIGZAG:
        top = (top.to(tl.uint64) >> 1).to(tl.int64) ^ -(top & 1)
    elif op == SELECT:
        top = (tl.where(top < 4, a, b) >> ((top & 3) << 4)) & 0xFFFF
    elif op == ALP:
        if size == 4:
            top = _bits(top.to(tl.int32).to(tl.float32) * _single(a) * _single(b))
        else:
            top = _bits(top.to(tl.float64) * _double(a) * _double(b))
    elif op == TO_FLOAT:
        if a != 0:  # noqa: SIM108  Triton has no conditional expression over tiles
            top = _to_float(top.to(tl.uint64), size)
        else:
            top = _to_float(top, size)
    elif op == DIVIDE:
        top = _bits(_double(top) / _double(a))
    elif size == 4:
        top, failed = _to_single(top)
    else:
        top = _to_double(top)
    return top, failed


@triton.jit
def _row_at(buffer: Lanes, chunk: Lanes, places: Lanes, span: Lanes) -> Lanes:
    """The chunk's rows for some places in the output."""
    picks = tl.load(chunk + PICKS)
    if picks != 0:
        places = tl.load(buffer + picks + places // span) * span + places % span
    return places + tl.load(chunk + SHIFT)


@triton.jit(do_not_specialize=["out", "steps", "chunks", "tiles", "stride", "size", "span"])
def decode(
    buffer: Lanes,
    tables: Lanes,
    out: Lanes,
    steps: Lanes,
    chunks: Lanes,
    tiles: Lanes,
    stride: Lanes,
    size: Lanes,
    span: Lanes,
) -> None:
    """Writes values of `size` bytes, `stride` values apart. A failure sets the buffer's first word.

    `steps`, `chunks` and `tiles` say where in the buffer those begin.
    """
    tile = tl.load(buffer + tiles + tl.program_id(0))
    chunk = buffer + chunks + (tile >> 32) * CHUNK_WORDS
    first = tl.load(chunk + FIRST) + (tile & 0x7FFFFFFF) * BLOCK
    last = tl.minimum(first + BLOCK, tl.load(chunk + STOP)) - 1
    places = first + tl.arange(0, BLOCK)
    # Spare lanes repeat the last row, so no step needs a mask.
    rows = _row_at(buffer, chunk, tl.minimum(places, last), span)
    first_row, last_row = _row_at(buffer, chunk, first, span), _row_at(buffer, chunk, last, span)

    # The plan's registers, and one more for the values that wait under their validity.
    top = tl.zeros([BLOCK], tl.int64)
    second, third, fourth, fifth = top, top, top, top
    failed = rows < 0
    number, end = tl.load(chunk + FIRST_STEP), tl.load(chunk + END_STEP)
    while number < end:
        step = buffer + steps + number * STEP_WORDS
        op, start = tl.load(step + OP), tl.load(step + START)
        if op <= RUNS:
            fifth, fourth, third, second = fourth, third, second, top
            top, fails = _push(
                buffer, tables, step, rows + start, first_row + start, last_row + start
            )
            failed |= fails
        elif op <= MASK:
            a = tl.load(step + A)
            top = tl.where(op == COMBINE, second * a + top, tl.where(top != 0, second, a))
            second, third, fourth = third, fourth, fifth
        else:
            top, fails = _change(
                tables, step, top, rows + start, first_row + start, last_row + start
            )
            failed |= fails
        number += 1
    store_sized(out, tl.load(chunk + OUT) + places * stride, top, size, places <= last)
    tl.store(buffer + tl.zeros([BLOCK], tl.int32), 1, mask=failed)
