import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pyarrow.compute as pc
import pytest
from support import python, refused, run_python, write_parquet

import rowlane as rl
from rowlane._dataset.cache import size_limit

# Stops for good at its first write of records, as a slow writer would at some point.
STALLED_WRITER = """
    import signal, sys, time
    import rowlane as rl
    from rowlane._writing.draft import Draft

    def stall(*arguments):
        print("writing", flush=True)
        time.sleep(100)

    Draft.write = stall
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    rl.open(sys.argv[1]).pack(["a"])
"""


@pytest.fixture
def source(tmp_path):
    return write_parquet(tmp_path / "source", {"a": np.arange(1000)})


def values(rows):
    return rows.take(np.arange(len(rows)))["a"].tolist()


@pytest.mark.parametrize("placed", [False, True])
def test_a_pack_is_reused_until_its_file_changes(source, tmp_path, cache, placed):
    path = tmp_path / "out" / "rows" if placed else None
    first = rl.open(source).pack(["a"], path=path)
    (file,) = (path.parent if placed else cache).iterdir()
    written = file.stat()
    assert values(rl.open(source).pack(["a"], path=path)) == values(first)
    assert file.stat().st_ino == written.st_ino

    before = source.stat()
    write_parquet(source, {"a": np.arange(1000)[::-1]})
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert values(rl.open(source).pack(["a"], path=path)) == list(range(999, -1, -1))
    assert values(first) == list(range(1000))


def test_the_key_covers_filter_split_and_features(source, cache):
    dataset, long = rl.open(source), list(range(100))
    filters = [pc.field("a").isin([*long[:50], odd, *long[50:]]) for odd in (500, 600)]
    assert [values(dataset.filter(one).pack(["a"]))[-1] for one in filters] == [500, 600]
    sides = [
        *dataset.split([0.5, 0.5]),
        *dataset.split([0.5, 0.5], seed=1),
        *dataset.split([0.5, 0.5], by="a"),
    ]
    for side in sides:
        assert values(side.pack(["a"])) == side.read(["a"])["a"].tolist()
    for feature, first in (rl.vocab("a", values=[0]), 2), (rl.vocab("a", values=[1]), 1):
        assert dataset.pack({"a": feature})[0]["a"] == first
    assert len(list(cache.iterdir())) == 10


def test_data_from_memory_is_never_looked_up(tmp_path, cache):
    for path in None, tmp_path / "rows":
        array = np.arange(3)
        dataset = rl.open({"a": array})
        dataset.pack(["a"], path=path)
        array[0] = 9
        assert values(dataset.pack(["a"], path=path)) == [9, 1, 2]
    assert list(cache.iterdir()) == []


def test_a_path_never_overwrites_what_is_not_a_pack(source, tmp_path):
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(source)
    for path in source, tmp_path / "link", tmp_path:
        with refused(FileExistsError, "is not a pack"):
            rl.open(source).pack(["a"], path=path)
    assert source.read_bytes() == before


def test_a_damaged_pack_in_the_cache_is_made_again(source, cache):
    rl.open(source).pack(["a"]).close()
    (file,) = cache.iterdir()
    os.truncate(file, 5000)
    assert values(rl.open(source).pack(["a"])) == list(range(1000))


