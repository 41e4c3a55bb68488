"""A device "cuda" for a machine without one, so that the code which only a GPU reaches runs too.

It finds a tensor on the wrong device, memory that one stream uses without waiting for another, and
memory that is freed under a stream. It has no autograd and no dispatcher.
"""

import contextlib
import threading
import types

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from rowlane._torch import gpu
from rowlane._torch.streams import _side_stream
from simulated_cuda import streams, tensors

FACTORIES = "empty", "zeros", "ones", "full", "arange", "tensor"
CUDA = {
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.stream,
    "current_stream": streams.current_stream,
    "synchronize": streams.synchronize,
    "device": contextlib.nullcontext,
    "is_current_stream_capturing": lambda: False,
    "get_device_properties": lambda device: types.SimpleNamespace(total_memory=80 << 30),
    "memory_snapshot": lambda: [
        {"device": tensors.DEVICE.index, "address": one.data_ptr(), "total_size": one.nbytes()}
        for one in tensors.storages
    ],
    "_sleep": lambda cycles: streams.current_stream().step(),
}


@contextlib.contextmanager
def installed():
    """Within `interpreting.strictly`."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CUDA.items():
            patch.setattr(torch.cuda, name, value)
        for name in FACTORIES:
            patch.setattr(torch, name, tensors.factory(getattr(torch, name)))
        patch.setattr(torch.Tensor, "to", tensors.to)
        patch.setattr(torch.Tensor, "pin_memory", tensors.pin_memory)
        patch.setattr(InterpretedFunction, "run", _launching(InterpretedFunction.run))
        patch.setattr(gpu, "_triton_works", lambda: True)
        try:
            yield
        finally:
            streams.synchronize()
            _side_stream.cache_clear()
            faults, streams.faults[:] = streams.faults[:], []
    assert not faults


def _launching(run):
    one_at_a_time = threading.Lock()

    def launch(kernel, *arguments, **named):
        assert named["enable_fp_fusion"] is False
        given = [tensors.memory_of(one) for one in arguments if isinstance(one, torch.Tensor)]
        if None in given:
            raise ValueError("a pointer argument cannot be accessed from Triton (cpu tensor?)")
        with one_at_a_time, np.errstate(all="ignore"):
            written = run(kernel, *map(tensors.plain, arguments), **named)
        for memory in given:
            memory.use(is_written=memory in map(tensors.memory_of, written))

    return launch
