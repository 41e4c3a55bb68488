"""Parquet, Vortex, arrays and text on a real S3 server."""

import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import object_store
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import vortex
from object_store import ACCESS_KEY, LOOPBACK, REGION, SECRET_KEY, Relay, Server
from support import assert_same, refused

import rowlane as rl
from rowlane._formats import outages

pytestmark = pytest.mark.skipif(object_store.WEED is None, reason="SeaweedFS is not installed")

FORMATS = ["parquet", "vortex"]
ROWS, COLUMNS = 1_100_000, ["a", "b"]  # enough for two parts of a remote Vortex file


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in object_store.ENVIRONMENT.items():
            patch.setenv(name, value)
        server = Server(tmp_path_factory.mktemp("s3"))
        server.start()
        yield server
        server.kill()


@pytest.fixture
def relay(server):
    relay = Relay(server.port)
    yield relay
    relay.close()


@pytest.fixture
def s3(server, relay):
    return server.client(relay.port)


@pytest.fixture(scope="module")
def upload(server, tmp_path_factory):
    def upload(name, columns):
        path = tmp_path_factory.mktemp("object") / "file"
        if name.endswith("vortex"):
            vortex.io.write(pa.table(columns), str(path))
        else:
            options = {"compression": None, "use_dictionary": False, "write_statistics": False}
            pq.write_table(pa.table(columns), path, 300_000, **options)
        server.put(f"data/{name}", path.read_bytes())
        return path.stat().st_size

    return upload


@pytest.fixture(scope="module")
def large(upload):
    """The columns of large.parquet and large.vortex."""
    columns = {name: np.random.default_rng(ord(name)).integers(0, 2**20, ROWS) for name in COLUMNS}
    for kind in FORMATS:
        upload(f"large.{kind}", columns)
    return columns


def url(relay, path, user=""):
    options = f"endpoint_override={LOOPBACK}:{relay.port}&scheme=http&region={REGION}"
    return f"s3://{user}data/{path}?{options}"


def read_sizes(relay):
    ranges = re.findall(r"range: bytes=(\d+)-(\d+)", "".join(relay.requests), re.IGNORECASE)
    return [int(last) + 1 - int(first) for first, last in ranges]


def at_next_read(relay, action):
    """Runs once, after a client has asked for data and before the server hears of it."""
    once = threading.Lock()
    relay.on_request = lambda head: head[:3] == "GET" and once.acquire(False) and action()
    return once


@pytest.mark.parametrize("kind", FORMATS)
def test_a_url_and_a_file_system_give_the_same_rows(kind, large, relay, s3, cache):
    indices = [ROWS - 1, 0, 299_999]
    expected = {name: values[indices] for name, values in large.items()}
    by_url = rl.open(url(relay, f"large.{kind}"))
    assert_same(by_url.read(COLUMNS), large)
    assert_same(by_url.take(indices, COLUMNS), expected)
    assert_same(by_url.pack(COLUMNS).take(indices), expected)
    for path in f"data/large.{kind}", f"s3://data/l?rge.{kind}":
        relay.requests.clear()
        assert_same(rl.open(path, filesystem=s3).pack(COLUMNS).take(indices), expected)
        assert sum(read_sizes(relay)) < 200_000, "only footers are read to find the cached pack"
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors"])
def test_shards_of_arrays(kind, server, relay, cache):
    def put(number, values):
        file = io.BytesIO()
        if kind == "npy":
            np.save(file, values)
        elif kind == "npz":
            np.savez(file, values=values)
        else:
            file.write(safetensors.numpy.save({"values": values}))
        server.put(f"data/shards/{number}.{kind}", file.getvalue())

    whole, some = np.arange(1 << 20, dtype="i4").reshape(-1, 256), [4095, 0, 3000]
    put(0, whole[:3000])
    put(1, whole[3000:])
    dataset = rl.open(url(relay, f"shards/*.{kind}"))
    assert_same(dataset.take(some, ["values"])["values"], whole[some])
    assert sum(read_sizes(relay)) < 50_000, "only headers and these rows are read"
    for _ in range(2):
        assert_same(dataset.pack(["values"]).take(some)["values"], whole[some])
    assert len(list(cache.iterdir())) == 1
    with refused(ValueError, "not on a local file system.*dataset.pack"):
        dataset.in_place(["values"])
    put(1, -whole[3000:])
    with refused(OSError, f"1.{kind}' changed"):
        dataset.take(some, ["values"])


