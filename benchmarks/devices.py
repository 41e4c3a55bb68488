"""The device of the GPU suites. With "cpu", Triton's interpreter checks that they work."""

import os

import torch

from rowlane._bench.timing import take_turns
from rowlane._torch.tensors import resolve_device

DEVICE = resolve_device(os.environ.get("ROWLANE_TEST_DEVICE", "cuda"))


def taking_turns(contenders, rounds):
    """As `take_turns`, but a turn lasts until the device is done."""

    def waiting(work):
        return lambda: (work(), torch.get_device_module(DEVICE).synchronize())

    return take_turns({name: waiting(work) for name, work in contenders.items()}, rounds)
