"""Where feature values end up: new arrays, the caller's `out`, or a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rowlane._errors import ArgumentError, ArgumentTypeError, unknown_name
from rowlane._features import bfloat16, cpu
from rowlane._features.chunks import Encoded
from rowlane._features.kinds.base import Feature
from rowlane._features.padding import Padding
from rowlane._features.ragged import Ragged, as_matrix, offsets_of
from rowlane._features.strings import ARROW_TYPES, to_arrow
from rowlane._system.memory import Array, address, bits
from rowlane._system.recycling import pooled
from rowlane._torch import tensors
from rowlane._types import ArrayOrTensor, Tensor, TorchDevice

Batch: TypeAlias = dict[str, Any]
"""Arrays, tensors, `Ragged` and Arrow's strings, depending on the features and the device."""
Outputs: TypeAlias = Mapping[str, "ArrayOrTensor | Ragged | None"]


def deliver(
    values: Array | Ragged, dtype: str, device: TorchDevice | None
) -> ArrayOrTensor | Ragged:
    if isinstance(values, Ragged):
        return Ragged(
            deliver(values.values, dtype, device), deliver(values.offsets, "int64", device)
        )
    if device is None:
        return bfloat16.as_numbers(values, dtype)
    return values if dtype in ARROW_TYPES else tensors.to_device(values, dtype, device)


def are_arrays(out: Outputs | None) -> bool:
    """Whether all the places that a caller gave are NumPy's."""
    if not isinstance(out, Mapping):
        return out is None
    return all(isinstance(one, np.ndarray | None) for one in out.values())


def show_matrices(batch: Batch, paddings: Mapping[str, Padding]) -> Batch:
    """Gives padded lists their shape, in place."""
    for name, padding in paddings.items():
        batch[name] = as_matrix(batch[name], padding)
    return batch


def slice_rows(values: Array | Ragged, start: int, stop: int) -> Array | Ragged:
    if not isinstance(values, Ragged):
        return values[start:stop]
    offsets = values.offsets[start : stop + 1]
    return Ragged(values.values[offsets[0] : offsets[-1]], offsets - offsets[0])


class Output:
    """The result of one read or take. Fixed-size features are written straight into `arrays`."""

    def __init__(
        self,
        features: Mapping[str, Feature],
        rows: int,
        out: Outputs | None,
        device: TorchDevice | None,
    ) -> None:
        self._features, self._device = features, device
        self._given = _checked(features, rows, out)
        self.arrays: dict[str, Array | Tensor] = {}
        self._in_place: set[str] = set()
        self._lists: dict[str, dict[int, Encoded]] = {}
        for name, feature in features.items():
            if feature.is_ragged:
                self._lists[name] = {}
            else:
                shape, given = (rows, *(feature.shape or ())), self._given.get(name)
                self.arrays[name] = self._place(name, given, str(feature.dtype), shape)

    def _place(self, name: str, given: Tensor, dtype: str, shape: tuple[int, ...]) -> ArrayOrTensor:
        """The caller's own memory, if a kernel can write there."""
        view, stored = None if given is None else _on_host(given), tensors.storage_dtype(dtype)
        if (
            view is None
            or view.dtype != stored
            or not (view.flags.c_contiguous and view.flags.aligned)
        ):
            return pooled(shape, stored)
        self._in_place.add(name)
        return view

    def write(self, name: str, start: int, encoded: Encoded) -> None:
        """Puts a chunk's values at row `start`. Chunks may come in any order, from any thread."""
        if encoded.lengths is not None:
            self._lists[name][start] = encoded
        else:
            rows = self.arrays[name][start : start + len(encoded.columns[0])]
            self._write_fixed(self._features[name], rows, encoded)

    def _write_fixed(self, feature: Feature, rows: Array, encoded: Encoded) -> None:
        write_fixed(feature, rows, encoded)

    def collected(self) -> Batch:
        """The values where they were written, for a caller that delivers them itself."""
        return {
            name: self.arrays[name] if name in self.arrays else self._joined(name)
            for name in self._features
        }

    def finish(self, lists: Mapping[str, Ragged | pa.Array] | None = None) -> Batch:
        """The batch for the caller. `lists` stands in for ragged features that were not written."""
        batch = {}
        for name, feature in self._features.items():
            dtype, given = str(feature.dtype), self._given.get(name)
            values: Array | Ragged
            if name in self.arrays:
                values = self.arrays[name]
            else:
                values = lists[name] if lists else self._joined(name)
            if given is None:
                batch[name] = deliver(values, dtype, self._device)
            else:
                batch[name] = _fill(name, given, None if name in self._in_place else values, dtype)
        return batch

    def _joined(self, name: str) -> Ragged | pa.Array:
        feature = self._features[name]
        chunks = [encoded for _, encoded in sorted(self._lists[name].items())]
        no_items = np.empty((0, *(feature.shape or ())), tensors.storage_dtype(str(feature.dtype)))
        values = np.concatenate([no_items, *(chunk.columns[0] for chunk in chunks)])
        lengths = [
            np.empty(0, np.int64),
            *(one.lengths for one in chunks if one.lengths is not None),
        ]
        lists = Ragged(values, offsets_of(np.concatenate(lengths)))
        if feature.dtype not in ARROW_TYPES:
            return lists
        present = [
            np.ones(len(own), bool) if chunk.present is None else chunk.present
            for chunk, own in zip(chunks, lengths[1:], strict=True)
        ]
        return to_arrow(
            ARROW_TYPES[feature.dtype], lists, np.concatenate([np.ones(0, bool), *present])
        )


