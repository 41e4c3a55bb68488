"""A new pack is used before it has reached the disk, and checked if it may never have."""

import os
import threading

import numpy as np
import pytest
from support import assert_same, write_parquet

import rowlane as rl
from rowlane._system import flushing

VALUES = np.random.default_rng(0).random(2_200_000)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = write_parquet(
        tmp_path_factory.mktemp("source") / "a", {"x": VALUES}, use_dictionary=False
    )
    with path.open() as file:
        flushing.mark(file.fileno())
    if not flushing.is_marked(path):
        pytest.skip("the temporary folder is not on a local disk with extended attributes")
    return path


def finish_flushing():
    for thread in threading.enumerate():
        if thread.name == "rowlane-flush":
            thread.join()


@pytest.fixture
def disk(monkeypatch):
    """It flushes for other threads once it is set, and notes when this one waits."""
    ready, fsync = threading.Event(), os.fsync
    ready.waits = 0

    def slow(descriptor):
        if threading.current_thread().name == "rowlane-flush":
            ready.wait()
        ready.waits += threading.current_thread() is threading.main_thread()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow)
    yield ready
    ready.set()
    finish_flushing()


def test_a_new_pack_is_marked_until_it_has_arrived(source, tmp_path, disk):
    rl.open(source).pack(["x"], path=tmp_path / "rows")
    assert (disk.waits, flushing.is_marked(tmp_path / "rows")) == (0, True)
    written = (tmp_path / "rows").stat()
    assert_same(rl.open(source).pack(["x"], path=tmp_path / "rows").take([5])["x"], VALUES[[5]])
    disk.set()
    finish_flushing()
    assert not flushing.is_marked(tmp_path / "rows")
    assert os.path.samestat(written, (tmp_path / "rows").stat())


def test_a_pack_replaces_another_only_once_it_has_arrived(source, tmp_path, disk):
    rl.open({"x": [1]}).pack(["x"], path=tmp_path / "rows")
    rl.open(source).pack(["x"], path=tmp_path / "rows")
    assert (disk.waits, flushing.is_marked(tmp_path / "rows")) == (2, False)


@pytest.mark.parametrize("lost", [0, 9_000_000])
@pytest.mark.parametrize("is_placed", [False, True])
def test_what_a_crash_left_is_packed_again(source, tmp_path, cache, is_placed, lost):
    path = tmp_path / "rows" if is_placed else None
    rl.open(source).pack(["x"], path=path).close()
    finish_flushing()
    with (path or next(cache.iterdir())).open("r+b", buffering=0) as file:
        flushing.mark(file.fileno())
        os.pwrite(file.fileno(), bytes(4096), lost)
    assert_same(rl.open(source).pack(["x"], path=path).take(np.arange(len(VALUES)))["x"], VALUES)
