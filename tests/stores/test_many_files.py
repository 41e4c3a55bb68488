"""A write in the middle of one of many files, which leaves its size and its last bytes alone."""

import contextlib
import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support import refused

import rowlane as rl
from rowlane._records import container
from rowlane._stores import concat
from rowlane._stores.arrays import files
from rowlane._system import inotify

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gets the handler")

FILES, ROWS = 30, 2000
VALUES = np.random.default_rng(0).integers(0, 2**63, ROWS)
LAST = "29(.npy' changed|.rowlane' was overwritten)"


@pytest.fixture(autouse=True)
def no_time_passes(monkeypatch):
    for module in concat, files:
        monkeypatch.setattr(module, "SECONDS_A_FILE", 1e18)


@pytest.fixture(params=["npy", "rowlane"])
def paths(request, tmp_path):
    first, *others = paths = [tmp_path / f"{number:02}.{request.param}" for number in range(FILES)]
    if request.param == "npy":
        np.save(first, VALUES)
    else:
        rl.open({"values": VALUES}).pack(["values"], path=first)
    for path in others:
        path.write_bytes(first.read_bytes())
    return paths


def in_use(paths):
    is_packed = paths[0].suffix == ".rowlane"
    rows = rl.open_packed(paths) if is_packed else rl.open(paths).in_place(["values"])
    assert rows[0]["values"] == VALUES[0]
    return rows


def write(path):
    with path.open("r+b") as file:
        file.seek(ROWS * 4)
        file.write(b"other bytes")


def assert_refused(rows):
    for _ in range(2):
        with refused(OSError, LAST):
            rows[0]


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_next_read_fails_under_any_name(paths, link):
    target = paths[-1]
    if link:
        link(target := target.rename(target.parent / "elsewhere"), paths[-1])
    rows, others = in_use(paths), in_use(paths)
    write(target)
    assert_refused(rows)
    assert_refused(others)


def test_a_mapping_that_is_still_open(paths):
    rows, mapping = in_use(paths), np.memmap(paths[-1], mode="r+")
    for path in paths:
        path.read_bytes()
    rows[0], rows[0]
    mapping[ROWS * 4] ^= 1
    assert_refused(rows)


def test_a_write_that_was_seen_before_its_bytes_arrive(paths):
    rows, mapping = in_use(paths), np.memmap(paths[-1], mode="r+")
    mapping[ROWS * 4] ^= 0  # which sets the time, once
    with contextlib.suppress(rl.Error):  # a pack's checksums still pass
        rows[0]
    mapping[ROWS * 4] ^= 1
    assert_refused(rows)


def test_a_child_and_its_parent_both_notice(paths):
    rows = in_use(paths)
    if (child := os.fork()) == 0:
        try:
            rows[0], write(paths[-1]), assert_refused(rows)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_refused(rows)


def test_after_more_events_than_the_system_keeps(paths):
    rows = in_use(paths)
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2):
        os.close(os.open(paths[0], os.O_RDONLY))
    write(paths[-1])
    assert_refused(rows)


@pytest.mark.parametrize("is_pass", [False, True])
def test_without_watches_it_comes_in_turn_or_as_a_pass_ends(paths, monkeypatch, is_pass):
    monkeypatch.setattr(inotify._process_queue(), "_room", 0)
    rows = in_use(paths)
    write(paths[-1])
    rows[0]
    with refused(OSError, LAST):
        list(rl.Loader(rows.subset([0]), 1) if is_pass else (rows[0] for _ in paths))


def test_watches_go_with_their_rows(paths):
    def watched():
        listed = Path(f"/proc/self/fdinfo/{inotify._process_queue()._descriptor}").read_text()
        return sum(f" ino:{path.stat().st_ino:x} " in listed for path in paths)

    with in_use(paths):
        assert watched() == FILES
    gc.collect()
    with in_use(paths[:10]):
        assert watched() == 10


@pytest.mark.parametrize("paths", ["rowlane"], indirect=True)
def test_touched_packs_leave_doubt_once_they_have_settled(paths, monkeypatch):
    monkeypatch.setattr(container, "SETTLING_SECONDS", 0)
    rows = in_use(paths)
    container.note_use(paths[0]), os.utime(paths[1], (1, 1))
    assert rows._store._watch.doubted() == [1]
    assert rows[0]["values"] == VALUES[0]
    assert not rows._store._watch.doubted(of_all=True)
