"""The types of what callers pass and get. Naming torch's here does not import it."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor"
TorchDevice: TypeAlias = "torch.device"
TorchType: TypeAlias = "torch.dtype"

ArrayOrTensor: TypeAlias = "NDArray[np.generic] | torch.Tensor"
Like = TypeVar("Like", "NDArray[np.generic]", "torch.Tensor")
"""For a result that is an array if an argument is, and otherwise a tensor."""
Memory: TypeAlias = "ArrayOrTensor | bytes | bytearray | memoryview | mmap.mmap"
Device: TypeAlias = "str | int | torch.device"
Indices: TypeAlias = "Sequence[int] | NDArray[np.integer] | torch.Tensor"
PathName: TypeAlias = str | os.PathLike[str]
