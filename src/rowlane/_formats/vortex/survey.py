"""How a column is encoded, and what decodes it, from a sample of its chunks."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from rowlane._formats.vortex.layout import StoredChunk
from rowlane._formats.vortex.load import RULES, plan_chunk
from rowlane._formats.vortex.planner import SegmentPlanner
from rowlane._formats.vortex.reader import VortexReader
from rowlane._formats.vortex.segment import SerializedArray
from rowlane._formats.vortex.wire import UnsupportedError

SAMPLED_FILES, SAMPLED_CHUNKS = 4, 16

Item = TypeVar("Item")


class Encoding(NamedTuple):
    tree: str
    decoder: str


def survey(readers: Sequence[VortexReader], column: str) -> collections.Counter[Encoding]:
    """How many of the sampled chunks have each encoding."""
    holders = [one for one in readers if one.part_rows and column in one.footer.names]
    found: collections.Counter[Encoding] = collections.Counter()
    for reader in _spread(holders, SAMPLED_FILES):
        with reader.file.reading(column):
            found.update(_encodings(reader, column))
    return found


def _spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: -(-len(items) // most) or 1]


def _encodings(reader: VortexReader, column: str) -> Iterator[Encoding]:
    try:
        chunks = reader.layouts.parse(column).touched(range(reader.footer.rows))
    except UnsupportedError as error:
        yield Encoding("", f"vortex-data, for {error}")
        return
    with reader.file.ranges() as ranges:

        @functools.cache
        def described(chunk: StoredChunk) -> tuple[str, frozenset[str]]:
            segment = SerializedArray(ranges.buffer_at(*chunk.segment), reader.footer.encoding_ids)
            planner = SegmentPlanner(segment, RULES)
            try:
                plan_chunk(chunk, planner)
            except UnsupportedError as error:
                planner.on_host = {f"vortex-data, for {error}"}
            tree = str(SerializedArray(segment.data, segment.ids).root())
            if chunk.dictionary is None:
                return tree, frozenset(planner.on_host)
            values, on_host = described(chunk.dictionary)
            return f"shared_dict({tree}, {values})", on_host | planner.on_host

        for chunk in _spread(chunks, SAMPLED_CHUNKS):
            tree, on_host = described(chunk)
            yield Encoding(tree, "; ".join(sorted(on_host)) or "fused")
