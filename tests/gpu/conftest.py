import os

import pytest

pytest.importorskip("triton")

import interpreting


@pytest.fixture
def device(monkeypatch):
    """The GPU that `make gpu` names, or else the host, with the kernels in Triton's interpreter."""
    name = os.environ.get("ROWLANE_TEST_DEVICE", "cpu")
    if name == "cpu":
        monkeypatch.setenv("ROWLANE_KERNELS", "triton")
        interpreting.tune(monkeypatch)
    return name
