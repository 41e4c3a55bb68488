"""The `@kernel` decorator."""

from __future__ import annotations

import contextlib
import functools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import numba
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.typing import Signature

from rowlane._compile.helper import define_helper
from rowlane._compile.pipeline import Pipeline

Function = TypeVar("Function", bound=Callable[..., object])

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from rowlane\.([\w.]+) import (\([^)]*|.*)", re.MULTILINE)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, which only ever saves work: a full disk or a torn entry costs a compile."""

    def _index_key(self, signature: Signature, codegen: Codegen) -> tuple[object, ...]:
        # Numba watches a kernel's own file, but not the others that it inlines code from.
        return (*super()._index_key(signature, codegen), _fingerprint(self._py_func))

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        try:
            return super().load_overload(signature, context)
        except Exception:
            return None

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)


def _fingerprint(function: Callable[..., object]) -> int:
    """A checksum of every file of ours whose code or constants can end up inside a kernel."""
    files = [Path(function.__code__.co_filename)]
    for file in files:
        files += [one for one in _read(file)[1] if one not in files]
    return zlib.crc32(repr([_read(file)[0] for file in files]).encode())


@functools.cache
def _read(file: Path) -> tuple[int, list[Path]]:
    """A module's checksum, and the modules of ours that it imports."""
    source, imported = file.read_text("utf-8"), list[Path]()
    for module, names in _IMPORT.findall(source):
        path = _PACKAGE.joinpath(*module.split("."))
        if path.is_dir():
            imported += [path / f"{name}.py" for name in ("__init__", *re.findall(r"\w+", names))]
        else:
            imported.append(path.with_suffix(".py"))
    return zlib.crc32(source.encode()), [one for one in dict.fromkeys(imported) if one.exists()]


def kernel(function: Function) -> Function:
    """Compiles on first use, runs without the GIL, and checks no bounds."""
    # Without `_nrt`, a kernel that an inline helper calls would inherit its lack of an allocator.
    return _cached(function, nogil=True, _nrt=True)


def gil_kernel(function: Function) -> Function:
    """As `kernel`, for Python objects and for work that is shorter than winning the GIL back."""
    return _cached(function, _nrt=False)


def _cached(function: Function, **options: bool) -> Function:
    compiled = numba.njit(
        function, error_model="numpy", no_cfunc_wrapper=True, pipeline_class=Pipeline, **options
    )
    cache_on_disk(compiled, function)
    return cast(Function, compiled)


def cache_on_disk(compiled: object, function: Callable[..., object]) -> None:
    with contextlib.suppress(RuntimeError):  # no folder is writable, so every process compiles
        compiled._cache = _KernelCache(function)  # type: ignore[attr-defined]


def inline(function: Function) -> Function:
    """A helper for kernels. It cannot allocate, and so it counts no references."""
    define_helper(function, is_forced=False)
    return function


def always_inline(function: Function) -> Function:
    """As `inline`, but LLVM gets no say. So a constant argument specialises the helper's loops."""
    define_helper(function, is_forced=True)
    return function
