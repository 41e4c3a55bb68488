import os

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would starve other tests
os.environ.setdefault("HF_HUB_OFFLINE", "1")
if os.environ.get("ROWLANE_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ROWLANE_CACHE", str(folder))
    monkeypatch.delenv("ROWLANE_TRACE", raising=False)
    monkeypatch.delenv("ROWLANE_CACHE_SIZE", raising=False)
    monkeypatch.setenv("ROWLANE_THREADS", "2")
    return folder
