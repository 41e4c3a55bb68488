"""Feeding a GPU beside the stream that computes on it. A host device stands in, with no streams."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from rowlane._torch.private import leaves
from rowlane.trace._device import device_span


def staging(words: int, device: torch.device) -> Tensor:
    """int64 host memory to copy from. torch reuses a pinned block only once its copy has run."""
    return torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def sent(staged: Tensor, device: torch.device) -> Tensor:
    """Starts the copy, on the current stream."""
    with device_span("copy", device, {"bytes": staged.nbytes}):
        return staged.to(device, non_blocking=True)


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor."""
    return tensor.view(-1).view(torch.uint8)


def used_here(*values: object, stream: torch.cuda.Stream | None = None) -> None:
    """Keeps the tensors in `values` from being reused, once freed, while a stream's work is due.

    By default that is the current stream of each one's device.
    """
    for leaf in leaves(values):
        if isinstance(leaf, Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
            leaf.record_stream(torch.cuda.current_stream(leaf.device) if stream is None else stream)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # Just one, since torch keeps apart the freed memory of each. It overtakes the model's kernels.
    return torch.cuda.Stream(device, priority=-1)


class SideStream:
    """Works for the stream that is current where this is made, from any thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._callers = self._own = None
        if device.type == "cuda":  # looked up once, since threads that race may get different ones
            self._callers, self._own = torch.cuda.current_stream(device), _side_stream(device)

    def follow_caller(self) -> None:
        """Call this before writing to memory that the caller's stream has allocated."""
        if self._own is not None:
            self._own.wait_stream(self._callers)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The block's work is done when it ends, so its results are valid on every stream."""
        if self._callers is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._own):
            try:
                yield
            finally:
                done = torch.cuda.Event(blocking=True)  # the thread sleeps, and does not spin
                done.record()
                done.synchronize()

    def hand_over(self, *values: object) -> None:
        """As `used_here`, for the caller's stream."""
        if self._callers is not None:
            used_here(*values, stream=self._callers)
