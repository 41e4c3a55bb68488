"""Where rowlane.nixl goes beyond the wheel, or refuses what that allows."""

import contextlib
import gc
import inspect
import mmap
import pickle
import re
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nixl_api.client import OWNER, Client
from nixl_api.programs import finish, notifications
from support import ROOT, refused
from transfer.processes import until

from rowlane import nixl
from rowlane._system.memory import address
from rowlane.nixl import _memory, _remotes


def test_arguments_have_the_wheels_names_and_what_is_missing_is_listed(agent):
    page = (ROOT / "docs" / "nixl.md").read_text().partition("## Not supported")[2].split("##")[0]
    missing = {name for name in dir(agent) if getattr(agent, name).__doc__ == "Not supported."}
    assert missing == set(re.findall(r"`([a-z_]+)`", page))
    for name in missing:
        with refused(nixl.nixlNotSupportedError, name):
            getattr(agent, name)("any", arguments=1)
    wheel = pytest.importorskip("nixl._api")
    for kind in "nixl_agent", "nixl_agent_config":
        for name, method in inspect.getmembers(getattr(wheel, kind), inspect.isfunction):
            if name == "__init__" or not (name.startswith("_") or name in missing):
                ours = getattr(getattr(nixl, kind), name)
                assert list(inspect.signature(ours).parameters) == list(
                    inspect.signature(method).parameters
                )


def test_lists_convert_both_ways_and_take_strides(agent):
    descs = agent.get_xfer_descs(np.array([[64, 8, 1, 16, 3], [8, 4, 2, 4, 1]]), "DRAM")
    assert list(descs) == [(64, 8, 1), (80, 8, 1), (96, 8, 1), (8, 4, 2)]
    registration = agent.get_reg_descs(descs)
    assert registration[3] == (8, 4, 2, b"")
    assert registration._columns().addresses is descs._columns().addresses
    assert agent.get_xfer_descs(registration) == registration.trim() == descs
    registration.remDesc(0)
    assert (descs.descCount(), pickle.loads(pickle.dumps(registration))) == (4, registration)
    with refused(IndexError, "index 4 is out of range"):
        descs[4]


