"""libzstd, for kernels to call by address. `zstandard` has a build that exports it."""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import functools
import importlib.machinery
import importlib.util
import threading
import weakref
from collections.abc import Iterator

_local = threading.local()


def _candidates() -> Iterator[str | None]:
    """Without importing the package, whose own extension hides the functions."""
    package = importlib.util.find_spec("zstandard")
    folders = package.submodule_search_locations if package else None
    module = importlib.machinery.PathFinder.find_spec("_cffi", folders or [])
    yield module.origin if module else None
    yield ctypes.util.find_library("zstd")


@functools.cache
def _library() -> ctypes.CDLL | None:
    for path in filter(None, _candidates()):
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            library.ZSTD_createDCtx.restype = ctypes.c_void_p
            library.ZSTD_freeDCtx.argtypes = [ctypes.c_void_p]
            return library
    return None


def is_available() -> bool:
    return _library() is not None


class Decompressor:
    """`function(context, target, room, source, size)` gives the size written, or less than 0."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.function = ctypes.cast(library.ZSTD_decompressDCtx, ctypes.c_void_p).value or 0
        with_dictionary = ctypes.cast(library.ZSTD_decompress_usingDict, ctypes.c_void_p)
        self.with_dictionary = with_dictionary.value or 0
        """As `function`, and then the address and size of a dictionary, which may be 0."""
        self.context: int = library.ZSTD_createDCtx()
        if not self.context:
            raise MemoryError("there is no memory for a zstd decompressor")
        weakref.finalize(self, library.ZSTD_freeDCtx, self.context).atexit = False


def decompressor() -> Decompressor:
    """This thread's own."""
    if not hasattr(_local, "decompressor"):
        library = _library()
        assert library is not None
        _local.decompressor = Decompressor(library)
    return _local.decompressor
