"""Transfers of a GPU's memory, and `VRAM` in `rowlane.nixl`, between agents of this process."""

import sys

import numpy as np
import pytest
import torch
from gpu_targets import compiling
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from spans import spans_of
from support import refused

import rowlane as rl
from rowlane import nixl
from rowlane._transfer import limits
from rowlane._transfer.moving import gpu, staging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory and /proc")


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.delenv("ROWLANE_HOST", raising=False)


@pytest.fixture
def owner():
    with rl.Agent() as agent:
        yield agent


@pytest.fixture
def connect(owner):
    with rl.Agent() as agent:
        yield lambda via=None: agent.connect(owner.ticket(), via=via)


def counting(*shape, device, dtype=torch.float32):
    return torch.arange(np.prod(shape), device=device).view(shape).to(dtype)


@pytest.mark.parametrize("via", ["shm", "tcp", "nixl"])
def test_rows_move_between_devices(request, via):
    if via == "nixl":
        pytest.importorskip("nixl._bindings")
    # UCX sees through the simulation.
    needs = "torch_device" if via == "nixl" else "device", "owner", "connect"
    device, owner, connect = map(request.getfixturevalue, needs)
    table, out = counting(50, 300, device=device), torch.zeros(4, 300, device=device)
    owner.register("table", table, writable=True)
    peer, before = connect(via), table.clone()

    def gather():
        assert peer.gather("table", [7, -1, 7], out=out, at=[3, 0, 1]).result() is out

    stagings = spans_of("stage to device", gather)
    assert stagings[:1] == ([] if via == "nixl" else [{"bytes": 3600}])
    assert torch.equal(out, torch.stack([before[-1], before[7], 0 * before[0], before[7]]))
    values, versions = counting(300, 3, device=device).T, (out._version, table._version)
    peer.scatter("table", [2, 5, 2], values, notify=b"written")
    assert owner.notifications(timeout=60) == [b"written"]
    before[5], before[2] = values[1:]
    assert torch.equal(table, before)
    assert min(versions[0], table._version - versions[1]) > 0


def test_rows_and_bytes_move_into_a_slice_of_heads(device, owner, connect):
    table, cache = counting(5, 2, 3, device=device), torch.zeros(4, 6, 3, device=device)
    owner.register("table", table, writable=True)
    peer, expected = connect(), cache.clone()
    expected[3, 1:3], expected[0, 1:3], expected[1, 1:3] = table[1], table[2], table[0]
    peer.gather("table", [4, 2, 1], out=cache[:, 1:3], at=[3, 0, 3]).wait()
    peer.read("table", [(0, 24)], out=cache[:, 1:3], at=[(24, 24)]).wait()
    assert torch.equal(cache, expected)
    peer.scatter("table", [4], cache[:, 1:3], at=[0]).wait()
    assert torch.equal(table[4], table[2])


@pytest.mark.parametrize("size", [0, 8, 1 << 20])
@pytest.mark.parametrize("via", ["shm", "tcp"])
def test_a_region_whose_tensor_is_resized_is_refused(device, owner, connect, via, size):
    owner.register("table", table := counting(50, 3, device=device).clone(), writable=True)
    peer, rows = connect(via), np.zeros((1, 3), np.float32)
    assert peer.gather("table", [49], out=rows).result().tolist() == [[147, 148, 149]]
    table.untyped_storage().resize_(size)
    for event in peer.gather("table", [49], out=rows), peer.scatter("table", [49], rows):
        with refused(RuntimeError, "'table' has been resized or freed"):
            event.wait()


def test_one_transfer_mixes_the_host_files_and_the_device(device, owner, connect, tmp_path):
    sources = [counting(9, 3, device=device, dtype=torch.bfloat16), np.arange(9, dtype="i1")]
    np.arange(9).tofile(tmp_path / "file")
    for name, source in zip("abc", [*sources, tmp_path / "file"], strict=True):
        owner.register(name, source)
    owner.empty("d", 9, "int32")[:] = np.arange(9)
    outs = [sources[0].new_zeros(2, 3), torch.zeros(2, dtype=torch.int8, device=device)]
    outs += [np.zeros(2, np.int64), torch.zeros(2, dtype=torch.int32, device=device)]
    peer = connect()
    peer.gather(list("abcd"), [8, 1], out=outs).wait()
    assert [one.tolist() for one in outs] == [[[24, 25, 26], [3, 4, 5]], *[[8, 1]] * 3]
    assert peer.gather("d", [2, 3], out=outs[3]).result().tolist() == [2, 3]  # mapped


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(*[st.integers(0, most) for most in (99, 60, 40, 4)]), min_size=1, max_size=6
    ),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([2, 1 << 18]),
)
def test_any_bytes_move_and_the_last_of_overlapping_blocks_wins(
    device, owner, connect, monkeypatch, runs, word, pieces
):
    monkeypatch.setattr(staging, "PIECES_A_LAUNCH", pieces)
    descs = np.array(runs) * [word, word, word, 1]
    blocks = [(start + n * step, size) for start, size, step, count in descs for n in range(count)]
    places = np.array([at for start, size in blocks for at in range(start, start + size)], int)
    source = np.random.default_rng(0).integers(1, 256, len(places), np.uint8)
    expected, region = np.zeros(2400, np.uint8), torch.zeros(2400, dtype=torch.uint8, device=device)
    for place, byte in zip(places, source, strict=True):
        expected[place] = byte
    owner.register("bytes", region, writable=True)
    with connect() as peer:
        peer.write("bytes", descs, source)
        back = peer.read("bytes", descs, out=region.new_zeros(len(places))).result()
    owner.unregister("bytes")
    assert region.tolist() == expected.tolist()
    assert back.tolist() == expected[places].tolist()