def test_a_vortex_scan_makes_few_large_requests(large, relay, s3):
    dataset = rl.open("data/large.vortex", filesystem=s3)
    assert len(read_sizes(relay)) <= 2
    size = s3.get_file_info("data/large.vortex").size
    for columns in COLUMNS, COLUMNS[:1]:
        relay.requests.clear()
        batches = list(dataset.scan(columns, batch_rows=4096))
        assert_same(np.concatenate([batch["a"] for batch in batches]), large["a"])
        sizes = read_sizes(relay)
        assert 0 < len(sizes) <= 2 * len(columns), "one for each column of each part, at most"
        assert sum(sizes) <= 1.05 * size * len(columns) / len(COLUMNS)
        assert len(relay.requests) <= 10 + len(sizes)


def test_a_listing_of_several_pages(server, upload, relay):
    """A page has 1,000 keys, and these files lie at both ends of two."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: server.put(f"data/paged/_{n}.crc", b""), range(1001)))
    names = ["A.parquet", "day=1/z.vortex", "day=2/hour=3/a.parquet", "z.vortex"]
    for number, name in enumerate(names):
        upload(f"paged/{name}", {"n": [number]})
    table = rl.open(url(relay, "paged")).to_arrow(["n", "day"])
    assert table.to_pydict() == {"n": [0, 1, 2, 3], "day": [None, 1, 2, None]}
    assert any("continuation-token" in head for head in relay.requests)
    assert rl.open(url(relay, "paged/**/*.vortex")).read(["n"])["n"].tolist() == [1, 3]


@pytest.mark.parametrize("kind", FORMATS)
def test_an_object_that_changes_is_never_mixed_with_the_old(kind, upload, relay, s3):
    """Same size, same footer, and mostly within the same second."""
    name, old = f"changing.{kind}", np.random.default_rng(0).integers(0, 2**62, 20_000)
    new = np.r_[old[1], old[0], old[2:]]
    sizes = {upload(name, {"a": old})}
    for values in new, old, new:
        dataset = rl.open(f"data/{name}", filesystem=s3)
        at_next_read(relay, lambda values=values: sizes.add(upload(name, {"a": values})))
        with refused(OSError, f"{name}' changed or vanished"):
            dataset.read(["a"])
        assert rl.open(f"data/{name}", filesystem=s3).pack(["a"])[0]["a"] == values[0]
    assert len(sizes) == 1
    dataset = rl.open(f"data/{name}", filesystem=s3)
    s3.delete_file(f"data/{name}")
    with refused(OSError, "changed or vanished"):
        dataset.read(["a"])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_scan_outlasts_a_restart(kind, large, server, relay, s3):
    scan = rl.open(f"data/large.{kind}", filesystem=s3).scan(COLUMNS)
    batches, restart = [next(scan)], threading.Timer(2, server.start)  # past the client's retries
    killed = at_next_read(relay, lambda: (server.kill(), restart.start()))
    try:
        batches += scan
    finally:
        restart.join()
    assert killed.locked()
    assert_same({name: np.concatenate([one[name] for one in batches]) for name in COLUMNS}, large)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_store_that_stays_away_is_named(kind, large, server, relay, monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.2)
    impatient = server.client(relay.port, retry_strategy=pa.fs.AwsStandardS3RetryStrategy(1))
    dataset = rl.open(f"data/large.{kind}", filesystem=impatient)

    def hang_up(head):
        if head.startswith("GET"):
            raise ConnectionResetError

    relay.on_request = hang_up
    with refused(OSError, rf"large\.{kind}'.*failing for 0.2 s"):
        dataset.read(COLUMNS)
    relay.on_request = lambda head: None
    assert_same(dataset.read(COLUMNS), large)


def test_refusals_are_quick_and_keep_the_secret(large, relay):
    with refused(FileNotFoundError, "no file matches 's3://data/none"):
        rl.open(url(relay, "none/*.parquet", f"{ACCESS_KEY}:{SECRET_KEY}@"))
    with pytest.raises(rl.Error, match="ACCESS_DENIED") as caught:
        rl.open(url(relay, "large.parquet", f"{ACCESS_KEY}:wrong-secret@"))
    assert "secret" not in str(caught.value)


def test_text_is_fetched_once_and_then_found_in_the_cache(server, s3, relay):
    numbers = np.random.default_rng(0).integers(0, 2**60, 300_000)
    server.put(path := "data/text/a.csv.zst", "\n".join(["a", *map(str, numbers)]).encode())
    size = s3.get_file_info(path).size  # pyarrow has compressed it
    for most in 1.2 * size, 0.1 * size:
        relay.requests.clear()
        rows = rl.open("data/text", filesystem=s3).pack(["a"])
        assert_same(rows.take(np.arange(len(numbers)))["a"], numbers)
        ranges = re.findall(r"bytes=(\d+)-(\d+)", "".join(relay.requests))
        assert 0 < sum(int(last) - int(first) for first, last in ranges) < most
