"""Registers the operators under `torch.ops.rowlane`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

import torch
from torch import Tensor

from rowlane._errors import ArgumentTypeError
from rowlane._system.no_memory import if_no_memory
from rowlane._torch import private

if TYPE_CHECKING:
    from torch._ops import OpOverload

Kernel = TypeVar("Kernel", bound=Callable[..., Tensor])
Gradients = dict[int, Tensor]
"""By the positions of an operator's inputs."""
Formula = Callable[..., Gradients]

INDEX_TYPES = torch.int32, torch.int64

_library = torch.library.Library("rowlane", "DEF")


class Context(Protocol):
    """What autograd keeps from an operator's forward pass."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...]
    other_inputs: list[object]
    shape: torch.Size
    """That of the first input."""
    shared_gradient: Tensor

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def operator(schema: str, fake: Callable[..., Tensor]) -> Callable[[Kernel], Kernel]:
    """Makes a function the kernel of an operator of its name. `fake` gives only the shape."""

    def register(kernel: Kernel) -> Kernel:
        name, worded = kernel.__name__, if_no_memory("Pass fewer indices at a time.")(kernel)
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        for device in "CPU", "CUDA":
            _library.impl(name, worded, device)
        torch.library.register_fake(f"rowlane::{name}", fake, lib=_library)
        return getattr(torch.ops.rowlane, name).default

    return register


def backward_of(target: Callable[..., Tensor]) -> Callable[[Formula], Formula]:
    """Registers `formula(ctx, gradient, *inputs)` as the backward pass of an operator.

    A first input is kept only if a later one needs a gradient, and is otherwise None. So a table
    may change between the passes, as with torch's own operators.
    """

    def register(formula: Formula) -> Formula:
        def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
            saved = zip(ctx.saved_tensors, ctx.other_inputs, strict=True)
            inputs = [other if tensor is None else tensor for tensor, other in saved]
            gradients = formula(ctx, gradient, *inputs)
            return tuple(map(gradients.get, range(len(inputs))))

        _register_autograd(cast("OpOverload", target), backward)
        return formula

    return register


def _save(ctx: Context, inputs: Sequence[Tensor], output: Tensor | None = None) -> None:
    first, *rest = inputs
    tensors = [one if isinstance(one, Tensor) else None for one in rest]
    ctx.save_for_backward(first if any(ctx.needs_input_grad[1:]) else None, *tensors)
    ctx.other_inputs = [None, *[None if isinstance(one, Tensor) else one for one in rest]]
    ctx.shape = first.shape


def _register_autograd(target: OpOverload, backward: Callable[..., object]) -> None:
    """As torch's `register_autograd`, whose wrappers cost more than a small operator does."""
    if (below_autograd := private.below_autograd) is None:
        torch.library.register_autograd(target, backward, setup_context=_save, lib=_library)
        return

    def run(*inputs: Tensor) -> Tensor:
        with below_autograd():
            return target(*inputs)

    def forward(ctx: Context, *inputs: Tensor) -> Tensor:
        _save(ctx, inputs)
        return run(*inputs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = re.sub("[:_]", "", target.name().title())  # as in `grad_fn=<RowlaneBagBackward>`
    apply = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def record(*inputs: Tensor) -> Tensor:
        for one in inputs if torch.is_grad_enabled() else ():
            if getattr(one, "requires_grad", False):
                return apply(*inputs)
        return run(*inputs)

    _library.impl(target, record, "Autograd")


def keep_coalesced(ctx: Context, gradient: Tensor) -> Tensor:
    """Autograd forgets that a sparse gradient is coalesced, unless it is shared and gets cloned."""
    if not gradient.requires_grad:  # that one is cloned anyway, and would make a cycle
        ctx.shared_gradient = gradient
    return gradient


def check_integers(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in INDEX_TYPES:
        raise ArgumentTypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