def test_refusals_move_nothing_and_leave_the_peer_usable(device, owner, connect, monkeypatch):
    table, out = counting(4, 8, device=device), torch.zeros(2, 8, device=device)
    owner.register("table", table, writable=True)
    monkeypatch.setattr(limits, "MAX_STAGED_BYTES", 32)
    peer = connect()
    for transfer, builtin, message in [
        (lambda: peer.gather("table", [4], out=out[:1]), IndexError, "out of range"),
        (lambda: peer.gather("table", [0, 1], out=out), RuntimeError, "^a transfer stages at most"),
        (lambda: peer.scatter("table", [0, 1], np.ones((2, 8), "f4")), RuntimeError, "says: a tr"),
        (lambda: peer.gather("table", [0, 1], out=out[:1].expand(2, -1)), ValueError, "repeats"),
    ]:
        with refused(builtin, message):
            transfer().wait()
    assert not out.any()
    assert peer.gather("table", [0], out=out[:1]).result().tolist() == [list(range(8))]


def finish(agent, handle):
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)


def test_nixl_moves_vram_and_keeps_it_apart_from_dram(device):
    cache, pages = counting(100, 16, device=device), torch.zeros(100, 16, device=device)
    host, number = np.zeros((2, 16), np.float32), max(cache.get_device(), 0)
    cache.cpu()  # as with NIXL, the caller synchronises
    prefill, decode = nixl.nixl_agent("prefill"), nixl.nixl_agent("decode")
    registered = prefill.register_memory([(cache.data_ptr(), cache.nbytes, number, "")], "VRAM")
    decode.register_memory([(pages.data_ptr(), pages.nbytes, number, "")], "cuda")
    on_host = decode.register_memory([(host.ctypes.data, host.nbytes, 0, "")], "DRAM").trim()
    decode.add_remote_agent(prefill.get_agent_metadata())
    near, far = (
        decode.prep_xfer_dlist(name, np.array([[one.data_ptr(), 64, number, 64, 100]]), "VRAM")
        for name, one in (("", pages), ("prefill", cache))
    )
    finish(decode, decode.make_prepped_xfer("READ", near, [0, 1], far, [90, 3], b"read"))
    assert torch.equal(pages[:2], cache[[90, 3]])
    assert prefill.get_new_notifs() == {"decode": [b"read"]}
    finish(decode, decode.make_prepped_xfer("WRITE", near, [0], far, [1]))
    first_two = [(cache.data_ptr(), 128, number)]
    to_host = decode.initialize_xfer(
        "READ", on_host, decode.get_xfer_descs(first_two, "VRAM"), "prefill"
    )
    finish(decode, to_host)
    assert host.tolist() == cache[[0, 90]].tolist()

    with refused(nixl.nixlNotFoundError, "in no range"):
        decode.prep_xfer_dlist("prefill", first_two, "DRAM")
    with refused(nixl.nixlInvalidParamError, "at 0x8 are not"):
        decode.register_memory([(8, 8, number, "")], "VRAM")
    with refused(nixl.nixlNotSupportedError, "must lie on one GPU"):
        decode.register_memory([(pages.data_ptr(), 8, one, "") for one in (0, 1)], "VRAM")
    prefill.deregister_memory(registered)
    with refused(nixl.nixlNotFoundError, "outside what 'VRAM"):
        finish(decode, to_host)


def test_the_copy_compiles_for_both_vendors(device, owner, connect):
    owner.register("table", counting(4, 2, device=device))
    with compiling(gpu.copy_words) as assembly:
        assert connect().gather("table", [3], out=np.empty((1, 2), "f4")).result()[0, 1] == 7
    assert len(assembly) == 2
