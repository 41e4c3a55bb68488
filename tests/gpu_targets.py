"""Compiles the kernels that a test launches, for NVIDIA's and AMD's GPUs, without having either."""

import contextlib
import functools
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

TARGETS = {"ptx": GPUTarget("cuda", 90, 32), "amdgcn": GPUTarget("hip", "gfx942", 64)}


@contextlib.contextmanager
def compiling(*kernels):
    """Expects each kernel to be launched in the block, and compiles every form of it that was.

    Gives a list, which then holds the PTX and the AMDGCN text of each.
    """
    forms, assembly = {}, []
    for kernel in kernels:
        kernel.run = _recording(kernel, forms)
    try:
        yield assembly
    finally:
        for kernel in kernels:
            del kernel.run
    assert {form[1] for form in forms.values()} == {kernel.fn.__name__ for kernel in kernels}
    assembly.extend(_compiler().map(_compile, forms.values()))


@functools.cache
def _compiler():
    """One process for all tests. Triton cannot compile where it has been imported to interpret."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        compiler = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        compiler.submit(int)  # which starts it
    return compiler


def _recording(kernel, forms):
    """Triton's own code specialises the arguments: ones become constants, and alignment shows."""
    real = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    run, backends = kernel.run, {k: triton.compiler.make_backend(t) for k, t in TARGETS.items()}
    binders = {
        text: create_function_from_signature(real.signature, real.params, backend)
        for text, backend in backends.items()
    }

    def record(*arguments, grid, warmup, **named):
        for text, backend in backends.items():
            bound, specialization, options = binders[text](*arguments, **named)
            options = {"debug": bool(real.debug), **options, "enable_fp_fusion": False}
            _, *source = real._pack_args(backend, options, bound, specialization, options)
            form = kernel.fn.__module__, kernel.fn.__name__, text, source, options
            forms[repr(form)] = form
        return run(*arguments, grid=grid, warmup=warmup, **named)

    return record


def _compile(form):
    module, name, text, source, options = form
    source = triton.compiler.ASTSource(getattr(importlib.import_module(module), name), *source)
    assembly = triton.compile(source, target=TARGETS[text], options=options).asm
    assert assembly["cubin" if text == "ptx" else "hsaco"]
    return assembly[text]
