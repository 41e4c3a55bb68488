"""NumPy's .npy: a header, and one array."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Callable

from numpy.lib import format as npy_format

from rowlane._errors import FormatError
from rowlane._formats.arrays.stored import StoredArray, check_size
from rowlane._formats.source_file import SourceFile

FORMAT, COLUMN = "NumPy", "values"
MAX_HEADER_BYTES = 1 << 18  # some thousands of fields
_MAGIC, _LENGTH_AT = npy_format.MAGIC_PREFIX, npy_format.MAGIC_LEN
_LENGTH_BYTES = {(1, 0): 2, (2, 0): 4, (3, 0): 4}
_LEAST_BYTES = _LENGTH_AT + 4
_USUAL_HEADER = re.compile(
    rb"(\{'descr': '[<>|]\w+', 'fortran_order': False, 'shape': \()"
    rb"([1-9]\d{0,17})(,[\d, ]*\), \}) *\n"
)


def arrays_in(file: SourceFile, head: bytes) -> dict[str, StoredArray] | None:
    if not head.startswith(_MAGIC):
        return None
    array = described(functools.partial(file.first_bytes, known=head))
    if not array.dtype.hasobject and (end := array.offset + array.nbytes) != file.size:
        if end + len(_MAGIC) < file.size and file.read_at(end, len(_MAGIC)) == _MAGIC:
            raise FormatError(
                f"{file.name!r} holds several arrays, one after another, of which np.load gives "
                "only the first. Save each to a file of its own."
            )
        check_size("it", file.size, end)
    return {COLUMN: array}


def described(first_bytes: Callable[[int], bytes]) -> StoredArray:
    """The array whose header begins the bytes that a function gives so many of."""
    start = first_bytes(_LEAST_BYTES)
    if len(start) < _LEAST_BYTES or not start.startswith(_MAGIC):
        raise ValueError("an array lacks its header")
    if (version := (start[len(_MAGIC)], start[len(_MAGIC) + 1])) not in _LENGTH_BYTES:
        raise ValueError("it is of the unknown version {}.{} of NumPy's format".format(*version))
    text_at = _LENGTH_AT + _LENGTH_BYTES[version]
    if (length := int.from_bytes(start[_LENGTH_AT:text_at], "little")) > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if len(header := first_bytes(text_at + length)) < text_at + length:
        raise ValueError("it ends within its header")
    text, encoding = header[text_at:], "utf-8" if version == (3, 0) else "latin-1"
    if usual := _USUAL_HEADER.fullmatch(text):
        # Parsing takes longer than opening the file, and shards mostly differ only in their length.
        before, rows, after = usual.groups()
        alike = _parsed(before + b"1" + after, encoding, len(header))
        return StoredArray(alike.dtype, (int(rows), *alike.shape[1:]), alike.offset)
    return _parsed(text, encoding, len(header))


@functools.lru_cache(64)
def _parsed(text: bytes, encoding: str, offset: int) -> StoredArray:
    # The versions differ only in their encoding and length, and NumPy offers no reader for 3.0.
    text = text.decode(encoding).encode("ascii", "backslashreplace")
    stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    shape, is_fortran, dtype = npy_format.read_array_header_2_0(stream, max_header_size=len(text))
    if any(type(length) is not int or not 0 <= length < 2**63 for length in shape):
        raise ValueError(f"no array has the shape {shape}")
    is_fortran = is_fortran and 0 not in shape and sum(length > 1 for length in shape) > 1
    return StoredArray(dtype, shape, offset, is_fortran)
