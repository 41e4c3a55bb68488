"""Walks a segment's encodings from the root, handing each its type and length."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._decode.columns import Numbers, Planned
from rowlane._decode.plan import DamagedError, DecodePlan
from rowlane._formats.vortex.kinds import FLAG, VortexType, integer_ptype
from rowlane._formats.vortex.segment import EncodingNode, SerializedArray
from rowlane._formats.vortex.wire import Allowance, Message, UnsupportedError

if TYPE_CHECKING:
    import vortex

# What a segment may expand to, beyond one value a row. Runs and constants make it large for real.
FREE_VALUES, VALUES_A_BYTE = 1 << 26, 1 << 10
MAX_OFFSET = 1 << 40

EncodingRule: TypeAlias = Callable[["TypedNode"], Planned]


class SegmentPlanner:
    """What the encodings of one segment share."""

    def __init__(self, segment: SerializedArray, rules: Mapping[str, EncodingRule]) -> None:
        self.segment, self.rules = segment, rules
        limit = FREE_VALUES + VALUES_A_BYTE * segment.data.size
        self.values = Allowance(limit, "a chunk expands beyond its limit of {limit:,} values")
        self.held_bytes = 0
        """About what the plans hold on to, besides the segment."""
        self.on_host: set[str] = set()
        """What decodes the encodings that our kernels do not, in words."""
        self.foreign_root: vortex.serde.SerializedArray | None = None
        self.has_decompressed = False

    def plan(self, node: EncodingNode, kind: VortexType, length: int) -> Planned:
        if node.id not in self.rules:
            raise UnsupportedError(node.id)
        return self.rules[node.id](TypedNode(self, node, kind, length))


class Patches(NamedTuple):
    rows: DecodePlan
    values: Planned
    start: int
    children: int
    """How many of the node's children they take up."""


class TypedNode(NamedTuple):
    """An encoding in its place: what a rule gets."""

    planner: SegmentPlanner
    stored: EncodingNode
    kind: VortexType
    length: int

    def fault(self, problem: str) -> DamagedError:
        return DamagedError(f"{self.stored.id} {problem}")

    def metadata(self) -> Message:
        return Message(self.stored.metadata())

    def dtype(self, letters: str = "biuf") -> np.dtype:
        """The type of the values, which must be of one of NumPy's kinds."""
        if (dtype := self.kind.dtype) is None or dtype.kind not in letters:
            raise self.fault(f"cannot hold {self.kind.arrow}")
        return dtype

    def expect(self, suits_the_type: bool) -> None:
        if not suits_the_type:
            raise self.fault(f"cannot hold {self.kind.arrow}")

    def offset(self, value: int) -> int:
        if value > MAX_OFFSET:
            raise self.fault(f"starts at row {value}")
        return value

    def buffer(self) -> pa.Buffer:
        if len(buffers := self.stored.buffers()) != 1:
            raise self.fault(f"has {len(buffers)} buffers in place of one")
        return buffers[0]

    def child(
        self, number: int, kind: VortexType | None = None, length: int | None = None
    ) -> Planned:
        """With this node's type and length, unless others are given."""
        if length is not None:
            self.planner.values.spend(length)
        length = self.length if length is None else length
        return self.planner.plan(self.stored.child(number), kind or self.kind, length)

    def table(self, number: int, kind: VortexType | None, length: int) -> Planned:
        """A child that is decoded whole, and kept."""
        self.planner.held_bytes += 8 * length
        return self.child(number, kind, length)

    def operand(
        self, number: int, kind: VortexType | None = None, length: int | None = None
    ) -> Numbers:
        return as_numbers(self.child(number, kind, length))

    def valid(self, number: int) -> DecodePlan | None:
        """The validity, which is the last child if there are more than `number`."""
        if self.stored.child_count == number:
            return None
        if self.stored.child_count != number + 1:
            raise self.fault(f"has {self.stored.child_count} children")
        return self.operand(number, FLAG).values

    def valid_flags(self, number: int) -> Numbers | None:
        valid = self.valid(number)
        return None if valid is None else Numbers(FLAG.arrow, np.dtype(bool), valid)

    def patches(
        self, described: bytes, first: int, kind: VortexType | None = None
    ) -> Patches | None:
        """Those that a field of the metadata describes, in the children from `first` on."""
        if not described:
            return None
        message = Message(described)
        rows = as_numbers(self.table(first, integer_ptype(message[3]), message[1])).values
        values = self.table(first + 1, kind, message[1])
        # A third child says where each block's patches begin. A search finds that as fast.
        return Patches(rows, values, self.offset(message[2]), 2 + (5 in message.numbers))

    def numbers(self, values: DecodePlan, valid: DecodePlan | None = None) -> Numbers:
        return Numbers(self.kind.arrow, self.dtype(), values, valid)


def as_numbers(planned: Planned) -> Numbers:
    if not isinstance(planned, Numbers):
        raise UnsupportedError("numbers in chunks within an encoding")
    return planned
