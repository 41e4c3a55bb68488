"""Compiles the kernels that a test launches, for NVIDIA's and AMD's GPUs, without having either."""

import collections
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, create_function_from_signature

TARGETS = {"ptx": GPUTarget("cuda", 90, 32), "amdgcn": GPUTarget("hip", "gfx942", 64)}
MOST_SHARED_BYTES = 48 << 10  # which every GPU has


@contextlib.contextmanager
def recording(*kernels):
    """Gives a dict, which gets every form in which one of these kernels is launched."""
    forms = {}
    for kernel in kernels:
        kernel.run = _recording(kernel, forms)
    try:
        yield forms
    finally:
        for kernel in kernels:
            del kernel.run


@contextlib.contextmanager
def compiling(*kernels):
    """Expects each kernel to be launched in the block, and compiles every form of it that was.

    Gives a list, which then holds the PTX and the AMDGCN text of each.
    """
    assembly = []
    with recording(*kernels) as forms:
        yield assembly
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
    compiled = triton.compile(source, target=TARGETS[text], options=options)
    assert compiled.asm["cubin" if text == "ptx" else "hsaco"]
    assert compiled.metadata.shared <= MOST_SHARED_BYTES
    assert not re.search(r"\b(div\.full|\w+\.approx|\w+\.ftz)\.f\d", compiled.asm[text]), "inexact"
    _assert_cached_soundly(source.fn)
    return compiled.asm[text]


def _assert_cached_soundly(kernel):
    """Its key in Triton's cache holds all that it depends on, and is the same in every process."""
    constants = collections.defaultdict(set)
    for (name, _), (value, _) in kernel.used_global_vals.items():
        if isinstance(value, triton.language.constexpr):
            constants[name].add(value.value)
    assert all(len(values) == 1 for values in constants.values()), "a name has several values"
    functions = [kernel]
    for function in functions:
        code = function.fn.__code__
        for name in set(code.co_names) & function.fn.__globals__.keys():
            value = function.fn.__globals__[name]
            is_ours = inspect.ismodule(value) and value.__name__.startswith("rowlane")
            assert not is_ours, f"{code.co_name} reads {name}, whose numbers are not in the key"
            if isinstance(value, JITFunction) and not any(value is one for one in functions):
                functions.append(value)
