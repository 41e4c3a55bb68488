"""Stores that fail on demand, through their real clients. All of them are on loopback."""

import contextlib
import datetime
import http.client
import json
import ssl
import subprocess
import sys
from types import SimpleNamespace

import fake_stores
import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.fs
import pytest
import vortex
from fake_stores import ACCOUNT, BUCKET, CUT_SHORT, HANG_UP, LOOPBACK
from support import refused, write_parquet

import rowlane as rl
from rowlane._formats import outages, statuses
from rowlane._formats.source_file import SourceFile
from rowlane._formats.vortex.foreign import ForeignFile

SECRET = "bm90LWZvci1tZXNzYWdlcw=="
EVERY_KIND, FOREVER = ["list", "stat", "read"], 10**9
TABLE = pa.table({"a": [1, 2, 3], "s": ["x", None, "y"]})
FORMATS = "parquet", "vortex", "feather", "a.csv"


def s3(endpoint):
    once = pa.fs.AwsStandardS3RetryStrategy(1)
    return pa.fs.S3FileSystem(
        access_key=ACCOUNT,
        secret_key=SECRET,
        endpoint_override=endpoint,
        scheme="http",
        region="us-east-1",
        retry_strategy=once,
    )


def google(endpoint):
    return pa.fs.GcsFileSystem(
        access_token=SECRET,
        credential_token_expiration=datetime.datetime(2200, 1, 1),
        endpoint_override=endpoint,
        scheme="http",
        retry_time_limit=datetime.timedelta(seconds=0.2),
    )


def azure(endpoint):
    return pa.fs.AzureFileSystem(
        ACCOUNT,
        account_key=SECRET,
        blob_storage_authority=endpoint,
        dfs_storage_authority=endpoint,
        blob_storage_scheme="http",
        dfs_storage_scheme="http",
    )


def web(endpoint):
    return fsspec.filesystem("http", cache_type="none", skip_instance_cache=True)


CLIENTS = {"S3": s3, "Google": google, "Azure": azure, "Web": web}


