"""Another program writes over a pack that is open."""

import functools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from support import assert_same, python, refused, write_parquet

import rowlane as rl
from rowlane._records import container

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gets the handler")

ROWS = 300_000
OVERWRITTEN = "rows.rowlane' was overwritten in place"
WRITES = {
    "smaller": "cp smaller $0",
    "larger": "cp larger $0",
    "same size": "cp alike $0",
    "emptied": ": > $0",
    "not truncated": "dd if=alike of=$0 conv=notrunc bs=1M status=none",
    "in the middle": "dd if=/dev/urandom of=$0 conv=notrunc bs=64K seek=20 count=9 status=none",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    for seed, (name, count) in enumerate(
        {"first": ROWS, "alike": ROWS, "smaller": 10, "larger": 2 * ROWS}.items()
    ):
        values = np.random.default_rng(seed).integers(0, 2**63, count)
        lists = pa.LargeListArray.from_arrays(np.arange(count + 1), values)
        rl.open({"x": values, "l": lists}).pack(["x", "l"], path=folder / name)
    assert (folder / "first").stat().st_size == (folder / "alike").stat().st_size
    return folder


@pytest.fixture
def path(folder, tmp_path):
    return shutil.copy2(folder / "first", tmp_path / "rows.rowlane")


@pytest.fixture
def shell(folder, path):
    return lambda line: subprocess.Popen(["sh", "-c", line, path], cwd=folder)


@pytest.mark.parametrize("write", WRITES)
def test_every_way_of_reading_names_the_file(folder, path, shell, write, monkeypatch):
    monkeypatch.setenv("ROWLANE_KERNELS", "triton")
    other = rl.open_packed(folder / "alike")
    reads = [
        lambda rows: rows[-1],
        lambda rows: rows.take(np.arange(ROWS)),
        lambda rows: rl.concat([other, rows]).take([-1]),
        lambda rows: next(iter(rl.Loader(rows, 1000))),
        lambda rows: rows.to("cpu"),
    ]
    opened = [rl.open_packed(path) for _ in reads]
    assert shell(WRITES[write]).wait() == 0
    for read, rows in zip(reads, opened, strict=True):
        for _ in range(2):
            with refused(OSError, OVERWRITTEN):
                read(rows)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": "block"}, {"transform": lambda batch, rng: batch}]
)
def test_a_loader_delivers_no_garbage(folder, path, shell, write, options):
    ours, theirs = (
        rl.Loader(rl.open_packed(one), 20_000, **options) for one in (path, folder / "first")
    )
    expected = list(theirs)
    next(iter(ours))

    def train():
        while True:
            ours.set_epoch(0)
            for got, batch in zip(ours, expected, strict=True):
                assert np.array_equal(got["x"], batch["x"])
                assert np.array_equal(got["l"].values, batch["x"])

    with shell(WRITES[write]), refused(OSError, OVERWRITTEN):
        train()


@pytest.mark.parametrize("line", ["touch $0", "cp smaller $0.new; mv $0.new $0", "rm $0"])
def test_what_leaves_the_bytes_alone_is_harmless(path, shell, line):
    rows = rl.open_packed(path)
    before = rows.take(np.arange(ROWS))
    assert shell(line).wait() == 0
    assert_same(rows.take(np.arange(ROWS)), before)


def test_only_a_foreign_touch_costs_checksums(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "SETTLING_SECONDS", 0)
    pack = functools.partial(rl.open(write_parquet(tmp_path / "a", {"x": [1, 2]})).pack, ["x"])
    rows, hashed, checksum = pack(), [], container.checksum
    path = rows._store.container.path
    os.utime(path, (1, 1))
    rows[0], pack()
    assert path.stat().st_mtime > 1
    monkeypatch.setattr(container, "checksum", lambda data: (hashed.append(1), checksum(data))[1])
    rows[0]
    assert not hashed
    os.utime(path)
    rows[0]
    once = len(hashed)
    rows[0]
    assert len(hashed) == once > 0


def test_handlers_that_come_later_are_replaced_and_still_get_other_faults(path, tmp_path):
    code = """
        import faulthandler, mmap, os, resource, sys, rowlane as rl
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        rows = rl.open_packed(sys.argv[1])
        faulthandler.enable()
        os.truncate(sys.argv[1], 0)
        try:
            rows[-1]
        except rl.Error as error:
            print(error, flush=True)
        with open(sys.argv[2], "w+b") as file:
            file.truncate(100)
            own = mmap.mmap(file.fileno(), 100)
            file.truncate(0)
            own[0]
    """
    done = subprocess.run(python(code, path, tmp_path / "own"), capture_output=True, text=True)
    assert OVERWRITTEN in done.stdout
    assert (done.returncode, done.stderr.count("Bus error")) == (-signal.SIGBUS, 1)


def test_a_block_that_was_never_read_is_not_called_damaged(path, shell, monkeypatch):
    monkeypatch.setattr(container, "VERIFIED_AT_ONCE_BYTES", 0)
    rows = rl.open_packed(path)
    assert shell(WRITES["in the middle"]).wait() == 0
    with refused(OSError, OVERWRITTEN):
        rows.take(np.arange(ROWS))
