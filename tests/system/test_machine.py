import os
import time

import pytest
import torch
from support import refused, run_python

from rowlane._system import files
from rowlane._system.threads import thread_count


def test_the_thread_count(monkeypatch):
    monkeypatch.setenv("ROWLANE_THREADS", "7")
    assert thread_count() == 7
    monkeypatch.delenv("ROWLANE_THREADS")
    assert thread_count() == torch.get_num_threads()


@pytest.mark.parametrize("setting", ["0", "-1", "many", "99999"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("ROWLANE_THREADS", setting)
    with refused(ValueError, "ROWLANE_THREADS must be"):
        thread_count()


def test_only_dead_drafts_are_removed(tmp_path):
    def draft(host, age):
        path = tmp_path / f".rowlane-{host}-{age:016x}.tmp"
        path.write_bytes(b"rows")
        os.utime(path, (time.time() - age,) * 2)
        return path

    with files.replacing(tmp_path / "done") as descriptor:
        os.write(descriptor, b"live")
        drafts = [draft(files._host(), 1), draft("0" * 8, 3600), draft("0" * 8, 10**6)]
        files.remove_dead_drafts(tmp_path)
    assert [path.exists() for path in drafts] == [False, True, False]
    assert (tmp_path / "done").read_bytes() == b"live"


def test_kernels_run_with_a_torn_compile_cache(tmp_path):
    code = """
        import rowlane as rl
        print(rl.open({"a": [1]}).read({"h": rl.hashed("a", 1000)})["h"])
    """
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first = run_python(code, env=settings)
    entries = list(tmp_path.rglob("*.nb?"))
    for entry in entries:
        os.truncate(entry, 30)
    assert entries
    assert run_python(code, env=settings) == first