def test_nothing_is_unpickled(agent, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    for parse in agent.deserialize_descs, agent.add_remote_agent:
        with refused(nixl.nixlMismatchError, "not"):
            parse(pickle.dumps(Trap()))
    assert not (tmp_path / "sprung").exists()


def test_no_index_wraps_or_is_rounded(client):
    near = client.agent.prep_xfer_dlist("", client.registered.trim())
    for indices in (
        np.array([2**32]),
        np.array([2**63], "u8"),
        [2**32],
        [2**64],
        np.array([-(2**32)]),
    ):
        with refused(nixl.nixlInvalidParamError, "out of range"):
            client.agent.make_prepped_xfer("READ", near, indices, near, [0])
    with refused(TypeError, "must be integers"):
        client.agent.make_prepped_xfer("READ", near, np.array([0.5]), near, [0])


@pytest.mark.parametrize("adds_again", [False, True])
def test_a_stopped_peer_fails_its_transfers_and_works_once_it_resumes(
    spawn, monkeypatch, adds_again
):
    with monkeypatch.context() as patch:  # also for a second dial, if the first has failed by then
        patch.setattr(_remotes, "SILENCE_SECONDS", 0.3)
        client = Client(spawn(bare=True))
        agent, write = client.agent, client.handle("WRITE")
        with client.owner.stopped():
            with contextlib.suppress(nixl.nixlRemoteDisconnectError):
                agent.send_notif("owner", b"lost")
            with refused(nixl.nixlRemoteDisconnectError, r"0\.3 seconds"):
                finish(agent, write)
    if adds_again:
        agent.add_remote_agent(client.owner.get("agent.get_agent_metadata()"))
    assert finish(agent, write) == "DONE"
    agent.send_notif("owner", b"after")
    assert finish(agent, client.handle("READ")) == "DONE"
    assert client.owner.get("table.all(), agent.get_new_notifs()") == (1, {"client": [b"after"]})


def test_a_dead_peer_stays_an_error_until_another_takes_its_name(client, spawn):
    client.owner.kill()
    for _ in range(2):
        with refused(nixl.nixlRemoteDisconnectError, "."):
            finish(client.agent, client.handle("READ"))
        with refused(nixl.nixlRemoteDisconnectError, "."):
            client.agent.send_notif("owner", b"")
    metadata, client.remote = spawn(bare=True).run(
        OWNER, "agent.get_agent_metadata(), table.ctypes.data"
    )
    client.agent.add_remote_agent(metadata)
    assert finish(client.agent, client.handle("READ")) == "DONE"


def test_an_owner_who_never_collects_fails_no_transfer_and_keeps_the_newest(client):
    client.owner.run("from rowlane._transfer import limits; limits.MAX_WAITING_NOTIFICATIONS = 3")
    client.owner.run("agent.get_new_notifs()")  # which looks at the limits again
    for number in range(8):
        assert finish(client.agent, client.handle("READ", notif_msg=str(number))) == "DONE"
    client.owner.run("""
        try:
            agent.get_new_notifs()
        except nixl.nixlBackendError as error:
            said = str(error)
    """)
    assert "the oldest 5 notifications" in client.owner.get("said")
    assert client.owner.get("agent.get_new_notifs()") == {"client": [b"5", b"6", b"7"]}


def test_seventy_thousand_notifications_wait(agent):
    with ThreadPoolExecutor() as pool:  # each call looks at its stack, and pytest's is deep
        pool.submit(list, map(agent.send_notif, ["alone"] * 70_000, map(str, range(70_000))))
    assert agent.get_new_notifs()["alone"] == [b"%d" % number for number in range(70_000)]


def test_every_backend_moves_memory_and_an_unknown_one_is_refused(agent, caplog):
    for backend in agent.get_plugin_list():
        own = nixl.nixl_agent("own", nixl.nixl_agent_config(backends=[backend, "OBJ"]))
        near, far = (own.register_memory(one) for one in (torch.zeros(4), torch.ones(4)))
        finish(own, handle := own.initialize_xfer("READ", near.trim(), far.trim(), "own"))
        assert (own.query_xfer_backend(handle), near._tensors[0].sum()) == (backend, 4)
        assert own.get_backend_mem_types(backend) == own.get_plugin_mem_types(backend) != []
        assert own.get_backend_params(backend) == own.get_plugin_params(backend) == {}
    assert "no backend 'OBJ'" in caplog.text
    with refused(nixl.nixlNotFoundError, "no backend 'OBJ'. Choose from"):
        nixl.nixl_agent("none", nixl.nixl_agent_config(backends=["OBJ"]))


def test_the_device_of_a_file_by_path_is_never_taken_for_a_descriptor(agent, tmp_path):
    memory = agent.register_memory(torch.full([8], 7, dtype=torch.uint8)).trim()
    with open(tmp_path / "bystander", "wb") as bystander:
        row = 0, 8, bystander.fileno(), f"rw,create,direct:{tmp_path / 'page'}"
        page = agent.register_memory([row], "FILE")
        finish(agent, write := agent.initialize_xfer("WRITE", memory, page.trim(), "alone"))
        with refused(nixl.nixlInvalidParamError, "is in use"):
            agent.register_memory([(0, 8, bystander.fileno(), "")], "FILE")
        with refused(nixl.nixlBackendError, "No such file"):
            agent.register_memory([(0, 8, 99, row[3]), (0, 8, 1, f"rw:{tmp_path}/no")], "FILE")
        agent.deregister_memory(page)
        assert tmp_path / "page" not in map(Path.resolve, Path("/proc/self/fd").iterdir())
        with refused(nixl.nixlNotFoundError, "."):
            finish(agent, write)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert files == {"bystander": b"", "page": bytes([7] * 8)}


def test_partial_metadata_adds_up_and_an_agent_can_have_itself_removed(agent):
    listening = nixl.nixl_agent("target", nixl.nixl_agent_config(True, True, 0))
    host, port = listening._listener._socket.getsockname()
    parts = [agent.register_memory(torch.ones(4)) for _ in range(2)]
    for sent, known in zip(parts, [[True, False], [True, True]], strict=True):
        agent.send_partial_agent_metadata(sent, ip_addr=host, port=port)
        assert [listening.check_remote_metadata("alone", one.trim()) for one in parts] == known
    nixl.nixl_agent("alone").invalidate_local_metadata(host, port)
    assert listening.check_remote_metadata("alone")
    agent.invalidate_local_metadata(host, port)
    assert not listening.check_remote_metadata("alone")


def test_the_bindings_agent_moves_memory_and_notifies():
    bind, tensors = nixl._api.nixlBind, [torch.zeros(4), torch.ones(4)]
    agents, lists = [bind.nixlAgent(name, bind.nixlAgentConfig()) for name in "ab"], []
    for one, tensor in zip(agents, tensors, strict=True):
        lists.append(bind.nixlRegDList(bind.DRAM_SEG, [(tensor.data_ptr(), 16, 0, "")]))
        assert one.registerMem(lists[-1], [one.createBackend("UCX", {})]) == bind.NIXL_SUCCESS
    assert agents[0].loadRemoteMD(agents[1].getLocalMD()) == b"b"
    handle = agents[0].createXferReq(bind.NIXL_READ, *(one.trim() for one in lists), "b", "read")
    agents[0].postXferReq(handle)
    until(lambda: agents[0].getXferStatus(handle) == bind.NIXL_SUCCESS)
    assert (tensors[0].sum(), agents[1].getNotifs({"a": [b""]})) == (4, {"a": [b"", b"read"]})


def test_an_active_transfer_cannot_be_reposted_and_stops_when_released(client, agent):
    handle = client.handle("READ", 200_000)
    assert client.agent.transfer(handle) == "PROC"
    until(lambda: not client.buffer.any())
    with refused(nixl.nixlRepostActiveError, "under way"):
        client.agent.transfer(handle)
    with refused(nixl.nixlInvalidParamError, "another agent"):
        agent.check_xfer_state(handle)
    client.agent.release_xfer_handle(handle)
    client.buffer.fill(3)
    with refused(nixl.nixlInvalidParamError, "released"):
        client.agent.check_xfer_state(handle)
    assert finish(client.agent, client.handle("WRITE")) == "DONE"
    assert client.owner.get("table.min(), table.max()") == (3, 3)


def test_deregistered_memory_is_out_of_reach_of_older_handles(client):
    read, write = client.handle("READ"), client.handle("WRITE")
    client.owner.run("agent.deregister_memory(registered)")
    with refused(nixl.nixlNotFoundError, "says: a block at 0x"):
        finish(client.agent, write)
    client.owner.run("agent.register_memory(registered)")
    client.agent.deregister_memory(client.registered)
    with refused(nixl.nixlNotFoundError, "a block at 0x"):
        finish(client.agent, read)
    assert client.buffer.all()
    assert not client.owner.get("table.any()")


def test_deregistering_waits_for_a_transfer_in_flight(client):
    client.agent.transfer(handle := client.handle("READ", 200_000))
    until(lambda: not client.buffer.any())
    leaving = threading.Thread(target=client.agent.deregister_memory, args=[client.registered])
    leaving.start()
    leaving.join(0.1)
    assert leaving.is_alive()
    handle.release()
    leaving.join()


def test_a_forked_child_is_refused_and_does_not_wait_for_its_parents_transfers(client):
    client.agent.transfer(handle := client.handle("READ", 200_000))
    until(lambda: not client.buffer.any())
    code = """
        import functools, signal
        report, told = os.pipe()
        if (child := os.fork()) == 0:
            signal.alarm(10)
            for use in [
                functools.partial(agent.deregister_memory, registered),
                functools.partial(agent.register_memory, registered),
                functools.partial(agent.send_notif, "owner", b""),
                agent.get_agent_metadata,
            ]:
                try:
                    use()
                except rl.Error as error:
                    os.write(told, str(error).encode())
            os._exit(0)
        os.close(told), os.waitpid(child, 0)
    """
    words = client.owner.run(code, "open(report).read()")
    handle.release()
    assert words.count("belongs to the parent process") == 4


def test_unmapped_memory_is_refused_and_read_only_memory_is_never_written(agent):
    pages = [mmap.mmap(-1, 4096, prot=rights) for rights in (0, mmap.PROT_READ)]
    forbidden, read_only = (address(np.frombuffer(page, np.uint8)) for page in pages)
    for start, size in (8, 8), (forbidden, 1), (read_only, 2**46), (2**63 - 1, 2):
        with refused(nixl.nixlInvalidParamError, f"at {start:#x} are not mapped"):
            agent.register_memory([(start, size, 0, "")], "DRAM")
    with refused(nixl.nixlInvalidParamError, "device 99999 is no descriptor"):
        agent.register_memory([(0, 8, 99_999, "")], "FILE")
    with refused(nixl.nixlNotSupportedError, "'cuda:99' is not available"):
        agent.register_memory([(8, 8, 99, "")], "VRAM")
    plain = agent.register_memory(tensor := torch.ones(1024)).trim()
    fixed = agent.register_memory([(read_only, 4096, 0, "")], "DRAM").trim()
    for operation, near, far in ("READ", fixed, plain), ("WRITE", plain, fixed):
        with refused(nixl.nixlNotAllowedError, "read-only"):
            finish(agent, agent.initialize_xfer(operation, near, far, "alone"))
    finish(agent, agent.initialize_xfer("READ", plain, fixed, "alone"))
    assert not tensor.any()


def test_a_registered_tensor_lives_until_it_is_deregistered(agent):
    tensor = torch.from_numpy(memory := np.ones(9))
    alive, row = weakref.ref(memory), agent.register_memory(tensor)[0]
    tensor.data = torch.ones(1, dtype=tensor.dtype)
    del tensor, memory
    assert alive() is not None
    agent.deregister_memory(agent.get_reg_descs([row], "DRAM"))
    assert alive() is None


rows = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1), st.just(0)), max_size=8)


