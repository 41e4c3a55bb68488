"""Packing and reading one table across `torch.distributed` ranks."""

from rowlane._torch.tensors import require_torch as _require_torch

_require_torch("rowlane.distributed")

from rowlane.distributed._pack import pack  # noqa: E402

__all__ = ["pack"]
