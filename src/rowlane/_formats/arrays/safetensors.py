"""safetensors: a header, and named arrays that lie row by row, in little-endian order."""

from __future__ import annotations

import functools

import numpy as np

from rowlane import _safetensors
from rowlane._errors import FormatError
from rowlane._formats.arrays.floats import BITS
from rowlane._formats.arrays.stored import StoredArray, check_size
from rowlane._formats.source_file import SourceFile

FORMAT = "safetensors"
_TYPES = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_UNKNOWN = "V0"
_REMEMBERED_BYTES = 1 << 12


def arrays_in(file: SourceFile, head: bytes) -> dict[str, StoredArray] | None:
    size, text = _safetensors.header_size(head), head[_safetensors.LENGTH_BYTES :]
    if size > _safetensors.MAX_HEADER_BYTES or not text.lstrip().startswith(b"{"):
        return None
    if text.startswith(_safetensors.PACK_SIGNATURE):
        raise FormatError(f"{file.name!r} is no table. It holds packed rows: use rl.open_packed.")
    if size > file.size:
        raise ValueError("it ends within its header")
    parse = _remembered if size <= _REMEMBERED_BYTES else _parsed
    arrays, end = parse(file.first_bytes(size, known=head))
    check_size("it", file.size, end)
    return arrays


def _parsed(header: bytes) -> tuple[dict[str, StoredArray], int]:
    """The arrays, and where the last one ends."""
    arrays, (_, entries) = {}, _safetensors.parse(header)
    for name, (code, shape, start, stop) in entries.items():
        dtype = np.dtype(_TYPES.get(code) or BITS.get(code, _UNKNOWN))
        own_code = "" if code in _TYPES else code
        arrays[name] = StoredArray(dtype, shape, len(header) + start, code=own_code)
        if dtype.itemsize:
            check_size(f"array {name!r}", stop - start, arrays[name].nbytes)
    return arrays, len(header) + _safetensors.body_size(entries.values())


_remembered = functools.lru_cache(64)(_parsed)  # shards mostly have the same header
