"""`index`, `Embedding` and `EmbeddingBag`: which calls are ours, and which go to torch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from rowlane._errors import ArgumentError, ArgumentTypeError, whole_number
from rowlane._features.ragged import Ragged
from rowlane._index.operands import FLOATS, NO_PADDING, as_indices
from rowlane._torch.gpu import runs_triton
from rowlane.nn import _bags, _indexing
from rowlane.nn._library import check_integers

_FLOATS = tuple(getattr(torch, name) for name in FLOATS)


def index(x: Tensor, indices: Any, *, dim: int = 0) -> Tensor:
    """`x[indices]`, or `x[:, indices]` for `dim=1`, and so on, with `scatter_add` as its backward.

    `indices` are integers of any shape, and negative ones count from the end.
    """
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"x must be a tensor, not {type(x).__name__}. Use rl.gather.")
    if x.ndim == 0:
        raise ArgumentError("x must have at least one dimension")
    dim = whole_number("dim", dim, -x.ndim, x.ndim - 1) % x.ndim
    if not isinstance(indices, Tensor):
        indices = torch.from_numpy(np.array(as_indices(indices, x.shape[dim])))
    check_integers("indices", indices)
    if x.is_cuda and indices.is_cpu:
        indices = indices.to(x.device)
    if _are_ours(x, indices) and (x.dtype in _FLOATS or not x.requires_grad):
        return _indexing.index(x, indices, dim)
    return x[(*[slice(None)] * dim, indices)]


class Embedding(torch.nn.Embedding):  # type: ignore[misc]
    """`torch.nn.Embedding`, whose gradient is `scatter_add`'s, and is coalesced if it is sparse."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if self.scale_grad_by_freq or not (_are_ours(weight, input) and _is_usual(self, weight)):
            return super().forward(input)
        return _indexing.embedding(weight, input, _padding(self), self.sparse)


class EmbeddingBag(torch.nn.EmbeddingBag):  # type: ignore[misc]
    """`torch.nn.EmbeddingBag`, fused in both passes, which also takes an `rl.Ragged` as its input.

    Its gradient is the same on any number of threads, and is coalesced if it is sparse.
    """

    def forward(
        self,
        input: Tensor | Ragged,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | Ragged | None = None,
    ) -> Tensor:
        table, weights, has_last = self.weight, per_sample_weights, self.include_last_offset
        if isinstance(input, Ragged):
            if offsets is not None:
                raise ArgumentError("a Ragged has its own offsets, so pass no others")
            input, offsets, has_last = _ids(input.values), torch.as_tensor(input.offsets), True
        if isinstance(weights, Ragged):
            weights = _weights_of(weights, offsets if has_last else None)
        given = [one for one in (input, offsets, weights) if one is not None]
        if not (
            _are_ours(table, *given) and _is_usual(self, table) and self.mode in ("sum", "mean")
        ):
            return functional.embedding_bag(
                input,
                table,
                offsets,
                self.max_norm,
                self.norm_type,
                self.scale_grad_by_freq,
                self.mode,
                self.sparse,
                weights,
                has_last,
                self.padding_idx,
            )
        bounds = _bounds(input, offsets, has_last)
        if weights is not None:
            weights = _checked_weights(weights, input, table, self.mode).reshape(-1)
        bags = input.reshape(-1), bounds, weights, _padding(self), self.mode == "mean"
        return _bags.bag(table, *bags, self.sparse, self.scale_grad_by_freq)


def _are_ours(*tensors: Any) -> bool:
    """Whether they are ordinary tensors of one device, outside `torch.func` and forward mode."""
    first = tensors[0]
    if not ((is_cpu := first.is_cpu) or (first.is_cuda and _has_gpu_kernels())):
        return False
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return False
        if not (tensor.is_cpu if is_cpu else tensor.device == first.device):
            return False
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return False
    return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def _has_gpu_kernels() -> bool:
    return runs_triton(torch.device("cuda"))


# What `torch.compiler.assume_constant_result` does, without the second that its import takes.
_has_gpu_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_usual(module: Any, table: Tensor) -> bool:
    return module.max_norm is None and table.dtype in _FLOATS and table.ndim == 2


def _padding(module: Any) -> int:
    return NO_PADDING if module.padding_idx is None else module.padding_idx % module.num_embeddings


def _ids(values: Any) -> Tensor:
    """A ragged column keeps its type, which may be narrower than torch's indices."""
    ids = torch.as_tensor(values)
    narrow = torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32
    return ids.long() if ids.dtype in narrow else ids


def _weights_of(weights: Ragged, bounds: Tensor | None) -> Tensor:
    own = torch.as_tensor(weights.offsets)
    # Comparing values would break a compiled graph, or synchronise a GPU.
    can_compare = own.is_cpu and not torch.compiler.is_compiling()
    if bounds is None or (can_compare and not torch.equal(own, bounds)):
        raise ArgumentError("ragged per_sample_weights must have the same offsets as the input")
    return torch.as_tensor(weights.values)


def _bounds(indices: Tensor, offsets: Tensor | None, has_last: bool) -> Tensor:
    """Where each bag starts, and where the last one ends."""
    if indices.ndim == 2:
        if offsets is not None:
            raise ArgumentError("each row of a 2-D input is a bag, so pass no offsets")
        return torch.arange(indices.shape[0] + 1, device=indices.device) * indices.shape[1]
    if indices.ndim != 1:
        raise ArgumentError(f"input must have one dimension or two, not {indices.ndim}")
    if offsets is None or offsets.ndim != 1:
        raise ArgumentError("a 1-D input needs 1-D offsets, which say where each bag starts")
    check_integers("offsets", offsets)
    if has_last:
        return offsets
    end = indices.shape[0] if offsets.shape[0] else 0
    return torch.cat([offsets, offsets.new_full((1,), end)])


def _checked_weights(weights: Tensor, indices: Tensor, table: Tensor, mode: str) -> Tensor:
    if mode != "sum":
        raise ArgumentError(f"per_sample_weights need mode='sum', not {mode!r}")
    if weights.shape != indices.shape:
        raise ArgumentError(
            f"per_sample_weights must have the input's shape, {tuple(indices.shape)}, "
            f"not {tuple(weights.shape)}"
        )
    if weights.dtype != table.dtype and not torch.is_autocast_enabled(table.device.type):
        raise ArgumentTypeError(f"per_sample_weights must be {table.dtype}, not {weights.dtype}")
    return weights.to(table.dtype)
