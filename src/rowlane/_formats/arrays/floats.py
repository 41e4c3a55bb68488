"""The floats that NumPy lacks, by safetensors' names. Those of one byte become float32."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rowlane._features import arrow, bfloat16
from rowlane._system.memory import Array


class _Float8(NamedTuple):
    fraction_bits: int
    bias: int
    nans: tuple[int, ...]
    infinities: tuple[int, ...] = ()
    is_scale: bool = False
    """Then it is an exponent alone, with no sign and no zero."""


BFLOAT16 = "BF16"
_FLOAT8 = {
    "F8_E4M3": _Float8(3, 7, (0x7F, 0xFF)),
    "F8_E4M3FNUZ": _Float8(3, 8, (0x80,)),
    "F8_E5M2": _Float8(2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), (0x7C, 0xFC)),
    "F8_E5M2FNUZ": _Float8(2, 16, (0x80,)),
    "F8_E8M0": _Float8(0, 127, (0xFF,), is_scale=True),
}
BITS = {BFLOAT16: "<u2", **dict.fromkeys(_FLOAT8, "u1")}
"""The type that holds the bits of each."""


def from_bits(bits: Array, code: str) -> pa.Array:
    """Of a flat array."""
    return bfloat16.from_bits(bits) if code == BFLOAT16 else arrow.from_numpy(_values(code)[bits])


@functools.cache
def _values(code: str) -> Array:
    """Of all 256 bytes."""
    kind, byte = _FLOAT8[code], np.arange(256)
    if kind.is_scale:
        values = np.ldexp(1.0, byte - kind.bias)
    else:
        exponent, fraction = np.divmod(byte & 0x7F, 1 << kind.fraction_bits)
        significand = (exponent > 0) + fraction / (1 << kind.fraction_bits)
        values = np.ldexp(significand, np.maximum(exponent, 1) - kind.bias)
        values[list(kind.infinities)] = np.inf
        values[0x80:] *= -1
    values[list(kind.nans)] = np.nan
    return values.astype(np.float32)
