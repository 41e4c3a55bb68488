"""Files of arrays: .npy, .npz and .safetensors. Each kind only says where its arrays lie."""

from __future__ import annotations

from rowlane._formats.arrays import npy, npz, safetensors
from rowlane._formats.arrays.reader import ArrayReader
from rowlane._formats.source_file import SourceFile

_KINDS = npy, npz, safetensors
"""Each has a `FORMAT`, and `arrays_in`, which gives None for a file of another kind."""


def open_arrays(file: SourceFile, head: bytes) -> ArrayReader | None:
    for kind in _KINDS:
        if (arrays := kind.arrays_in(file, head)) is not None:
            return ArrayReader(file, kind.FORMAT, arrays)
    return None
