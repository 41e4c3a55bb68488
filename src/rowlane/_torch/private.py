"""Every use of a private part of torch.

Each is tried once, when this module is first imported. Where it is gone or acts otherwise, the
plain function that is written here takes its place.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., object])
_Guard = Callable[[], AbstractContextManager[None]]


def _find(path: str, works: Callable[..., object]) -> Callable[..., object] | None:
    with contextlib.suppress(Exception), torch.inference_mode(False), torch.device("cpu"):
        if works(part := operator.attrgetter(path)(torch)):
            return part
    return None


def _unless_torch_has(path: str, works: Callable[..., object]) -> Callable[[Function], Function]:
    def choose(plain: Function) -> Function:
        return cast(Function, _find(path, works) or plain)

    return choose


def _counts_a_version(increment: Callable[[tuple[Tensor]], None]) -> bool:
    increment((probe := torch.empty(1),))
    return probe._version == 1


@_unless_torch_has("_C._increment_version", _counts_a_version)
def increment_version(tensors: tuple[Tensor], /) -> None:
    torch.autograd.graph.increment_version(tensors)


@_unless_torch_has("utils._pytree.tree_leaves", lambda leaves: leaves([{"a": (1,)}, 2]) == [1, 2])
def leaves(value: object, /) -> list[object]:
    """All that nested containers hold."""
    parts = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(parts, list | tuple):
        return [leaf for part in parts for leaf in leaves(part)]
    return [value]


@_unless_torch_has("_assert_async", lambda check: check(torch.tensor(True), "") is None)
def assert_on_device(condition: Tensor, message: str, /) -> None:
    """torch's neither waits for a GPU nor breaks a compiled graph."""
    if not condition:
        raise RuntimeError(message)


def _gives_dots(weight_gradients: Callable[..., Tensor]) -> bool:
    table, indices, zeros = torch.tensor([[2.0], [3.0]]), torch.tensor([1, 0]), torch.tensor([0, 0])
    return weight_gradients(table[:1], table, indices, zeros[:1], zeros, 0, 0).tolist() == [6, 0]


@_unless_torch_has("ops.aten._embedding_bag_per_sample_weights_backward", _gives_dots)
def bag_weight_gradients(
    gradient: Tensor, table: Tensor, ids: Tensor, _: Tensor, bags: Tensor, mode: int, padding: int
) -> Tensor:
    """torch's makes no row for each index. Neither checks its inputs."""
    return (table[ids] * gradient[bags]).sum(1).masked_fill(ids == padding, 0)


@_unless_torch_has("_C._current_autograd_node", lambda node: node() is None or node().name())
def current_backward_node() -> torch.autograd.graph.Node | None:
    return None


def _records_nothing(guard: _Guard) -> bool:
    probe = torch.ones(1, requires_grad=True)
    with guard():
        return not probe.neg().requires_grad


below_autograd = cast("_Guard | None", _find("_C._AutoDispatchBelowAutograd", _records_nothing))
"""A context in which operators skip their autograd kernels, or None."""

_INDEX_PUT_ARGUMENTS = "Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False"
INDEX_PUT = "_index_put_impl_"
"""The operator below `index_put_` and the backward pass of indexing."""
HAS_INDEX_PUT = bool(
    _find(f"ops.aten.{INDEX_PUT}.default._schema", lambda found: _INDEX_PUT_ARGUMENTS in str(found))
)


def group_timeout(group: torch.distributed.ProcessGroup) -> float | None:
    """Its seconds, which only a backend knows. It needs a group, so it is tried at each use."""
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    return None


_in_torch_func = _find("_C._are_functorch_transforms_active", lambda ask: type(ask()) is bool)
_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda count: type(count()) is int)
_has_dual_levels = isinstance(getattr(forward_ad, "_current_level", None), int)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Its `apply`, without the public one's look for `torch.func`, which the caller rules out."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_after_backward = _find("autograd.Variable._execution_engine.queue_callback", callable)


def mark_coalesced_later(leaf: Tensor, rows: Tensor) -> bool:
    """After this backward pass, marks the leaf's gradient if `rows` are its indices, or says no.

    Autograd drops the mark from a sparse gradient that it takes over without a copy.
    """

    def mark() -> None:
        if (gradient := leaf.grad) is not None and gradient.is_sparse:
            held = gradient._indices()
            if (held.data_ptr(), held.numel()) == (rows.data_ptr(), rows.numel()):
                gradient._coalesced_(True)

    if _after_backward is None or not hasattr(leaf, "_coalesced_"):
        return False
    _after_backward(mark)
    return True


def coo_arrays(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values. Only a coalesced one shows them in public, which takes a copy."""
    if hasattr(tensor, "_indices") and hasattr(tensor, "_values"):
        return tensor._indices(), tensor._values()
    return (tensor := tensor.coalesce()).indices(), tensor.values()


def may_be_intercepted() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` is at work, or that cannot be told."""
    return _dispatch_modes is None or bool(_dispatch_modes()) or torch.jit.is_tracing()


_HAS_KEY = "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"


def interception_keys() -> tuple[int, ...] | None:
    """`may_be_intercepted` for a kernel, with no call through Python, or None.

    It is the address of a function that says if this thread has a dispatch key, and three of those.
    """
    with contextlib.suppress(AttributeError, OSError, RuntimeError, TypeError):
        has_key = ctypes.CDLL(torch._C.__file__)[_HAS_KEY]
        has_key.restype = ctypes.c_bool
        keys = [torch._C._parse_dispatch_key(one) for one in ("Tracer", "Python", "PreDispatch")]
        for key in keys:
            if has_key(int(key)) != torch._C._dispatch_tls_is_dispatch_key_included(key):
                return None
            with torch._C._IncludeDispatchKeyGuard(key):
                if not has_key(int(key)):
                    return None
        return ctypes.cast(has_key, ctypes.c_void_p).value or 0, *map(int, keys)
    return None


def may_be_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, or that cannot be told."""
    if _in_torch_func is not None and _has_dual_levels:
        return forward_ad._current_level >= 0 or bool(_in_torch_func())
    warning = f"rl.nn does not know torch {torch.__version__}, and leaves its work to it"
    warnings.warn(warning, RuntimeWarning, stacklevel=1)
    return True
