"""How compressed bytes become numbers, as a flat list of steps.

The steps drive a stack machine whose registers hold one 64-bit lane for each row of a tile. A lane
holds an integer with its sign extended, a bool as 0 or 1, or the bits of a float. A plan leaves its
values in the only register that remains. Whoever makes a step checks that its `data` is long
enough. Whoever runs it checks what only decoding can show, such as a code beyond its dictionary.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._system.memory import Array

BLOCK = 1024
"""The rows of a FastLanes block, and of a tile."""
FASTLANES_ORDER = 0o73516240  # of the strips in a block: 0 4 2 6 1 5 3 7, from the right
REGISTERS = 4

# These push a register. `i` is the row plus the step's `start`.
UNPACK = 0  # field i of `width` bits, in FastLanes blocks of `size`-byte words, plus `a`
PLAIN = 1  # integer i of `size` bytes; `a` is its sign bit, or 0
BITS = 2  # bit i
SEQUENCE = 3  # a + b * i
RUNS = 4  # `table` at the first of the `keys` that exceeds i
# These fold the top register into the one below.
COMBINE = 5  # below * a + top
MASK = 6  # below where top is not 0, and else a
# These change the top register.
PATCH = 7  # `table[j]` where i is `keys[j]`
ADD = 8  # plus a, wrapped to `size` bytes whose sign bit is b, or 0
ZIGZAG = 9
LOOKUP = 10  # table[value]
ALP = 11  # as a float of `size` bytes, times the float with the bits a, times that with b
CHECK = 12  # fails outside a to b
TO_FLOAT = 13  # as a float of `size` bytes; a says that the integer is unsigned
RESIZE = 14  # the other float as one of `size` bytes; fails if that overflows
DIVIDE = 15  # by the float64 with the bits a
SELECT = 16  # one of eight 16-bit values, of which a holds the first four and b the others

NAMES = (
    *("unpack", "plain", "bits", "sequence", "runs", "combine", "mask", "patch"),
    *("add", "zigzag", "lookup", "alp", "check", "to_float", "resize", "divide", "select"),
)


class Step(NamedTuple):
    """A step as a kernel reads it: with places for its data and tables, and its table's length."""

    op: int
    size: int
    width: int
    start: int
    a: int
    b: int
    data: int
    keys: int
    table: int
    entries: int


class DamagedError(Exception):
    """Compressed data contradicts itself, or exceeds a limit. Readers add the file and column."""


class Extent(NamedTuple):
    """Bytes whose number a kernel has checked, and what keeps them alive."""

    address: int
    owner: object


class DecodeStep(NamedTuple):
    op: int
    size: int = 0
    width: int = 0
    start: int = 0
    a: int = 0
    b: int = 0
    data: pa.Buffer | Extent | None = None
    keys: DecodePlan | None = None
    table: DecodePlan | None = None
    """Keys and tables are plans too. They are decoded whole, once, before the first tile."""


class DecodePlan:
    __slots__ = ("code", "length", "registers", "steps", "table")

    def __init__(self, length: int, steps: tuple[DecodeStep, ...], registers: int = 1) -> None:
        self.length, self.steps, self.registers = length, steps, registers
        self.code: tuple[bytes, list[Array]] | None = None
        """Once the CPU has run it: its steps with addresses, and the tables that they point to."""
        self.table: Array | None = None
        """Once the CPU has used it as a table: its values."""

    def then(self, step: DecodeStep) -> DecodePlan:
        return DecodePlan(self.length, (*self.steps, step), self.registers)

    def folded(self, top: DecodePlan, step: DecodeStep) -> DecodePlan:
        registers = max(self.registers, top.registers + 1)
        if registers > REGISTERS:
            raise DamagedError(f"its encodings need more than {REGISTERS} registers")
        return DecodePlan(self.length, (*self.steps, *top.steps, step), registers)

    @property
    def constant(self) -> int | None:
        first = self.steps[0]
        return first.a if len(self.steps) == 1 and first.op == SEQUENCE and not first.b else None


def word(value: int) -> int:
    """An integer of either sign as the signed one with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def sign_bit(dtype: np.dtype) -> int:
    return 1 << (8 * dtype.itemsize - 1) if dtype.kind == "i" and dtype.itemsize < 8 else 0


def float_bits(value: float, size: int) -> int:
    return word(int(np.array(value, f"f{size}").view(f"u{size}")))


def sequence(length: int, first: int, step: int = 0) -> DecodePlan:
    return DecodePlan(length, (DecodeStep(SEQUENCE, a=word(first), b=word(step)),))


def plain(length: int, data: pa.Buffer, dtype: np.dtype, start: int = 0) -> DecodePlan:
    _require_bytes(data, (start + length) * dtype.itemsize)
    return DecodePlan(
        length, (DecodeStep(PLAIN, dtype.itemsize, 0, start, sign_bit(dtype), 0, data),)
    )


def from_array(values: Array) -> DecodePlan:
    return plain(values.size, pa.py_buffer(np.ascontiguousarray(values)), values.dtype)


def bits(length: int, data: pa.Buffer, start: int) -> DecodePlan:
    _require_bytes(data, (start + length + 7) // 8)
    return DecodePlan(length, (DecodeStep(BITS, start=start, data=data),))


def masked(plan: DecodePlan, valid: DecodePlan | None) -> DecodePlan:
    """Zero where `valid` is."""
    return plan if valid is None else plan.folded(valid, DecodeStep(MASK))


def looked_up(codes: DecodePlan, table: DecodePlan) -> DecodePlan:
    return codes.then(DecodeStep(LOOKUP, table=table))


def _require_bytes(data: pa.Buffer, size: int) -> None:
    if data.size < size:
        raise DamagedError(f"a buffer has {data.size} bytes, but its values need {size}")
