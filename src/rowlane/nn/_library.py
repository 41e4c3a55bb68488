"""Registers the operators under `torch.ops.rowlane`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rowlane._errors import ArgumentTypeError

# Not `custom_op` and `register_autograd`, whose wrappers cost more than a small operator does.
_library = torch.library.Library("rowlane", "DEF")
INDEX_TYPES = torch.int32, torch.int64
Formula = Callable[..., dict[int, Tensor]]


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function the kernel of an operator of its name. `fake` gives only the shape."""

    def register(kernel: Callable[..., Any]) -> Any:
        name = kernel.__name__
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        for device in "CPU", "CUDA":
            _library.impl(name, kernel, device)
        torch.library.register_fake(f"rowlane::{name}", fake, lib=_library)
        return getattr(torch.ops.rowlane, name).default

    return register


def backward_of(target: Any) -> Callable[[Formula], Formula]:
    """Registers `formula(ctx, gradient, *inputs)`, which gives a dict from positions to gradients.

    A first input is kept only if a later one needs a gradient, and is otherwise None. Its shape is
    `ctx.shape`. So a table may change between the passes, as with torch's own operators.
    """

    def run(*inputs: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return target(*inputs)

    def forward(ctx: Any, first: Tensor, *rest: Any) -> Tensor:
        tensors = [one if isinstance(one, Tensor) else None for one in rest]
        ctx.save_for_backward(first if any(ctx.needs_input_grad[1:]) else None, *tensors)
        ctx.others = [None, *[None if isinstance(one, Tensor) else one for one in rest]]
        ctx.shape = first.shape
        return run(first, *rest)

    def register(formula: Formula) -> Formula:
        def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
            saved = zip(ctx.saved_tensors, ctx.others, strict=True)
            inputs = [other if tensor is None else tensor for tensor, other in saved]
            return tuple(map(formula(ctx, gradient, *inputs).get, range(len(inputs))))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        name = re.sub("[:_]", "", target.name().title())  # as in `grad_fn=<RowlaneBagBackward>`
        function: Any = type(name, (torch.autograd.Function,), methods)

        def record(*inputs: Any) -> Tensor:
            is_needed = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
            return function.apply(*inputs) if is_needed else run(*inputs)

        _library.impl(target, record, "Autograd")
        return formula

    return register


def keep_coalesced(ctx: Any, gradient: Any) -> Any:
    """Autograd forgets that a sparse gradient is coalesced, unless it is shared and gets cloned."""
    if not gradient.requires_grad:  # that one is cloned anyway, and would make a cycle
        ctx.shared = gradient
    return gradient


def check_integers(name: str, tensor: Any) -> None:
    if tensor.dtype not in INDEX_TYPES:
        raise ArgumentTypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
