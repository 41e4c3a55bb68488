"""Digests of every byte of a dataset, by which ranks learn that their copies are equal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyarrow import types

from rowlane._dataset.union import Union
from rowlane._features import arrow
from rowlane._formats import FileReader
from rowlane._formats.reader import Request
from rowlane._queue import Steps
from rowlane._queue.ranks import Ranks
from rowlane._stores.digests import of_bytes
from rowlane._system.memory import Array

BLOCK_BYTES = 16 << 20


def digests(union: Union, columns: Sequence[str], holders: Ranks) -> dict[str, str]:
    """A digest for each file, or else each column. The `holders` have the very same files."""
    files = [reader.file for reader in union.readers if isinstance(reader, FileReader)]
    if len(files) < len(union.readers):  # more than the files' bytes makes the rows
        union.prepare()
        return {f"column {name!r}": _of_column(union, name) for name in columns}
    blocks = [
        (at, start) for at, one in enumerate(files) for start in range(0, one.size, BLOCK_BYTES)
    ]
    sizes = [min(BLOCK_BYTES, files[at].size - start) for at, start in blocks]
    sums = [""] * len(blocks)

    def hash_block(number: int) -> Steps:
        file, start = files[blocks[number][0]], blocks[number][1]
        with file.reading(), file.ranges() as ranges:
            sums[number] = of_bytes(ranges.buffer_at(start, sizes[number]))
        yield sizes[number]

    own = holders.run(hash_block, sizes, label="Comparing the ranks' files")
    by_file = [""] * len(files)
    for (at, _), one in zip(blocks, holders.join(sums, own), strict=True):
        by_file[at] = of_bytes(f"{by_file[at]}{one}".encode())
    return {f"file {at + 1} of {len(files)}": one for at, one in enumerate(by_file)}


def _of_column(union: Union, name: str) -> str:
    sums = []
    for piece in union.pieces:
        arrays = [_decoded(one.column(name)) for one in union.read(piece, Request([name]))]
        sums.append(of_bytes(*_canonical(pa.concat_arrays(arrays))).encode())
    return of_bytes(*sums)


def _decoded(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array.type, arrow.CompactType) else arrow.decoded(array)


def _canonical(array: pa.Array) -> Iterator[bytes | Array]:
    """Bytes that depend on the values alone: not on encodings, nor on what lies under nulls."""
    array = arrow.decoded(array)
    if (present := arrow.validity(array)) is not None:
        yield present
        array = array.drop_null()
    kind = array.type
    if types.is_struct(kind):
        for field in array.flatten():
            yield from _canonical(field)
    elif arrow.is_variable_list(kind) or types.is_fixed_size_list(kind):
        yield arrow.numbers(array.value_lengths())
        yield from _canonical(array.flatten())
    elif arrow.is_text(kind) or types.is_decimal(kind):
        offsets, data = arrow.text_buffers(array if arrow.is_text(kind) else array.cast("string"))
        yield from (offsets - offsets[0], data[offsets[0] : offsets[-1]])
    else:
        yield arrow.numbers(array) if arrow.is_number(kind) else repr(array.to_pylist()).encode()
