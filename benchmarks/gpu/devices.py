"""The device that is timed."""

import torch

from benchmarks.gpu.sizes import device_name
from rowlane._bench.timing import take_turns
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import resolve_device

DEVICE = resolve_device(device_name())
IS_GPU = DEVICE.type == "cuda"
assert runs_triton(DEVICE), "Triton cannot run, so the CPU's kernels would be timed"


def synchronize() -> None:
    torch.get_device_module(DEVICE).synchronize(DEVICE)


def taking_turns(contenders, rounds):
    """As `take_turns`, but a turn lasts until all of the device's streams are done."""

    def waiting(work):
        return lambda: (work(), synchronize())

    return take_turns({name: waiting(work) for name, work in contenders.items()}, rounds)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if IS_GPU else tensor.clone()
