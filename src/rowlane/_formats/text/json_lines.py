"""JSON Lines: pyarrow parses a block, or Python where pyarrow would refuse or round a value."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import types

from rowlane._formats.source_file import SourceFile
from rowlane._formats.text import cells, stream
from rowlane._formats.text.cells import EXACT_INTEGERS, Column, Rules
from rowlane._formats.text.evidence import Evidence, Example
from rowlane._formats.text.pieces import Header, Piece, Work
from rowlane._formats.text.stream import Block, RowError, Text
from rowlane.trace._spans import stage

_FIRST_LOOK_BYTES = 1 << 15
_IS_OLD_PYARROW, _SAFE_DEPTH = int(pa.__version__.partition(".")[0]) < 27, 500
_NULL_LINE = re.compile(rb"[\n\r][ \t]*null")
_ONE_A_LINE = "JSON Lines has one object on each line."


def work(file: SourceFile) -> Iterator[Header | Work]:
    with contextlib.ExitStack() as stack:
        text = Text(file, None, stack)
        yield Header([], [], None)
        if bytes(text.peek(_FIRST_LOOK_BYTES)).lstrip().startswith(b"["):
            raise RowError(1, f"begins an array. {_ONE_A_LINE} `jq -c '.[]'` converts it.")
        for block in text.blocks(stream.BLOCK_BYTES, lambda some: stream.last_line_end(some.data)):
            yield Work(functools.partial(_piece, block), text.stored_bytes_read)


def _piece(block: Block) -> Piece:
    with stage("parse"):
        block.check_utf8("Convert the file to it, as JSON requires.")
        try:
            table = _parse_quickly(block.data)
            rows, pairs = len(table), zip(table.column_names, table.columns, strict=True)
            columns = {name: _examined(column.combine_chunks()) for name, column in pairs}
        except ValueError:
            objects = list(_objects(block))
            names = dict.fromkeys(itertools.chain.from_iterable(objects))
            rows = len(objects)
            columns = {name: _column([one.get(name) for one in objects]) for name in names}
    return Piece(rows, columns)


def _examined(array: pa.Array) -> Column:
    if array.null_count == len(array):
        return Column(Evidence())
    if array.type == pa.string():
        return cells.examine(array, Rules())
    example = Example("", cells.first_row(array))
    return Column(Evidence(array.type, frozenset(), example=example), values=array)


def _parse_quickly(data: memoryview) -> pa.Table:
    """pyarrow makes times of strings, unless it has a schema. The first lines mostly give that."""
    head = data[:_FIRST_LOOK_BYTES]
    if not bytes(head).lstrip().startswith(b"{"):
        raise ValueError("older releases of pyarrow crash on a null before the first object")
    if _IS_OLD_PYARROW and (_NULL_LINE.search(data) or _bracket_depth(data) > _SAFE_DEPTH):
        raise ValueError("they also take a null for a row, and crash on deep nesting")
    table = None
    with contextlib.suppress(ValueError):
        seen = _read(head[: stream.last_line_end(head)]).schema
        table = _read(data, plain if (plain := _without_times(seen)) != seen else None)
    table = _read(data) if table is None else table
    if (plain := _without_times(table.schema)) != table.schema:
        table = _read(data, plain)
    table.validate(full=True)
    if not table.num_columns or any(_may_be_rounded(one.combine_chunks()) for one in table.columns):
        raise ValueError("only Python can tell")
    return table


def _bracket_depth(data: memoryview) -> int:
    """With those in strings, which at worst leave a block to Python."""
    codes = np.frombuffer(data, np.uint8) | 0x20  # makes braces of square brackets
    brackets = codes[(codes == ord("{")) | (codes == ord("}"))]
    depths = np.where(brackets == ord("{"), 1, -1).cumsum()
    return int((depths - np.minimum.accumulate(depths)).max(initial=0))


def _read(data: memoryview, schema: pa.Schema | None = None) -> pa.Table:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 64)
    parse = pyarrow.json.ParseOptions(explicit_schema=schema)
    return pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(data)), options, parse)


def _without_times(schema: pa.Schema) -> pa.Schema:
    def plain(kind: pa.DataType) -> pa.DataType:
        if types.is_struct(kind):
            return pa.struct([field.with_type(plain(field.type)) for field in kind])
        if types.is_list(kind):
            return pa.list_(plain(kind.value_type))
        return pa.string() if types.is_timestamp(kind) else kind

    return pa.schema(plain(pa.struct(schema)))


def _may_be_rounded(array: pa.Array) -> bool:
    """pyarrow makes floats of integers that are too long, or are among floats."""
    if types.is_struct(array.type):
        return any(map(_may_be_rounded, array.flatten()))
    if types.is_list(array.type):
        return _may_be_rounded(array.flatten())
    if not types.is_floating(array.type):
        return False
    return (pc.max(pc.abs(array)).as_py() or 0) >= EXACT_INTEGERS


def _objects(block: Block) -> Iterator[dict[str, object]]:
    decoder = json.JSONDecoder(object_pairs_hook=_unique)
    for number, line in enumerate(bytes(block.data).splitlines(), block.line):
        if text := line.decode().strip().removeprefix("\ufeff"):
            try:
                found = decoder.decode(text)
                if "\\ud" in text.lower():
                    json.dumps(found, ensure_ascii=False).encode()
            except UnicodeError:
                raise RowError(number, "has half of a \\u pair, which is no character.") from None
            except RecursionError:
                raise RowError(number, "is nested too deeply.") from None
            except ValueError as error:
                reason = getattr(error, "msg", error)
                problem = f"is no JSON ({reason}): {text[:80]!r}. {_ONE_A_LINE}"
                raise RowError(number, problem) from None
            if not isinstance(found, dict):
                raise RowError(number, f"is no object: {text[:80]!r}. {_ONE_A_LINE}")
            yield found


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return found


def _column(values: list[object]) -> Column:
    try:
        array = _array(values)
    except ValueError:
        example = Example("", cells.first_failure(_array, values))
        return Column(Evidence(None, frozenset(), example=example))
    if array.type != pa.string() or all(isinstance(one, str | None) for one in values):
        return _examined(array)
    strings = (row for row, value in enumerate(values) if isinstance(value, str))
    if (row := next(strings, None)) is None:
        row = int(pc.index(lengths := pc.binary_length(array), pc.max(lengths)).as_py())
    example = cells.example_at(array, row)
    return Column(Evidence(array.type, frozenset(), example=example, is_mixed=True), cells=array)


def _array(values: list[object]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    are_null = pa.array([value is None for value in values], pa.bool_())
    if kinds == {dict}:
        objects = [one if isinstance(one, dict) else {} for one in values]
        if not (names := list(dict.fromkeys(itertools.chain.from_iterable(objects)))):
            return pa.array(values, pa.struct([]))
        members = [_array([one.get(name) for one in objects]) for name in names]
        return pa.StructArray.from_arrays(members, names, mask=are_null)
    if kinds == {list}:
        lists = [one if isinstance(one, list) else [] for one in values]
        offsets = pa.array([0, *itertools.accumulate(map(len, lists))], pa.int32())
        items = _array(list(itertools.chain.from_iterable(lists)))
        return pa.ListArray.from_arrays(offsets, items, mask=are_null)
    if kinds & {dict, list}:
        raise ValueError("no type holds them")
    if len(kinds) < 2 or kinds == {int, float}:
        with contextlib.suppress(OverflowError, pa.ArrowInvalid):  # an integer is too long
            return pa.array(values, pa.float64() if float in kinds else None)
    return pa.array(map(_as_text, values), pa.string(), size=len(values))


def _as_text(value: object) -> str | None:
    """As a cast spells it, which is how the numbers of other blocks become text."""
    if isinstance(value, float):
        return pa.scalar(value).cast(pa.string()).as_py()
    return value if isinstance(value, str | None) else json.dumps(value)
