"""Raw memory for tests and examples, as NIXL's module of this name offers it."""

from __future__ import annotations

import numpy as np

from rowlane._errors import whole_number
from rowlane._system.memory import Array, address
from rowlane._system.shared import bytes_at, private_memory
from rowlane.nixl._exceptions import nixlInvalidParamError, nixlMismatchError, nixlNotAllowedError
from rowlane.nixl._memory import check_mapped

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_allocations: dict[int, Array] = {}


def malloc_passthru(size: int) -> int:
    """The address of new memory, on a page boundary."""
    memory = private_memory(max(whole_number("size", size, 0), 1))
    _allocations[address(memory)] = memory
    return address(memory)


def free_passthru(buf: int) -> None:
    if _allocations.pop(buf, None) is None and buf:
        raise nixlInvalidParamError(f"{buf:#x} is not from malloc_passthru, or has been freed")


def ba_buf(addr: int, size: int) -> None:
    """Fills memory with the byte 0xba."""
    _bytes(addr, size, is_written=True)[:] = 0xBA


def verify_transfer(addr1: int, addr2: int, size: int) -> None:
    """Raises unless two ranges hold the same bytes."""
    differs = _bytes(addr1, size, is_written=False) != _bytes(addr2, size, is_written=False)
    if differs.any():
        raise nixlMismatchError(f"the two ranges differ at byte {differs.argmax()}")


def _bytes(start: int, size: int, *, is_written: bool) -> Array:
    start, size = whole_number("the address", start, 0), whole_number("size", size, 0)
    if not check_mapped(np.array([start]), np.array([size])).all() and is_written:
        raise nixlNotAllowedError(f"the memory at {start:#x} is read-only")
    return bytes_at(start, size)
