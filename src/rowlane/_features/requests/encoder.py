"""Encodes a request in the fastest way that takes it.

That is one native call; else the same call, once Python has made every value plain; else a table.
"""

from __future__ import annotations

from collections.abc import Mapping

from rowlane._errors import DataError
from rowlane._features.cast import cast
from rowlane._features.kinds.base import Feature, NoStepsError
from rowlane._features.output import Batch, deliver
from rowlane._features.ragged import Ragged
from rowlane._features.requests.inputs import Request, rows_of
from rowlane._features.requests.program import RequestProgram, can_run
from rowlane._features.requests.tables import encode_as_table
from rowlane._features.steps import HALF_FLOATS
from rowlane._torch.tensors import BFLOAT16, resolve_device


class Encoder:
    """It never changes, so threads can share it."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = features
        self._native = {name: one for name, one in features.items() if _has_steps(one)}
        self._others = {name: one for name, one in features.items() if name not in self._native}
        self._program = RequestProgram()
        for name, feature in self._native.items():
            self._program.add_feature(name, feature)
        self._call = self._program.end() if self._native else _nothing
        self._inputs = dict(enumerate(self._program.inputs))
        self._in_python = {n: one for n, one in self._inputs.items() if one.needs_python}
        # A value that Python has prepared gets a key that no request can have.
        self._private = tuple(object() for _ in self._inputs)
        self._keys = tuple(
            self._private[n] if one.needs_python else one.name for n, one in self._inputs.items()
        )
        self._unfinished = {
            name: one
            for name, one in self._native.items()
            if one.is_ragged or one.dtype in HALF_FLOATS
        }
        has_bfloat16 = any(one.dtype == BFLOAT16 for one in features.values())
        self._is_delivered = not (self._others or has_bfloat16)
        """Whether what `_on_host` gives needs neither ordering nor a device."""
        self._is_simple = not (self._in_python or self._unfinished or self._others)

    def encode(self, request: Request, device: object) -> Batch:
        if self._is_simple and device is None and (batch := self._call(self._keys, request)):
            return batch  # type: ignore[return-value]
        if device is None and self._is_delivered:
            return self._on_host(request)
        target, batch = resolve_device(device), self._on_host(request)
        return {
            name: deliver(batch[name], str(one.dtype), target)
            for name, one in self._features.items()
        }

    def _on_host(self, request: Request) -> Batch:
        rows, private = rows_of(request), self._private
        prepared: object = rows
        if self._in_python:
            prepared = [
                {**row} | {private[n]: one.plain(row, at) for n, one in self._in_python.items()}
                for at, row in enumerate(rows)
            ]
        if not isinstance(batch := self._call(self._keys, prepared), dict):
            plain = [
                {private[n]: one.plain(row, at) for n, one in self._inputs.items()}
                for at, row in enumerate(rows)
            ]
            batch = self._call(private, plain)
        if not (isinstance(batch, dict) and self._finish(batch)):
            return encode_as_table(self._features, rows)
        return batch | encode_as_table(self._others, rows) if self._others else batch

    def _finish(self, batch: dict[object, object]) -> bool:
        for name, feature in self._unfinished.items():
            if feature.dtype in HALF_FLOATS:
                try:
                    batch[name] = cast(batch[name], feature.dtype, name)  # type: ignore[arg-type]
                except DataError:
                    return False
            if feature.is_ragged:
                batch[name] = Ragged(batch[name], batch.pop((name,)))
        return True


def _nothing(keys: object, request: object) -> object:
    return {}


def _has_steps(feature: Feature) -> bool:
    try:
        if can_run():
            RequestProgram().add_feature("", feature)
    except NoStepsError:
        return False
    return can_run()
