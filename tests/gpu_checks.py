import os

import pyarrow as pa
from support import assert_same

import rowlane as rl

GPU = None if (_name := os.environ.get("ROWLANE_TEST_DEVICE", "cpu")) == "cpu" else _name
"""The real one, under `make gpu`."""


def assert_same_on(device, got, expected):
    """`got` holds tensors on `device`, with the bits of the arrays in `expected`."""
    assert_same(_arrays(got, device), expected)


def _arrays(values, device):
    if isinstance(values, dict):
        return {name: _arrays(one, device) for name, one in values.items()}
    if isinstance(values, rl.Ragged):
        return rl.Ragged(*(_arrays(one, device) for one in values))
    if isinstance(values, pa.Array):
        return values
    assert values.device.type == device.partition(":")[0]
    return values.cpu().numpy()
