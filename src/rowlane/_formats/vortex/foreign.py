"""What vortex-data decodes for us: one encoding within a chunk, or a whole column.

It reports damage as a panic, which `SourceFile.reading` catches. But it aborts the process if an
allocation fails, so the sizes that it would trust are checked first.
"""

from __future__ import annotations

import collections
import functools
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import TEXTS, Planned, checked_text, indices
from rowlane._decode.run import ChunkPlan, RowNumbers, evaluate, unfused
from rowlane._errors import MissingPackageError
from rowlane._formats.reader import Ranges, SourceFile
from rowlane._formats.vortex.kinds import VortexType, integer_ptype, primitive
from rowlane._formats.vortex.planner import EncodingRule, TypedNode
from rowlane._formats.vortex.wire import Message, UnsupportedError
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    import vortex

_LONGEST_SYMBOL, _LONGEST_TOKEN = 8, 16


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


def _handed_over(node: TypedNode, kind: VortexType) -> vortex.Array:
    """The node as one of vortex-data's arrays, which has decoded nothing yet."""
    vortex, planner = _library(), node.planner
    if not hasattr(vortex._lib.serde, "ReadContext"):  # private, so a later release may drop it
        raise UnsupportedError(node.stored.id)
    if planner.foreign_root is None:
        planner.foreign_root = vortex.serde.SerializedArray.parse(planner.segment.data.to_pybytes())
        planner.held_bytes += planner.segment.data.size
    planner.on_host.add(f"vortex-data, for {node.stored.id}")
    theirs = planner.foreign_root
    for number in node.stored.path:
        theirs = theirs.children[number]
    return theirs.decode(*_reading_as(planner.segment.ids, kind.arrow), node.length)


def _compressed_numbers(node: TypedNode) -> Planned:
    dtype, valid = node.dtype("iuf"), node.valid(0)
    node.planner.values.spend(node.length)
    node.planner.held_bytes += node.length * dtype.itemsize
    node.planner.has_decompressed = True
    array = _handed_over(node, primitive(dtype.kind, dtype.itemsize))
    with unfused(), stage("decompress", lambda: {"codec": node.stored.id, "by": "vortex-data"}):
        decoded = array.to_arrow_array()
    data = decoded.buffers()[1] or pa.py_buffer(b"")
    return node.numbers(plan.plain(node.length, data, dtype, decoded.offset), valid)


def _pco(node: TypedNode) -> Planned:
    chunks = node.metadata().messages(2)
    pages = collections.Counter(page for chunk in chunks for page in chunk.blobs.get(1, ()))
    if sum(Message(page)[1] * count for page, count in pages.items()) > node.length:
        raise node.fault("has more values than rows")
    return _compressed_numbers(node)


def zstd_numbers(node: TypedNode) -> Planned:
    if sum(frame[1] for frame in node.metadata().messages(2)) > node.length * node.dtype().itemsize:
        raise node.fault("has more values than rows")
    return _compressed_numbers(node)


class _Texts(Planned):
    def __init__(self, node: TypedNode) -> None:
        node.expect(node.kind.arrow in TEXTS)
        super().__init__(node.kind.arrow, node.length)
        self._encoding, self._array = node.stored.id, _handed_over(node, node.kind)

    def to_arrow(self, rows: RowNumbers, encoded: bool = False) -> pa.Array:
        with stage("fallback", lambda: {"encoding": self._encoding, "rows": len(rows)}):
            if not isinstance(rows, range):
                some = self._array.take(_library().array(indices(rows.astype(np.uint64))))
            else:
                some = self._array.slice(rows.start, rows.stop)
            return checked_text(some.to_arrow_array(arrow_type=self.type))


def _check_lengths(node: TypedNode, child: int, most_bytes: int) -> None:
    node.planner.values.spend(node.length)
    sizes = node.operand(child, integer_ptype(node.metadata()[1])).values
    total = evaluate([ChunkPlan(0, sizes)], range(node.length)).view(np.uint64).sum(dtype=float)
    if total > most_bytes:
        raise node.fault("has strings that are longer than its codes allow")


def _fsst(node: TypedNode) -> Planned:
    has_codes_first = len(node.stored.buffers()) == 2  # as older writers had it
    _check_lengths(node, int(has_codes_first), _LONGEST_SYMBOL * node.planner.segment.data.size)
    return _Texts(node)


def _onpair(node: TypedNode) -> Planned:
    metadata = node.metadata()
    tokens, codes = metadata[3], metadata[4]
    node.planner.values.spend(tokens + codes)
    _check_lengths(node, 3, _LONGEST_TOKEN * codes)
    return _Texts(node)


RULES: dict[str, EncodingRule] = {
    "vortex.pco": _pco,
    "vortex.fsst": _fsst,
    "vortex.onpair": _onpair,
    "vortex.varbin": _Texts,
    "vortex.varbinview": _Texts,
}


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
