"""Mapped files that cannot kill the process.

Reading a mapping past its file's end is a SIGBUS, and any program can truncate a file. On Linux our
handler then puts zeros in place of the whole mapping, which its owner notices by a `Watch`.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import mmap
import os
import signal
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rowlane._compile.vector import Compiled, Program, Value
from rowlane._errors import ArgumentError
from rowlane._system.cgroups import memory_limit
from rowlane._system.memory import HUGE_PAGE, Array, address

MAX_RANGES = 1 << 20  # Linux allows a process no more descriptors, and fewer mappings
_MAPPINGS_AROUND = 3  # the canary's page, and what is left of the range on either side
_MAP_FIXED, _SA_SIGINFO, _SA_ONSTACK, _FAULT_ADDRESS_AT = 0x10, 4, 1 << 27, 16  # Linux's
_ANONYMOUS, _USUAL_MAP_COUNT = mmap.MAP_PRIVATE | mmap.MAP_ANON, 65_530
_Action = ctypes.c_size_t * 19  # a struct sigaction: the handler, 16 words of mask, the flags

_libc, _word = ctypes.CDLL(None, use_errno=True), ctypes.c_ssize_t
_libc.mmap.restype = _libc.calloc.restype = _word
_libc.mmap.argtypes, _libc.munmap.argtypes = [_word] * 6, [_word] * 2
_sigaction = ctypes.PyDLL(None).sigaction  # it keeps the GIL

# The handler may run while the interpreter exits, so this is never freed.
_ranges = (ctypes.c_size_t * 2 * MAX_RANGES).from_address(_libc.calloc(MAX_RANGES, 16))
"""The start and size of each mapping that the handler answers for."""
_new_slots, _free_slots = itertools.count(), list[int]()  # finalizers use them, so no lock can
_file_counts: dict[int, int] = {}
"""The mappings within each `MappedFiles`, by its start."""
_previous_handler = ctypes.c_size_t.from_address(_libc.calloc(1, 8))


class MappedFile:
    """A file's bytes, read-only. The mapping and `descriptor` live as long as any view of them."""

    def __init__(self, descriptor: int) -> None:
        catch_bus_errors()
        self.status = os.fstat(descriptor)
        memory = _guarded(self.status.st_size, mmap.MAP_SHARED, descriptor)
        self.bytes, self.descriptor = _as_bytes(memory), os.dup(descriptor)
        weakref.finalize(memory, os.close, self.descriptor).atexit = False
        ask_for_huge_pages(self.bytes)


class TooManyFilesError(ArgumentError):
    """Mapping them would leave the rest of the process short of mappings."""


class MappedFiles:
    """Many files, read-only, in one range of addresses. None of them holds a descriptor."""

    expected_canary = b"none is cut off."
    """The 16 bytes at `canary`, until the handler has put zeros in place of all files."""

    def __init__(self, sizes: Sequence[int]) -> None:
        """It only reserves their `starts`. Read no file before `map`, nor beyond its size."""
        _check_room(len(sizes))
        catch_bus_errors()
        offsets, stop = [], 0
        for size in sizes:
            offsets.append(stop + -stop % (HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE))
            stop = offsets[-1] + size
        whole = _as_bytes(_guarded(HUGE_PAGE + stop, _ANONYMOUS, -1))
        self.canary = address(whole)
        _mapped(self.canary, mmap.PAGESIZE, _ANONYMOUS | _MAP_FIXED, -1, mmap.PROT_WRITE)
        ctypes.memmove(self.canary, self.expected_canary, len(self.expected_canary))
        self.bytes = whole[HUGE_PAGE - self.canary % HUGE_PAGE :][:stop]
        self.starts = [address(self.bytes) + offset for offset in offsets]
        self._stops = [*self.starts[1:], address(self.bytes) + stop]
        _file_counts[self.canary] = len(sizes) + _MAPPINGS_AROUND

    def map(self, number: int, descriptor: int) -> None:
        """Up to the next file, since a gap would count as one more mapping."""
        start, stop = self.starts[number], self._stops[number]
        _mapped(start, stop - start, mmap.MAP_SHARED | _MAP_FIXED, descriptor)


