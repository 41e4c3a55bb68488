import pytest
from nixl_api.client import Client
from transfer.conftest import collect_ignore_glob, on_loopback, spawn

from rowlane import nixl

__all__ = ["collect_ignore_glob", "on_loopback", "spawn"]


@pytest.fixture
def client(spawn):
    return Client(spawn(bare=True))


@pytest.fixture(scope="module")
def agent():
    return nixl.nixl_agent("alone", instantiate_all=True)
