"""An output whose fixed-size features are tensors on a GPU from the start."""

from __future__ import annotations

import numpy as np
import torch

from rowlane._errors import NoMemoryError
from rowlane._features.chunks import Encoded
from rowlane._features.kinds.base import Feature
from rowlane._features.output import Output, write_fixed
from rowlane._torch import tensors
from rowlane._torch.streams import as_bytes, staging
from rowlane._types import Tensor, TorchDevice
from rowlane.trace._device import device_span


def allocate(shape: tuple[int, ...], dtype: str, device: TorchDevice) -> Tensor:
    try:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    except torch.OutOfMemoryError as error:
        raise NoMemoryError(
            f"{device} has no memory for {dtype} values of shape {shape}. Take them in batches."
        ) from error


class DeviceOutput(Output):
    """It is allocated, and written, on whichever stream is current."""

    def _place(self, name: str, given: Tensor, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if tensors.is_tensor(given) and given.device == self._device and given.is_contiguous():
            self._in_place.add(name)
            return given
        return allocate(shape, dtype, self._device)

    def _write_fixed(self, feature: Feature, rows: Tensor, encoded: Encoded) -> None:
        staged = staging(-(-rows.nbytes // 8), self._device)
        dtype = tensors.storage_dtype(str(feature.dtype))
        write_fixed(feature, np.ndarray(rows.shape, dtype, staged.numpy()), encoded)
        with device_span("copy", self._device, {"bytes": rows.nbytes}):
            as_bytes(rows).copy_(as_bytes(staged)[: rows.nbytes], non_blocking=True)
