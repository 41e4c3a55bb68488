"""Nothing that is written replaces a file of another kind, or lets more people read it."""

import os
import stat
import tempfile
from pathlib import Path

import pytest
from support import refused, write_parquet

import rowlane as rl
from rowlane._dataset import cache as caching

WRITERS = {
    "features": lambda path: rl.open({"x": [1]}).fit(["x"]).save(path),
    "pack": lambda path: rl.open({"x": [1]}).pack(["x"], path=path),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@each_writer
def test_a_file_of_another_kind_is_left_alone(tmp_path, write):
    data = write_parquet(tmp_path / "data.parquet", {"x": [5]})
    (tmp_path / "link").symlink_to(data)
    os.mkfifo(tmp_path / "pipe")
    next(one for one in WRITERS.values() if one is not write)(tmp_path / "other")
    for name in "data.parquet", "link", "pipe", "other", ".":
        with refused(FileExistsError, "left alone"):
            write(tmp_path / name)
    assert rl.open(data).read(["x"])["x"] == 5


@each_writer
@pytest.mark.parametrize("before", [0o600, 0o640, 0o666])
def test_a_replaced_file_keeps_its_permissions(tmp_path, write, before):
    (path := tmp_path / "a").touch()
    path.chmod(before)
    for _ in range(2):
        write(path)
        assert (mode(path), path.stat().st_size > 0) == (before, True)


@as_root
@each_writer
def test_a_replaced_file_keeps_its_owners(tmp_path, write):
    write(path := tmp_path / "a")
    os.chown(path, 1234, 5678)
    write(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@each_writer
def test_a_tilde_is_home_and_a_url_is_refused(tmp_path, monkeypatch, write):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write("~/a")
    assert (rl.open_packed if write is WRITERS["pack"] else rl.Features.load)("~/a")
    for url in "s3://bucket/a", Path("s3://bucket/a"):
        with refused(ValueError, "local path"):
            write(url)
    assert os.listdir(tmp_path) == ["a"]


def test_a_cached_pack_is_for_its_owner_alone(tmp_path, cache, monkeypatch):
    dataset = rl.open(write_parquet(tmp_path / "a", {"x": [1], "y": [2]}))
    dataset.pack(["x"]).close()
    (pack,) = cache.iterdir()
    assert mode(pack) == 0o600
    older = pack.rename(cache / f"{pack.name[:32]}.rowlane")
    older.chmod(0o644)
    dataset.pack(["y"])
    assert mode(older) == 0o600
    monkeypatch.delenv("ROWLANE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    dataset.pack(["x"])
    assert mode(caching.cache_folder()) == 0o700


def test_a_link_in_the_cache_destroys_nothing(tmp_path, cache):
    dataset = rl.open(data := write_parquet(tmp_path / "a", {"x": [1]}))
    dataset.pack(["x"]).close()
    (pack,) = cache.iterdir()
    pack.unlink()
    pack.symlink_to(data)
    with refused(FileExistsError, "left alone"):
        dataset.pack(["x"])


@as_root
def test_users_who_share_a_cache_are_not_in_each_others_way(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o1777)
        monkeypatch.setenv("ROWLANE_CACHE", name)
        dataset = rl.open(write_parquet(folder / "a", {"x": [1]}))
        dataset.pack(["x"])[0]
        for user in 1234, 5678:
            os.seteuid(user)
            try:
                caching.clear_cache()
                assert dataset.pack(["x"])[0]["x"] == 1
                assert [path.stat().st_uid for path in caching.cached_packs()] == [user]
            finally:
                os.seteuid(0)
        assert [mode(path) for path in folder.glob("*.rowlane")] == [0o600] * 3
