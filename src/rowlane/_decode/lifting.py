"""A kernel's plans as Python's, for what adds steps to them or sends them to a GPU."""

from __future__ import annotations

import ctypes
import struct

from rowlane._decode.cpu_plan import Plan
from rowlane._decode.plan import DecodePlan, DecodeStep, Extent

_FIELDS = struct.Struct(f"{list(Plan.__annotations__).index('steps')}q")


class Lifter:
    """A plan that several share stays one, so it is decoded or sent only once."""

    def __init__(self, memory: object) -> None:
        """`memory` keeps alive all that the plans point to."""
        self.memory = memory
        self._known: dict[int, DecodePlan] = {}

    def __call__(self, made: Plan) -> DecodePlan:
        return self._at(made.address)

    def maybe(self, made: Plan) -> DecodePlan | None:
        return self._at(made.address) if made else None

    def _at(self, address: int) -> DecodePlan:
        if address not in self._known:
            fields = _FIELDS.unpack(ctypes.string_at(address, _FIELDS.size))
            *numbers, data, keys, table, before, top, length, registers = fields
            step = DecodeStep._make(
                (
                    *numbers,
                    Extent(data, self.memory) if data else None,
                    self._at(keys) if keys else None,
                    self._at(table) if table else None,
                )
            )
            earlier = [one for part in (before, top) if part for one in self._at(part).steps]
            self._known[address] = DecodePlan(length, (*earlier, step), registers)
        return self._known[address]
