import pytest

from benchmarks import hosts
from benchmarks.launcher import Launcher


@pytest.fixture(scope="session")
def launcher():
    with Launcher("rank_jobs") as running:
        yield running


@pytest.fixture(scope="session")
def two_hosts():
    if not hosts.can_make_hosts():
        pytest.skip("network namespaces need Linux and root")
    with hosts.two_hosts() as pair:
        yield pair
