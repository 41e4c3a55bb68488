"""Tensors that lie on the host, but say that they are on a GPU, and refuse what one would."""

import functools
import weakref

import torch
from torch import Tensor

from simulated_cuda.streams import Memory, current_stream

DEVICE = torch.device("cuda", 0)
READ_BY_THE_HOST = {"tolist", "item", "equal", "__bool__", "__int__", "__float__", "__index__"}
INDEXING = {"__getitem__", "__setitem__"}
WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
"""torch has few operators for these, and which ones differs between devices and releases."""
COPYING = {"copy_", "clone", "contiguous", "reshape", "tolist"}

storages = weakref.WeakSet()
as_on_host = torch._C.DisableTorchFunctionSubclass
_plain_to = Tensor.to


class OnGpu(Tensor):
    device, is_cuda, is_cpu = DEVICE, True, False

    def __repr__(self):
        return f"on the GPU: {plain(self)}"

    def __array__(self, *arguments, **options):
        raise TypeError("can't convert a cuda:0 tensor to NumPy")

    numpy = __array__

    def get_device(self):
        return DEVICE.index

    def cpu(self):
        return to(self, "cpu")

    def record_stream(self, stream):
        memory_of(self).recorded.add(stream)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        with as_on_host():
            if name == "copy_":
                return _copy(*arguments, **options)
            place = torch.device(options.pop("device", DEVICE))
            result = function(*arguments, **options)
            given = list(_tensors([arguments, list(options.values())]))
            made = [one for one in _tensors(result) if memory_of(one) is None]
            changed = options.get("out", arguments[0] if _is_in_place(name) else None)
            if made or changed is not None or name in READ_BY_THE_HOST:  # and so it is no view
                _run(name, given, changed)
            if name in READ_BY_THE_HOST or (name in INDEXING and _needs_values(arguments[1])):
                current_stream().synchronize()
            if place.type == "cuda":
                for one in _tensors(result):
                    adopt(one)
            return result


def _tensors(values):
    if isinstance(values, slice):
        values = values.start, values.stop
    if isinstance(values, tuple | list):
        for one in values:
            yield from _tensors(one)
    elif isinstance(values, Tensor):
        yield values


def _is_in_place(name):
    if name.startswith("__"):
        return name in {"__setitem__", "__iadd__", "__isub__", "__imul__", "__iand__", "__ior__"}
    return name.endswith("_")


def _needs_values(key):
    """Whether the host has to read an index, to know the shape of the result."""
    return any(one.dtype is torch.bool or not one.ndim for one in _tensors(key))


def _run(name, given, changed):
    for at, one in enumerate(given):
        if one.dtype in WIDE_UNSIGNED and name not in COPYING:
            raise NotImplementedError(f"{name} may not be implemented for {one.dtype}")
        if isinstance(one, OnGpu):
            memory_of(one).use(is_written=one is changed)
        elif one.ndim and not (name in INDEXING and at):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")


def _copy(target, source, non_blocking=False):
    for one in source, target:
        if (memory := memory_of(one)) is not None:
            memory.use(is_written=one is target)
            if memory.is_pinned:
                memory.recorded.add(current_stream())
    assert isinstance(target, OnGpu) or not non_blocking, "the host could read it too early"
    if isinstance(target, OnGpu) != isinstance(source, OnGpu) and not non_blocking:
        current_stream().synchronize()
    return target.copy_(source)


def memory_of(tensor):
    """None for the host's pageable memory."""
    with as_on_host():
        return getattr(tensor.untyped_storage(), "memory", None)


def plain(value):
    with as_on_host():
        return value.as_subclass(Tensor) if isinstance(value, OnGpu) else value


def adopt(tensor):
    """If its memory is new, the current stream has just allocated and filled that."""
    if memory_of(tensor) is None:
        storages.add(storage := tensor.untyped_storage())
        storage.memory = Memory()
        storage.memory.use(is_written=True)
    tensor.__class__ = OnGpu
    return tensor


def _pinned(tensor):
    tensor.untyped_storage().memory = Memory(is_pinned=True)
    return tensor


def pin_memory(tensor):
    return _pinned(tensor.clone())


def _is_gpu(device):
    if device is None or (device := torch.device(device)).type != "cuda":
        return False
    if device.index not in (None, DEVICE.index):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return True


def factory(function):
    @functools.wraps(function)
    def make(*arguments, device=None, pin_memory=False, **options):
        if _is_gpu(device):
            return adopt(function(*arguments, **options))
        tensor = function(*arguments, device=device, **options)
        return _pinned(tensor) if pin_memory else tensor

    return make


def to(tensor, *arguments, **options):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    is_there = isinstance(tensor, OnGpu)
    if device is not None and _is_gpu(device) != is_there:
        target = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)
        return target.copy_(tensor, non_blocking)
    if is_there:
        return _plain_to(tensor, dtype or tensor.dtype)
    return _plain_to(tensor, *arguments, **options)