@given(rows, rows)
def test_each_deregistration_takes_one_registration(registered, leaving):
    tables = [np.array(one, np.int64).reshape(-1, 3) for one in (registered, leaving)]
    if any(leaving.count(row) > registered.count(row) for row in leaving):
        with refused(nixl.nixlNotFoundError, "not registered"):
            _memory._without(*tables)
    else:
        left = map(tuple, tables[0][_memory._without(*tables)].tolist())
        assert sorted([*left, *leaving]) == sorted(registered)


def test_metadata_is_sent_and_fetched_on_loopback_and_the_port_goes_with_its_agent():
    threads = set(threading.enumerate())
    listening = nixl.nixl_agent("target", nixl.nixl_agent_config(True, True, 0))
    host, port = listening._listener._socket.getsockname()
    assert host == "127.0.0.1"
    with socket.create_connection((host, port)) as garbage, contextlib.suppress(ConnectionError):
        garbage.sendall(b"GET / HTTP/1.1\r\n")
        assert garbage.recv(1) == b""
    caller = nixl.nixl_agent("initiator")
    assert caller._listener is None
    with refused(nixl.nixlInvalidParamError, "not that of 'other'"):
        caller.fetch_remote_metadata("other", host, port)
    caller.fetch_remote_metadata("target", host, port)
    assert caller.check_remote_metadata("target", listening.register_memory(torch.ones(1)).trim())
    caller.send_local_metadata(host, port)
    with refused(nixl.nixlBackendError, "another agent is known as"):
        nixl.nixl_agent("initiator").send_local_metadata(host, port)
    with refused(nixl.nixlBackendError, "in use"):
        nixl.nixl_agent("second", nixl.nixl_agent_config(True, True, port))
    listening.send_notif("initiator", "there")
    caller.send_notif("target", b"back\0again")
    assert notifications(caller, "target", 1) == [b"there"]
    assert notifications(listening, "initiator", 1) == [b"back\0again"]
    del listening, caller
    gc.collect()
    until(lambda: set(threading.enumerate()) <= threads)
