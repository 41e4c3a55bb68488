"""What vortex-data decodes for us: one encoding within a chunk, or a whole column.

It reports damage as a panic, which `SourceFile.reading` catches. But it aborts the process if an
allocation fails, so the sizes that it would trust are checked first.
"""

from __future__ import annotations

import ctypes
import functools
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import indices
from rowlane._decode.run import RowNumbers, unfused
from rowlane._errors import MissingPackageError
from rowlane._formats.ranges import Ranges
from rowlane._formats.source_file import SourceFile
from rowlane._formats.vortex.cpu.nodes import Node
from rowlane._formats.vortex.unsupported import UnsupportedError
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    import vortex


def _library() -> ModuleType:
    try:
        import vortex.serde
    except ImportError as error:
        raise MissingPackageError("this Vortex file needs vortex-data. Install it.") from error
    return vortex


@functools.lru_cache(64)
def _reading_as(ids: tuple[str, ...], kind: pa.DataType) -> tuple[object, vortex.DType]:
    vortex = _library()
    return vortex._lib.serde.ReadContext(list(ids)), vortex.DType.from_arrow(kind)


class ForeignSegment:
    """A copy of a segment, whose nodes of compressed numbers vortex-data decodes."""

    def __init__(self, address: int, size: int, ids: tuple[str, ...]) -> None:
        self._ids = ids
        self._root = _library().serde.SerializedArray.parse(ctypes.string_at(address, size))

    def _serialized(self, node: Node) -> vortex.serde.SerializedArray:
        parent = node.parent
        return self._serialized(parent).children[node.place] if parent else self._root

    def numbers(self, node: Node, kind: pa.DataType) -> pa.Buffer:
        name = self._ids[node.id]
        if not hasattr(_library()._lib.serde, "ReadContext"):  # private, so a release may drop it
            raise UnsupportedError(name)
        array = self._serialized(node).decode(*_reading_as(self._ids, kind), node.length)
        with unfused(), stage("decompress", lambda: {"codec": name, "by": "vortex-data"}):
            decoded = array.to_arrow_array()
        data = decoded.buffers()[1] or pa.py_buffer(b"")
        if data.size < (decoded.offset + node.length) * kind.byte_width:
            raise plan.DamagedError(f"{name} has fewer values than rows")
        return data.slice(decoded.offset * kind.byte_width)


class ForeignFile:
    """The whole file, for columns with a type, layout or encoding that we do not know."""

    def __init__(self, file: SourceFile) -> None:
        self._file, self._footer = file, None

    def _open(self, ranges: Ranges) -> vortex.VortexFile:
        opened = _library().open_readable(
            ranges,
            footer=self._footer,
            concurrency=1 if self._file.is_local else None,
            without_segment_cache=True,
        )
        self._footer = opened.footer
        return opened

    def schema(self) -> pa.Schema:
        with self._file.ranges() as ranges:
            return self._open(ranges).dtype.to_arrow_schema()

    def column(self, name: str, rows: RowNumbers) -> pa.Array:
        with unfused(name), stage("fallback"), self._file.ranges() as ranges:
            opened = self._open(ranges)
            if isinstance(rows, range):
                scan = opened.to_repeated_scan([name]).execute(row_range=(rows.start, rows.stop))
            else:
                scan = opened.scan(
                    [name], indices=_library().array(indices(rows.astype(np.uint64)))
                )
            # `to_arrow()` would be shorter, but there a panic aborts the process.
            array = scan.read_all().to_arrow_table().column(0).combine_chunks()
            array.validate(full=True)
        if len(array) != len(rows):
            raise plan.DamagedError("its data and its footer disagree on the number of rows")
        return array