def _check_room(count: int) -> None:
    if count + sum(_file_counts.copy().values()) > (most := most_mapped_files()):
        gc.collect()
        if count + (in_use := sum(_file_counts.copy().values())) > most:
            others = f", and other rows hold {in_use:,} until they are closed" * bool(in_use)
            raise TooManyFilesError(
                f"cannot map {count:,} files: vm.max_map_count leaves room for {most:,}{others}. "
                "Use dataset.pack(names), or write fewer and larger shards."
            )


def most_mapped_files() -> int:
    """Three quarters of what a process may map."""
    limit = Path("/proc/sys/vm/max_map_count")
    return (int(limit.read_text()) if limit.exists() else _USUAL_MAP_COUNT) * 3 // 4


class NamelessMapping:
    """Of a file that nobody can truncate, and that may grow to `size`. It holds no descriptor."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.size = size
        self.start = _mapped(0, size, mmap.MAP_SHARED, descriptor)
        weakref.finalize(self, _libc.munmap, self.start, size).atexit = False


def suits_huge_pages(size: int) -> bool:
    """With them a miss reads 2 MiB, which only pays if the file then stays in memory."""
    return size < memory_limit() // 2


def ask_for_huge_pages(mapping: Array) -> None:
    if sys.platform == "linux" and suits_huge_pages(len(mapping)):
        _libc.madvise(_word(address(mapping)), _word(len(mapping)), mmap.MADV_HUGEPAGE)


def _mapped(start: int, size: int, flags: int, descriptor: int, access: int = 0) -> int:
    if (start := _libc.mmap(start, size, mmap.PROT_READ | access, flags, descriptor, 0)) == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return start


def _guarded(size: int, flags: int, descriptor: int) -> ctypes.Array[ctypes.c_char]:
    """A mapping that the handler knows of."""
    start = _mapped(0, size, flags, descriptor)
    try:
        slot = _free_slots.pop()
    except IndexError:
        slot = next(_new_slots)
    _ranges[slot][:] = [start, size]
    memory = (ctypes.c_char * size).from_address(start)
    weakref.finalize(memory, _unmap, slot).atexit = False
    return memory


def _as_bytes(memory: ctypes.Array[ctypes.c_char]) -> Array:
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def _unmap(slot: int) -> None:
    start, size = _ranges[slot]
    _ranges[slot][1] = 0
    _file_counts.pop(start, None)
    _libc.munmap(start, size)
    _free_slots.append(slot)


def catch_bus_errors() -> None:
    """Call it before each stretch of reading: torch and faulthandler install their own handlers."""
    if sys.platform == "linux":
        ours, old = _handler()[0], _Action()
        _sigaction(signal.SIGBUS, ours, old)
        if old[0] != ours[0]:
            _previous_handler.value = old[0]


@functools.cache
def _handler() -> tuple[ctypes.Array[ctypes.c_size_t], Compiled]:
    code = Program(3)
    number, details, context = code.arguments
    is_ours, cell = code.scratch(8), code.integer(ctypes.addressof(_previous_handler))

    def call(name: str, *arguments: Value | int) -> None:
        function = ctypes.cast(_libc[name], ctypes.c_void_p).value or 0
        code.call(code.integer(function), *map(code.integer, arguments))

    code.store(is_ours, code.integer(0))
    fault, first = code.load(details + _FAULT_ADDRESS_AT), ctypes.addressof(_ranges)
    with code.loop(first, first + ctypes.sizeof(_ranges), 16) as entry:
        start, size = code.load(entry), code.load(entry + 8)
        with code.rarely(size.exceeds(fault - start)):
            call("mmap", start, size, mmap.PROT_READ, _ANONYMOUS | _MAP_FIXED, -1, 0)
            code.store(is_ours, code.integer(1))
    with code.rarely(code.load(is_ours).equals(0)):
        # The previous handler gets one turn only, because it may chain back to this one.
        previous = code.load(cell)
        code.store(cell, code.integer(signal.SIG_DFL.value))
        with code.rarely(previous.exceeds(signal.SIG_IGN.value)):
            code.call(previous, number, details, context)
        with code.rarely(previous.equals(signal.SIG_DFL.value)):
            call("signal", number, previous)
            call("raise", number)
    compiled, action = code.compile(), _Action()
    action[0], action[17] = compiled.address, _SA_SIGINFO | _SA_ONSTACK
    return action, compiled
