"""No part of a URL's secret reaches an error, its causes, a log or a trace."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import write_parquet

import rowlane as rl
from rowlane._secrets import shown

SECRETS = "hunter2", "Qx7Lm", "AKIAUSER"
URLS = [  # none of them gets as far as a connection
    "s3://AKIAUSER:hunter2/Qx7Lm@bucket/a.parquet",
    "s3://bucket/a.parquet?secret_key=hunter2",
    "s3://bucket/a.parquet?access_key=AKIAUSER&secret_key=hunter2/Qx7Lm",
    "https://localhost/a.parquet?X-Amz-Credential=AKIAUSER%2F2026&X-Amz-Signature=hunter2",
    "unknown://AKIAUSER:hunter2@host/a.parquet",
    "unknown://hunter2@host/a.parquet?token=Qx7Lm",
    "unknown://AKIAUSER:hunter2@Qx7Lm@host/a",
    "unknown://AKIAUSER:hunter2 'Qx7Lm@host/a",
    "unknown://AKIAUSER:hunter2#Qx7Lm@host/a",
    "unknown://AKIAUSER:hunter2'Qx7Lm@host/a",
    "unknown://AKIAUSER:hunter2@Qx7Lm/hunter2@host/a",
    "unknown://AKIAUSER:hunter2/x?Qx7Lm=hunter2@host/a",
    "unknown://host/a?download&token=hunter2",
    "unknown://host/a?hunter2",
    "unknown://host/a#access_token=hunter2",
    "simplecache::unknown://AKIAUSER:hunter2@host/a",
]


def assert_keeps_secrets(action, *arguments, **options):
    with pytest.raises(rl.Error) as caught:
        action(*arguments, **options)
    chain = [caught.value]
    for error in chain:
        chain += filter(None, [error.__cause__, error.__context__])
        assert not [one for one in SECRETS if one.lower() in f"{error} {error!r}".lower()], error


@pytest.mark.parametrize("url", URLS)
def test_a_url_that_fails_shows_no_secret(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rl.trace.record("trace"):
        for action in rl.open, rl.open_packed, rl.Features.load:
            assert_keeps_secrets(action, url)
        assert_keeps_secrets(rl.open, [Path(url)])
        assert_keeps_secrets(rl.open({"x": [1]}).pack, ["x"], path=url)
        if " " not in url:
            assert_keeps_secrets(rl.open({"x": [1]}).filter, url)
            logging.getLogger("job").warning("reading %s", url)
    assert not any(one.encode() in Path("trace").read_bytes() for one in SECRETS)


class Signed(MemoryFileSystem):
    """It takes the whole URL as a path, and quotes it when it fails, as HTTP's do."""

    is_down = False

    def _open(self, path, *arguments, **options):
        if Signed.is_down:
            raise RuntimeError(f"403 for {path.rpartition('=')[2]}")
        return super()._open(path, *arguments, **options)


def test_a_signed_url_shows_no_secret_when_a_later_read_fails(tmp_path, monkeypatch):
    name = f"{tmp_path.name}/a?v=1&signature=hunter2/Qx7Lm"
    Signed().pipe(name, write_parquet(tmp_path / "a", {"x": [1, None]}).read_bytes())
    with rl.trace.record(tmp_path / "trace"):
        dataset = rl.open(f"https://{name}", filesystem=Signed())
        assert dataset.schema.names == ["x"]
        assert_keeps_secrets(dataset.read, ["x"])
        monkeypatch.setattr(Signed, "is_down", True)
        assert_keeps_secrets(dataset.to_arrow)
        assert_keeps_secrets(dataset.pack, ["x"])
    assert b"hunter2" not in (tmp_path / "trace").read_bytes()


@pytest.mark.parametrize("command", [["inspect"], ["bench", "a"]])
def test_a_command_shows_no_secret(command):
    done = subprocess.run([sys.executable, "-m", "rowlane", *command, URLS[0]], capture_output=True)
    assert done.returncode
    assert b"bucket/a.parquet" in done.stderr
    assert not any(one.encode() in done.stdout + done.stderr for one in SECRETS)


@pytest.mark.parametrize(
    "location", ["s3://bucket/users/a@b.org/?.parquet", "file:///a@b", "a:b@c", "/x/a?b=1"]
)
def test_what_holds_no_secret_is_shown_whole(location):
    assert shown(location) == location