def test_others_finish_when_the_writer_is_killed(source, cache):
    waiter = """
        import sys, rowlane as rl
        dataset = rl.open(sys.argv[1])
        print("packing", flush=True)
        print(dataset.pack(["a"]).take(range(1000))["a"].tolist())
    """
    with subprocess.Popen(python(STALLED_WRITER, source), stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"writing\n"
        others = [
            subprocess.Popen(python(waiter, source), stdout=subprocess.PIPE, text=True)
            for _ in range(3)
        ]
        assert [other.stdout.readline() for other in others] == ["packing\n"] * 3
        time.sleep(0.3)
        assert all(path.name.startswith(".") for path in cache.iterdir())
        writer.kill()
    for other in others:
        with other:
            assert other.stdout.read() == f"{list(range(1000))}\n"
    assert [path.suffix for path in cache.iterdir()] == [".rowlane"]


def test_ctrl_c_leaves_nothing(source, cache):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(python(STALLED_WRITER, source), **pipes) as writer:
        writer.stdout.readline()
        writer.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in writer.stderr.read()
    assert list(cache.iterdir()) == []


def test_a_full_disk_is_named(tmp_path, cache):
    source = write_parquet(tmp_path / "big", {"a": np.random.default_rng(0).random(100_000)})
    code = """
        import resource, sys, rowlane as rl
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            rl.open(sys.argv[1]).pack(["a"])
        except OSError as error:
            print(isinstance(error, rl.Error), error)
    """
    message = run_python(code, source)
    assert message.startswith(f"True cannot write a pack to '{cache}")
    assert "Free some space, or set ROWLANE_CACHE" in message
    assert list(cache.iterdir()) == []


def test_a_cache_that_cannot_be_made_is_named(source, monkeypatch):
    monkeypatch.setenv("ROWLANE_CACHE", str(source / "cache"))
    with refused(OSError, "Set ROWLANE_CACHE"):
        rl.open(source).pack(["a"])


def pack_as(source, name, **options):
    """Packs of one size, which their one feature's name tells apart."""
    return rl.open(source).pack({name: "a"}, **options)


def kept(cache):
    return "".join(
        sorted(name for path in cache.iterdir() for name in rl.open_packed(path).features)
    )


def test_the_least_recently_used_pack_goes_first(source, cache, monkeypatch):
    monkeypatch.setenv("ROWLANE_CACHE_SIZE", str(3 * pack_as(source, "a").nbytes))
    for name in "bca":
        time.sleep(0.02)  # file times are coarse
        pack_as(source, name)
    assert kept(cache) == "abc"
    pack_as(source, "d")
    assert kept(cache) == "acd"


def test_a_pack_in_use_is_never_evicted(source, cache, monkeypatch):
    monkeypatch.setenv("ROWLANE_CACHE_SIZE", "0")
    written = pack_as(source, "a")
    pack_as(source, "b")
    joined = rl.concat([pack_as(source, "b")])
    with pack_as(source, "c") as rows:
        next(underway := iter(rl.Loader(rows, 10)))
    holder = """
        import sys, rowlane as rl
        rows = rl.open(sys.argv[1]).pack({"d": "a"})
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(holder, source), **pipes) as other:
        other.stdout.readline()
        pack_as(source, "e")
        assert kept(cache) == "abcde"
        other.kill()
    written.close()
    joined.close()
    pack_as(source, "f")
    assert kept(cache) == "cf"
    assert len(list(underway)) == 99


def test_a_pack_that_the_user_placed_is_never_evicted(source, cache, tmp_path, monkeypatch):
    pack_as(source, "a")
    (link,) = cache.iterdir()
    link.symlink_to(link.rename(tmp_path / "moved"))
    pack_as(source, "b", path=cache / "mine.rowlane")
    pack_as(source, "c", path=cache / f"{'0' * 32}.rowlane")
    monkeypatch.setenv("ROWLANE_CACHE_SIZE", "0")
    for name in "de":
        pack_as(source, name)
    assert kept(cache) == "abce"


def test_the_limit_and_its_setting(source, cache, monkeypatch):
    assert size_limit(10**15) == pytest.approx((10**15 + shutil.disk_usage(cache).free) / 2, 1e-5)
    for text, size in ("200GB", 2e11), ("1.5 TiB", 1.5 * 2**40), ("7k", 7e3), ("inf", np.inf):
        monkeypatch.setenv("ROWLANE_CACHE_SIZE", text)
        assert size_limit(0) == size
    for text in "-1", "lots", "5 iB", "nan":
        monkeypatch.setenv("ROWLANE_CACHE_SIZE", text)
        with refused(ValueError, f"ROWLANE_CACHE_SIZE must be.*{text}"):
            pack_as(source, "a")
    assert list(cache.iterdir()) == []
