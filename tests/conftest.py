import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would starve other tests
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # and so would those that NumPy starts
os.environ.setdefault("HF_HUB_OFFLINE", "1")
if os.environ.get("ROWLANE_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


# In CI, a skip for any other reason is a failure.
EXPECTED_SKIPS = [
    "extended attributes",
    "files go over the TCP connection",
    "others' sample files are absent",
    "lays tensors out otherwise",
    "tests/nn compiles the same operators",
    "Triton runs here",
]
if os.geteuid() != 0:
    EXPECTED_SKIPS += ["network namespaces"]
if sys.platform != "linux":
    EXPECTED_SKIPS += ["Linux", "/proc", "network namespaces", "nixl", "triton", "wheel is absent"]


def refuse_unexpected_skip(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not re.search("|".join(EXPECTED_SKIPS), reason):
            report.outcome, report.longrepr = "failed", f"CI does not expect this skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects, which each garbage collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    # Hypothesis asks the collector who holds its generator, and a frozen holder does not show.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report their types as leaked


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def cache(caches, monkeypatch):
    folder = Path(tempfile.mkdtemp(dir=caches))  # `mktemp` would list every earlier test's folder
    monkeypatch.setenv("ROWLANE_CACHE", str(folder))
    monkeypatch.delenv("ROWLANE_TRACE", raising=False)
    monkeypatch.delenv("ROWLANE_CACHE_SIZE", raising=False)
    monkeypatch.setenv("ROWLANE_THREADS", "2")
    # Only the processes that tests start leave their small files to pyarrow.
    monkeypatch.setattr("rowlane._formats.parquet.reader.FEWEST_BYTES", 0)
    return folder