def filled(
    features: Mapping[str, Feature],
    rows: int,
    out: Outputs | None,
    make: Callable[[], Batch],
) -> Batch:
    """The batch that `make` gives, with its values copied to wherever `out` has a place."""
    given, batch = _checked(features, rows, out), make()
    for name, place in given.items():
        batch[name] = _fill(name, place, batch[name], str(features[name].dtype))
    return batch


def write_fixed(feature: Feature, rows: Array, encoded: Encoded) -> None:
    if feature.is_stacked:
        cpu.interleave(np.array([address(column) for column in encoded.columns]), bits(rows))
    else:
        rows[...] = encoded.columns[0]


def _on_host(given: Tensor) -> Array | None:
    if not tensors.is_tensor(given):
        return np.asarray(given)
    return tensors.host_view(given) if given.device.type == "cpu" else None


def _checked(features: Mapping[str, Feature], rows: int, out: Outputs | None) -> Batch:
    if not isinstance(out, Mapping | None):
        raise ArgumentTypeError("out must be a dict from feature names to arrays or tensors")
    for name in out or {}:
        if name not in features:
            raise unknown_name("feature", name, features)
    places = {name: given for name, given in (out or {}).items() if given is not None}
    for name, given in places.items():
        dtype, shape = str(features[name].dtype), features[name].shape or ()
        if dtype in ARROW_TYPES:
            raise ArgumentError(f"{name!r} comes as a new Arrow array. Leave it out of out.")
        if not features[name].is_ragged:
            _check(name, given, dtype, (rows, *shape))
        elif isinstance(given, Ragged):
            _check(name, given.values, dtype, (len(given.values), *shape))
            _check(name, given.offsets, "int64", (rows + 1,))
        else:
            raise ArgumentTypeError(f"out[{name!r}] must be an rl.Ragged")
    return places


def _check(name: str, given: Tensor, dtype: str, shape: tuple[int, ...]) -> None:
    """Validates one of the caller's buffers."""
    if not (isinstance(given, np.ndarray) or tensors.is_tensor(given)):
        raise ArgumentTypeError(f"out[{name!r}] must be an array or a tensor, not {type(given)}")
    given_dtype, is_tensor = str(given.dtype).removeprefix("torch."), tensors.is_tensor(given)
    dtype = "float32" if dtype == tensors.BFLOAT16 and not is_tensor else dtype
    if (given_dtype, tuple(given.shape)) != (dtype, shape):
        raise ArgumentError(
            f"out[{name!r}] must be {dtype} of shape {shape}, "
            f"not {given_dtype} of shape {tuple(given.shape)}"
        )
    if is_tensor and given.requires_grad:
        raise ArgumentError(f"out[{name!r}] requires a gradient. Pass its detach().")
    strides = given.stride() if is_tensor else given.strides
    repeats = any(stride == 0 and size > 1 for stride, size in zip(strides, shape, strict=True))
    if not (is_tensor or given.flags.writeable) or (repeats and 0 not in shape):
        raise ArgumentError(f"out[{name!r}] is read-only, or repeats its memory")


def _fill(name: str, given: Tensor | Ragged, values: Tensor, dtype: str) -> Tensor:
    """Completes one of the caller's buffers. No `values` means that it was written in place."""
    if isinstance(given, Ragged):
        return _fill_ragged(name, given, values, dtype)
    if not tensors.is_tensor(given):
        if values is not None:
            given[...] = bfloat16.as_numbers(tensors.on_host(values), dtype)
    elif values is None:
        tensors.mark_written(given)
    else:
        given.copy_(tensors.to_device(values, dtype, given.device))
    return given


def _fill_ragged(name: str, given: Ragged, values: Ragged, dtype: str) -> Ragged:
    count = len(values.values)
    if count > len(given.values):
        raise ArgumentError(
            f"out[{name!r}] has room for {len(given.values)} items, but these rows have {count}"
        )
    return Ragged(
        _fill(name, given.values[:count], values.values, dtype),
        _fill(name, given.offsets, values.offsets, "int64"),
    )
