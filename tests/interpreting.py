"""Triton's interpreter, made to refuse what a GPU would, and made quicker.

By itself it ignores assertions, reads any address, defines every shift, gives 0 under a mask, runs
the programs in order, and makes no constant of an argument that is 1.
"""

import contextlib
import dataclasses
import types

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.language import core  # noqa: F401  Triton patches the modules that it finds here
from triton.runtime import interpreter

MOST_PROGRAMS = 2**31 - 1, 65_535, 65_535
SHIFTS = "create_shl", "create_lshr", "create_ashr"


@contextlib.contextmanager
def strictly():
    """Within it, a kernel's `run` returns the tensors that it has stored into."""
    with pytest.MonkeyPatch.context() as patch:
        _guard_memory(patch)
        _guard_arithmetic(patch)
        _remember_types(patch)
        # Triton would patch its language anew for every launch and for every call of a helper.
        language = interpreter._patch_lang(_specialized)
        patch.setattr(interpreter, "_patch_lang", lambda _: types.SimpleNamespace(restore=int))
        try:
            yield
        finally:
            language.restore()


def _specialized(kernel, arguments):
    exempt = kernel.kwargs.get("do_not_specialize") or ()
    for name, value in zip(kernel.arg_names, arguments, strict=False):
        is_one = type(value) is int and value == 1 and name not in exempt
        is_constant = "constexpr" in str(kernel.fn.__annotations__.get(name))
        yield tl.constexpr(1) if is_one and not is_constant else value


def _guard_memory(patch):
    builder, kernels = interpreter.interpreter_builder, interpreter.InterpretedFunction
    memory, run = interpreter._interpreter, kernels.run
    extents, written = [], set()

    def launch(kernel, *arguments, grid, **named):
        assert all(0 < size <= most for size, most in zip(grid, MOST_PROGRAMS, strict=False)), grid
        tensors = [one for one in arguments if isinstance(one, torch.Tensor)]
        storages = (one.untyped_storage() for one in tensors)
        extents[:] = [(one.data_ptr(), one.data_ptr() + one.nbytes()) for one in storages]
        written.clear()
        run(kernel, *_specialized(kernel, arguments), grid=grid, **named)
        return [one for at, one in enumerate(tensors) if at in written]

    def checked(addresses, mask, size):
        """The number of the argument in which they lie."""
        if not (used := addresses[mask.astype(bool)]).size:
            return None
        low, high = int(used.min()), int(used.max()) + size
        assert not np.bitwise_or.reduce(used) % size, "an address is misaligned"
        for at, (start, stop) in enumerate(extents):
            if start <= low and high <= stop:
                return at
        raise AssertionError("an address is out of bounds")

    def load(addresses, mask, other, dtype):
        checked(addresses, mask, other.itemsize)
        return memory.load(addresses, mask, other, dtype)

    def store(addresses, values, mask):
        written.add(checked(addresses, mask, values.itemsize))
        return memory.store(addresses, values, mask)

    def masked_load(pointers, mask, other, *rest, plain=builder.create_masked_load):
        if other is None:
            kind = pointers.get_element_ty()
            garbage = np.full(pointers.data.shape, 85, interpreter._get_np_dtype(kind))
            other = interpreter.TensorHandle(garbage, kind)
        return plain(pointers, mask, other, *rest)

    def from_integers(*arguments, plain=builder.create_int_to_ptr):
        extents.append((1, 2**64))  # such a kernel reaches memory that is not among its arguments
        return plain(*arguments)

    def backwards(*place, plain=builder.set_grid_idx):
        plain(*(size - 1 - at for size, at in zip(builder.grid_dim, place, strict=True)))

    patch.setattr(builder, "set_grid_idx", backwards)
    patch.setattr(builder, "create_masked_load", masked_load)
    patch.setattr(builder, "create_int_to_ptr", from_integers)
    guarded = types.SimpleNamespace(**vars(memory) | {"load": load, "store": store})
    patch.setattr(interpreter, "_interpreter", guarded)
    patch.setattr(kernels, "run", launch)
    # All is on the host already. Copying would keep the memory alive until a garbage collection.
    patch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, *given: given)
    patch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)


def _guard_arithmetic(patch):
    def checked(shift):
        def shifted(values, counts):
            bits = 8 * values.data.itemsize
            assert 0 <= counts.data.min() <= counts.data.max() < bits, "a shift is undefined"
            return shift(values, counts)

        return shifted

    builder = interpreter.interpreter_builder
    for name in SHIFTS:
        patch.setattr(builder, name, checked(getattr(builder, name)))
    options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    patch.setattr(builder, "options", options)


def _remember_types(patch):
    """Triton builds a table of all types for every cast and every load."""
    known, look_up = {}, interpreter._get_np_dtype

    def numpy_type(kind):
        if (name := kind.scalar.name) not in known:
            known[name] = look_up(kind)
        return known[name]

    patch.setattr(interpreter, "_get_np_dtype", numpy_type)
