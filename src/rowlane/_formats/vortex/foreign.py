"""What vortex-data decodes for us: one encoding within a chunk, or a whole column.

It reports damage as a panic, which `SourceFile.reading` catches. But it aborts the process if an
allocation fails, so the sizes that it would trust are checked first.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import numpy as np
import pyarrow as pa

from rowlane._decode import plan
from rowlane._decode.columns import TEXTS, Planned, checked_text, indices
from rowlane._decode.run import Piece, Rows, evaluate, unfused
from rowlane._errors import MissingPackageError
from rowlane._formats.reader import SourceFile
from rowlane._formats.vortex.kinds import Kind, integer_ptype, primitive
from rowlane._formats.vortex.planner import Rule, Site
from rowlane._formats.vortex.wire import Message, UnsupportedError
from rowlane.trace._spans import stage

_LONGEST_SYMBOL, _LONGEST_TOKEN = 8, 16


def _library() -> Any:
    try:
        import vortex.serde
    except ImportError as error:
        raise MissingPackageError("this Vortex file needs vortex-data. Install it.") from error
    return vortex


@functools.lru_cache(64)
def _reading_as(ids: tuple[str, ...], kind: pa.DataType) -> tuple[Any, Any]:
    vortex = _library()
    return vortex._lib.serde.ReadContext(list(ids)), vortex.DType.from_arrow(kind)


def _handed_over(site: Site, kind: Kind) -> Any:
    """The node as one of vortex-data's arrays, which has decoded nothing yet."""
    vortex, context = _library(), site.context
    if not hasattr(
        vortex._lib.serde, "ReadContext"
    ):  # it is private, and a later release may drop it
        raise UnsupportedError(site.node.id)
    if context.foreign_root is None:
        context.foreign_root = vortex.serde.SerializedArray.parse(context.segment.data.to_pybytes())
        context.held_bytes += context.segment.data.size
    context.on_host.add(f"vortex-data, for {site.node.id}")
    node = context.foreign_root
    for number in site.node.path:
        node = node.children[number]
    return node.decode(*_reading_as(context.segment.ids, kind.arrow), site.length)


def _compressed_numbers(site: Site) -> Planned:
    dtype, valid = site.dtype("iuf"), site.valid(0)
    site.context.values.spend(site.length)
    site.context.held_bytes += site.length * dtype.itemsize
    site.context.has_decompressed = True
    array = _handed_over(site, primitive(dtype.kind, dtype.itemsize))
    with unfused(), stage("decompress", lambda: {"codec": site.node.id, "by": "vortex-data"}):
        decoded = array.to_arrow_array()
    data = decoded.buffers()[1] or pa.py_buffer(b"")
    return site.numbers(plan.plain(site.length, data, dtype, decoded.offset), valid)


def _pco(site: Site) -> Planned:
    chunks = site.metadata().messages(2)
    pages = collections.Counter(page for chunk in chunks for page in chunk.blobs.get(1, ()))
    if sum(Message(page)[1] * count for page, count in pages.items()) > site.length:
        raise site.fault("has more values than rows")
    return _compressed_numbers(site)


def zstd_numbers(site: Site) -> Planned:
    if sum(frame[1] for frame in site.metadata().messages(2)) > site.length * site.dtype().itemsize:
        raise site.fault("has more values than rows")
    return _compressed_numbers(site)


class _Texts(Planned):
    def __init__(self, site: Site) -> None:
        site.expect(site.kind.arrow in TEXTS)
        super().__init__(site.kind.arrow, site.length)
        self._encoding, self._array = site.node.id, _handed_over(site, site.kind)

    def to_arrow(self, rows: Rows, encoded: bool = False) -> pa.Array:
        with stage("fallback", lambda: {"encoding": self._encoding, "rows": len(rows)}):
            if not isinstance(rows, range):
                some = self._array.take(_library().array(indices(rows.astype(np.uint64))))
            else:
                some = self._array.slice(rows.start, rows.stop)
            return checked_text(some.to_arrow_array(arrow_type=self.type))


def _check_lengths(site: Site, child: int, most_bytes: int) -> None:
    site.context.values.spend(site.length)
    sizes = site.operand(child, integer_ptype(site.metadata()[1])).values
    total = evaluate([Piece(0, sizes)], range(site.length)).view(np.uint64).sum(dtype=float)
    if total > most_bytes:
        raise site.fault("has strings that are longer than its codes allow")


def _fsst(site: Site) -> Planned:
    has_codes_first = len(site.node.buffers()) == 2  # as older writers had it
    _check_lengths(site, int(has_codes_first), _LONGEST_SYMBOL * site.context.segment.data.size)
    return _Texts(site)


def _onpair(site: Site) -> Planned:
    metadata = site.metadata()
    tokens, codes = metadata[3], metadata[4]
    site.context.values.spend(tokens + codes)
    _check_lengths(site, 3, _LONGEST_TOKEN * codes)
    return _Texts(site)


RULES: dict[str, Rule] = {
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

    def _open(self, ranges: Any) -> Any:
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

    def column(self, name: str, rows: Rows) -> pa.Array:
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
