import os

import pytest

pytest.importorskip("triton")

import interpreting
import simulated_cuda
import torch
from gpu_checks import GPU


@pytest.fixture
def real_gpu():
    torch.cuda.init()
    yield GPU
    try:
        torch.cuda.synchronize(GPU)
    except RuntimeError as error:
        if "PYTEST_XDIST_WORKER" not in os.environ:
            raise
        # A fault ends the process's use of its GPU. xdist blames this test, and starts another.
        os.write(2, str(error).encode())
        os._exit(1)


@pytest.fixture
def simulated_gpu():
    if GPU:
        pytest.skip("Triton runs here")
    with interpreting.strictly(), simulated_cuda.installed():
        yield "cuda"


@pytest.fixture
def interpreting_host(monkeypatch):
    monkeypatch.setenv("ROWLANE_KERNELS", "triton")
    with interpreting.strictly():
        yield "cpu"


@pytest.fixture
def device(request):
    """The GPU that `make gpu` names, or else a simulated one."""
    return request.getfixturevalue("real_gpu" if GPU else "simulated_gpu")


@pytest.fixture
def torch_device(request):
    """For what the simulation lacks, such as autograd: the GPU, or else the host."""
    return request.getfixturevalue("real_gpu" if GPU else "interpreting_host")


@pytest.fixture(params=["staged", "resident"])
def placed(request, device):
    return lambda rows: rows.to(device) if request.param == "resident" else rows
