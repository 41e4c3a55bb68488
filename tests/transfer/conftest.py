import sys

import pytest
from transfer.processes import Process

import rowlane as rl

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.delenv("ROWLANE_HOST", raising=False)


@pytest.fixture
def spawn():
    processes = []

    def spawn(**options):
        processes.append(Process(**options))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()


@pytest.fixture
def owner(spawn):
    return spawn()


@pytest.fixture
def agent(spawn):  # so that it closes before the processes are killed
    with rl.Agent() as agent:
        yield agent


@pytest.fixture(params=["shm", "tcp", "nixl"])
def via(request):
    if request.param == "nixl":
        pytest.importorskip("nixl._bindings")
    return request.param