class Store:
    def __init__(self, name, port):
        self.endpoint = f"{LOOPBACK}:{port}"
        self.client = CLIENTS[name](self.endpoint)
        self.root = f"http://{self.endpoint}" if name == "Web" else BUCKET

    def open(self, pattern):
        return rl.open(f"{self.root}/{pattern}", filesystem=self.client)

    def fail(self, fault, kinds=EVERY_KIND, first=0, count=FOREVER):
        """Returns the requests since the last call, each with its fault."""
        with contextlib.closing(http.client.HTTPConnection(self.endpoint)) as connection:
            connection.request("PUT", "/", json.dumps([fault, kinds, first, first + count]))
            return json.load(connection.getresponse())

    def recover(self):
        """Returns how many requests failed."""
        return sum(fault is not None for _, fault in self.fail(None))


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    parquet = write_parquet(folder / "one" / "parquet", TABLE).read_bytes()
    vortex.io.write(TABLE, str(folder / "one" / "vortex"))
    pyarrow.feather.write_feather(TABLE, folder / "one" / "feather")
    # Longer than an error's text, which S3's client would otherwise have no room for.
    (folder / "one" / "a.csv").write_text("a,s\n1,x\n2,\n3,y\n" + "\n" * 100)
    (folder / "one" / "cut").write_bytes(parquet[:-20] + parquet[-8:])
    for name in "a", "b/c/d":
        write_parquet(folder / "nested" / name, TABLE)
    for day in 1, 2:
        write_parquet(folder / f"day={day}" / "a.parquet", TABLE)
    command, pipe = [sys.executable, fake_stores.__file__, folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as server:
        ports = json.loads(server.stdout.readline())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setenv("no_proxy", LOOPBACK)
            yield {name: Store(name, port) for name, port in ports.items()}


@pytest.fixture
def store(request, stores, monkeypatch):
    monkeypatch.setattr(outages, "FIRST_PAUSE_SECONDS", 0.001)
    stores[request.param].recover()
    return stores[request.param]


def on(*cases):
    return pytest.mark.parametrize(("store", "fault"), cases, indirect=["store"])


def assert_outlasts_each_request(store, fault, pattern, kinds=EVERY_KIND, count=1):
    expected = store.open(pattern).to_arrow()
    assert expected.select(["a", "s"]).slice(0, 3).to_pydict() == TABLE.to_pydict()
    store.recover()
    store.open(pattern).to_arrow()
    requests = sum(kind in kinds for kind, _ in store.fail(None))
    assert requests
    for first in range(requests):
        store.fail(fault, kinds, first, count)
        assert store.open(pattern).to_arrow() == expected
        assert store.recover()
    return expected


# Azure's client itself waits half a minute over any outage but a 429.
@on(("S3", 503), ("Azure", 429), ("Web", 503))
@pytest.mark.parametrize("format", FORMATS)
def test_an_outage_at_any_request_is_outlasted(store, fault, format):
    assert_outlasts_each_request(store, fault, f"one/{format}", count=2)


@on(*((name, fault) for name in ("S3", "Web") for fault in (408, 429, 500, HANG_UP, CUT_SHORT)))
def test_every_kind_of_outage_is_outlasted(store, fault):
    assert_outlasts_each_request(store, fault, "one/parquet", ["read"], count=2)


@on(("S3", 429), ("Azure", 429), ("Web", 503))
def test_a_folder_that_could_not_be_listed_loses_no_rows(store, fault):
    table = assert_outlasts_each_request(store, fault, "day=*/*.parquet", ["list"])
    assert table["day"].to_pylist() == [1, 1, 1, 2, 2, 2]


@on(("Google", 503))
def test_googles_folders_need_no_markers_and_outlast_an_outage(store, fault):
    assert store.open("day=*/*.parquet").to_arrow()["day"].to_pylist() == [1, 1, 1, 2, 2, 2]
    inside = pa.fs.SubTreeFileSystem(f"{BUCKET}/nested", store.client)
    assert len(rl.open("*", filesystem=inside)) == 6
    store.fail(fault, ["list"], count=2)
    assert len(store.open("nested")) == 6
    assert store.recover() == 2


# Google's client sleeps for up to a second after each failure.
@on(("Google", 503), ("Google", 429), ("Google", 408), ("Google", HANG_UP))
def test_googles_outages_are_outlasted(store, fault):
    for first in (0, 1) if fault == 503 else [1]:  # the download that opening begins, and a range
        store.fail(fault, ["read"], first, 1)
        assert store.open("one/parquet").to_arrow() == TABLE
        assert store.recover()


@on(*((name, status) for name in CLIENTS for status in (401, 403)))
@pytest.mark.parametrize("format", FORMATS)
def test_a_refusal_at_any_request_is_named_and_not_retried(store, fault, format, monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0)
    store.open(f"one/{format}").to_arrow()
    requests = [kind for kind, _ in store.fail(None)]
    trials = [(["read"], first) for first in range(requests.count("read"))]
    for kinds, first in (EVERY_KIND, 0), (EVERY_KIND, len(requests) // 2), *trials:
        store.fail(fault, kinds, first)
        with pytest.raises(rl.Error, match=f"{format}'.*({fault}|ACCESS_DENIED)") as caught:
            store.open(f"one/{format}").to_arrow()
        assert not isinstance(caught.value, ValueError | FileNotFoundError)
        assert not any(word in str(caught.value) for word in ("damaged", "failing for", SECRET))


@on(("S3", 503), ("Google", 503), ("Azure", 429), ("Web", 503))
def test_an_outage_that_lasts_is_named(store, fault, monkeypatch):
    dataset = store.open("one/parquet")
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.02)
    store.fail(fault, ["read"])
    with refused(OSError, f"parquet'.*({fault}|SLOW_DOWN|UNAVAILABLE).*failing for 0.02 s"):
        dataset.to_arrow()
    store.recover()
    assert dataset.to_arrow() == TABLE


@pytest.mark.parametrize("store", CLIENTS, indirect=True)
def test_damage_and_absence_are_still_called_so(store):
    with refused(ValueError, "truncated or damaged"):
        store.open("one/cut")
    with refused(FileNotFoundError, "no file matches"):
        store.open("one/absent")


@on(("S3", 403))
def test_a_refusal_is_no_damage_where_vortex_data_reads(store, fault):
    file = SourceFile(store.client, f"{BUCKET}/one/vortex", "a", "a")
    assert ForeignFile(file).schema().names == TABLE.schema.names
    store.fail(fault, ["read"])
    with refused(OSError, r"^cannot read 'a': AWS Error ACCESS_DENIED[\w ]*\.$"), file.reading():
        ForeignFile(file).schema()


@on(("Google", 503))
def test_googles_client_from_a_url_gives_up_in_time(store, fault):
    url = f"gs://anonymous@{BUCKET}/one/parquet?scheme=http&endpoint_override={store.endpoint}"
    (reader,) = rl.open(url)._union.readers
    options = reader.file.filesystem.__reduce__()[1][0]
    assert options["retry_time_limit"].total_seconds() < outages.PATIENCE_SECONDS


def caused(error, cause):
    error.__cause__ = cause
    return error


def error_with(name="Failure", **facts):
    error = type(name, (Exception,), {})()
    vars(error).update(facts)
    return error


@pytest.mark.parametrize(
    ("status", "passes"), [(403, False), (404, False), (429, True), (502, True)]
)
def test_the_status_is_found_where_other_clients_put_it(status, passes):
    s3fs = error_with(response={"ResponseMetadata": {"HTTPStatusCode": status}})
    gcsfs, adlfs = error_with(code=status), error_with(status_code=status)
    httpx = error_with(response=SimpleNamespace(status_code=status))
    for error in caused(OSError(16, "busy"), s3fs), gcsfs, adlfs, httpx:
        assert statuses.is_outage(error) == passes
        assert str(status) in statuses.words_of(error)


def test_a_lost_connection_passes_but_a_bad_certificate_does_not():
    azure = "Azure Error: [] Error while sending request. Failure when receiving data from the peer"
    assert statuses.is_outage(OSError(azure))
    lost = error_with("ClientConnectionError")
    assert statuses.is_outage(caused(FileNotFoundError(), lost))
    assert not statuses.is_outage(caused(lost, ssl.SSLCertVerificationError()))
