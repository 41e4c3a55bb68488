import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import ROOT, refused, run_python
from trace_sql import sql
from transfer.processes import LONG

import rowlane as rl
from rowlane._transfer import limits
from rowlane._transfer.handshake import Ticket


def public(thing):
    return " ".join(name for name in dir(thing) if not name.startswith("_"))


def test_objects_show_only_the_documented_members(agent):
    peer = agent.connect(agent.ticket())
    assert public(agent) == "close connect empty notifications register ticket unregister"
    assert public(peer) == "close gather notify read scatter write"
    assert public(rl.Descriptors([])) == "nbytes"
    assert public(peer.notify(b"")) == public(rl.Event)
    assert Ticket.decode(agent.ticket()).secret.hex() not in repr((agent, peer))


def listening_addresses(process):
    """Of every TCP socket that a process listens on, as /proc prints them."""
    folder = f"/proc/{process.pid}"
    links = {os.readlink(f"{folder}/fd/{number}") for number in os.listdir(f"{folder}/fd")}
    rows = []
    for table in "tcp", "tcp6":
        with open(f"{folder}/net/{table}") as lines:
            rows += map(str.split, lines)
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links
    }


def test_agents_listen_on_loopback_unless_told_otherwise(agent, owner, via, monkeypatch):
    peer = agent.connect(owner.ticket, via=via)
    peer.notify(b"").wait()
    assert listening_addresses(owner) == {"0100007F"}
    monkeypatch.setenv("ROWLANE_HOST", "127.0.0.2")
    for host, expected in (None, "127.0.0.2"), ("127.0.0.3", "127.0.0.3"):
        with rl.Agent(host=host) as other:
            assert Ticket.decode(other.ticket()).host == expected
            agent.connect(other.ticket(), via="tcp").notify(b"").wait()


def test_two_hosts_talk_over_tcp_and_a_cut_cable_is_silence(spawn):
    hosts = [spawn(bare=True), spawn(bare=True)]
    unshare = "import ctypes, subprocess; failed = ctypes.CDLL(None).unshare(0x40000000)"
    if not shutil.which("ip") or any(host.run(unshare, "failed") for host in hosts):
        pytest.skip("network namespaces cannot be made here")
    first, second = hosts
    cable = f"ip link add cable netns {first.pid} type veth peer name cable netns {second.pid}"
    if subprocess.run(cable.split(), capture_output=True).returncode:
        pytest.skip("there are no virtual cables here")
    for number, host in enumerate(hosts, 1):
        setup = (
            f"ip address add 192.0.2.{number}/30 dev cable; ip link set cable up; ip link set lo up"
        )
        host.run("subprocess.run(setup, shell=True, check=True)", setup=setup)
        host.run(f"agent = rl.Agent(host='192.0.2.{number}')")
    first.run("agent.empty('table', (4096, 128), 'i8', writable=True).flat = range(2**19)")
    ticket, unreachable = first.get("agent.ticket(), rl.Agent().ticket()")
    code = """
        peer, rows = agent.connect(ticket), np.arange(4096)[::-1]
        out = peer.gather("table", rows, out=np.empty((4096, 128), "i8")).result()
        peer.scatter("table", range(4096), out, notify=b"turned").wait()
        again = peer.gather("table", rows, out=np.empty_like(out)).result()
    """
    via, table = second.run(code, "peer._queue._link.via, again.ravel()", ticket=ticket)
    assert (via, first.get("agent.notifications()")) == ("tcp", [b"turned"])
    assert np.array_equal(table, np.arange(2**19))
    with pytest.raises(AssertionError, match="is not on this Linux host"):
        second.run("agent.connect(ticket, via='shm')")
    with pytest.raises(AssertionError, match="set ROWLANE_HOST there"):
        second.run("agent.connect(ticket)", ticket=unreachable)
    first.run("subprocess.run('ip link set cable down', shell=True, check=True)")
    with pytest.raises(AssertionError, match=r"PeerTimeoutError.*silent for 0\.3 seconds"):
        second.run("peer._queue._link.channel.patience = 0.3; peer.notify(b'').wait()")


def test_a_read_only_region_goes_over_nixl_only_when_that_is_asked_for(owner, spawn):
    pytest.importorskip("nixl._bindings")
    owner.run(
        "agent.register('shut', np.arange(9)); agent.register('open', np.arange(9), writable=True)"
    )
    code = """
        import dataclasses
        from rowlane._transfer.handshake import Ticket
        from rowlane._transfer.transports import dial
        dial.can_use_rdma = lambda: True  # as on two hosts with such cards
        far = dataclasses.replace(Ticket.decode(ticket), has_rdma=True, local_name=bytes(16))
        peer = agent.connect(far.encode())
    """
    reader = spawn()
    reader.run(code, ticket=owner.ticket)
    for name, exported in ("shut", 0), ("open", 1):
        assert reader.get("peer.gather(name, [5], out=np.empty(1, int)).result()", name=name) == 5
        assert owner.get("len(agent._owner._exporter._metadata)") == exported


def test_nixl_names_the_side_that_lacks_it(agent, spawn):
    pytest.importorskip("nixl._bindings")
    lacking = spawn()
    lacking.run("import sys; sys.modules['nixl._bindings'] = None")
    with refused(ImportError, "says: .* needs the package nixl"):
        agent.connect(lacking.ticket, via="nixl")
    with pytest.raises(AssertionError, match='MissingPackageError: via="nixl" needs'):
        lacking.run("agent.connect(ticket, via='nixl')", ticket=agent.ticket())


def test_transfers_show_in_the_trace_on_both_sides(agent, owner, tmp_path):
    owner.run(
        "agent.empty('mapped', 99, 'u1'); agent.register('plain', bytearray(99), writable=True)"
    )
    shm, tcp = (agent.connect(owner.ticket, via=via) for via in ("shm", "tcp"))
    shm.notify(b"before either side traces").wait()
    owner.run("(tracing := rl.trace.record(path)).__enter__()", path=tmp_path / "owner.pb")
    with rl.trace.record(tmp_path / "reader.pb"):
        read = shm.gather("mapped", [1, 5], out=np.empty(2, np.uint8))
        tcp.write("plain", [(0, 3)], b"abc", after=[read], notify=b"x").wait()
    owner.run("tracing.__exit__(None, None, None)")
    slices, arrows = sql(
        b"".join(path.read_bytes() for path in sorted(tmp_path.glob("*.pb"))),
        """select name, extract_arg(arg_set_id, 'debug.bytes') as bytes,
           coalesce(extract_arg(arg_set_id, 'debug.via'),
                    extract_arg(arg_set_id, 'debug.regions')) as place
           from slice where dur > 0 and name != 'wait'""",
        "select count(*) as count from flow",
    )
    assert {tuple(row.values()) for row in slices} == {
        ("gather", None, None),
        ("transfer", 2, "shm"),
        ("serve read", 2, "mapped"),
        ("write", None, None),
        ("transfer", 3, "tcp"),
        ("serve write", 3, "plain"),
        ("notification", 1, None),
    }
    assert arrows == [{"count": 1}]


def test_mappings_are_kept_until_their_region_goes(owner, spawn):
    reader, read = spawn(), "peer.read(name, [(0, 1)], out=bytearray(1)).wait()"
    owner.run("agent.empty('a', 9, 'u1'), agent.empty('b', 9, 'u1')")
    reader.run("peer = agent.connect(ticket)", ticket=owner.ticket)
    assert [reader.run(read, "resources()[2]", name=name) for name in "aba"] == [2, 3, 3]
    with owner.stopped():
        reader.run(read)
    owner.run("agent.unregister('b')")
    assert reader.run(read, "resources()[2]") == 2


def test_many_threads_share_a_peer_while_regions_come_and_go(agent):
    table = agent.empty("table", (500, 32), "int64")
    table[:] = np.arange(500)[:, None]
    peer = agent.connect(agent.ticket())

    def gather(seed):
        for indices in np.random.default_rng(seed).integers(500, size=(100, 50)):
            out = peer.gather("table", indices, out=np.empty((50, 32), np.int64)).result()
            assert (out == indices[:, None]).all()

    with rl.Queue(in_order=False) as queue:
        events = [queue.submit(gather, seed) for seed in range(4)]
        for _ in range(100):
            agent.empty("brief", 1, "u1")
            agent.unregister("brief")
    assert all(event.done() for event in events)


def test_closing_waits_and_raises_what_nobody_collected(owner):
    agent = rl.Agent()
    peer = agent.connect(owner.ticket)
    peer.read("absent", [], out=bytearray())
    peer.notify(b"last")
    with refused(KeyError, "no region 'absent'"):
        agent.close()
    assert owner.get("agent.notifications()") == [b"last"]
    for use in agent.ticket, lambda: peer.notify(b""), lambda: agent.connect(owner.ticket):
        with refused(ValueError, "is closed"):
            use()
    agent.close()


def test_a_wait_for_notifications_ends_with_the_first_or_with_the_agent(agent):
    assert agent.notifications() == agent.notifications(timeout=0.01) == []
    agent.connect(agent.ticket()).notify(b"first")
    assert agent.notifications(timeout=LONG) == [b"first"]
    closing = threading.Timer(0.02, agent.close)
    closing.start()
    assert agent.notifications(timeout=None) == []
    closing.join()


def test_bad_arguments_are_refused_at_the_call(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    spaced = (shrunk := torch.zeros(8))[::4]
    shrunk.untyped_storage().resize_(16)
    peer, out, ticket = agent.connect(agent.ticket()), np.zeros((2, 4)), agent.ticket()
    agent.register("taken", out)
    os.mkfifo(tmp_path / "pipe")
    too_many = rl.Descriptors([(0, 0, 0, limits.MAX_BLOCKS + 1)])
    for call, builtin, words in [
        (lambda: rl.Agent(host="192.0.2.99"), OSError, "cannot listen on '192.0.2.99'"),
        (lambda: rl.Agent(host=1), TypeError, "host must be"),
        (lambda: agent.register("taken", out), ValueError, "exists"),
        (lambda: agent.empty("taken", 1, "u1"), ValueError, "exists"),
        (lambda: agent.register("a\0b", out), ValueError, "printable"),
        (lambda: agent.register(1, out), TypeError, "must be a string"),
        (lambda: agent.register("a", out.T), ValueError, "contiguous"),
        (lambda: agent.register("a", b"x", writable=True), ValueError, "read-only"),
        (lambda: agent.register("a", [1]), TypeError, "must be an array"),
        (lambda: agent.register("a", np.array([None])), TypeError, "Python objects"),
        (
            lambda: agent.register("a", torch.empty(1, device="meta")),
            RuntimeError,
            "on the CPU or on CUDA",
        ),
        (lambda: agent.register("a", torch.eye(2).to_sparse()), TypeError, "dense"),
        (lambda: agent.register("a", tmp_path / "absent"), FileNotFoundError, "absent"),
        (lambda: agent.register("a", tmp_path / "pipe"), OSError, "not a regular file"),
        (lambda: agent.register("a", "~/pipe"), OSError, "not a regular file"),
        (lambda: agent.register("a", "a\0b"), ValueError, "null"),
        (lambda: agent.register("a", np.ma.masked_all(2)), TypeError, "has a mask"),
        (lambda: peer.read("a", [(0, 8)], out=shrunk), TypeError, "released or shrunk"),
        (lambda: peer.read("a", [(0, 8)], out=spaced), TypeError, "released or shrunk"),
        (lambda: peer.gather("a", torch.arange(2).to_sparse(), out=out), TypeError, "flat list"),
        (lambda: peer.gather(["a"], [0], out=np.zeros(())), TypeError, "as many buffers"),
        (lambda: agent.unregister("takn"), KeyError, "Did you mean 'taken'"),
        (lambda: agent.empty("a", (2**40, 2**40), "u1"), ValueError, "larger than memory"),
        (lambda: agent.empty("a", -1, "u1"), ValueError, "at least 0"),
        (lambda: agent.empty("a", 1, "nothing"), TypeError, "neither a NumPy nor a torch"),
        (lambda: agent.empty("a", 1, object), TypeError, "Python objects"),
        (lambda: agent.notifications(timeout=-1), ValueError, "number of seconds"),
        (lambda: agent.connect("text"), TypeError, "a ticket is bytes"),
        (lambda: agent.connect(b"junk"), ValueError, "not from a rowlane agent"),
        (lambda: agent.connect(ticket[:-1]), ValueError, "cut short"),
        (lambda: agent.connect(ticket[:8] + b"\7" + ticket[9:]), ValueError, "version 7, .* has 2"),
        (lambda: agent.connect(ticket, via="udp"), ValueError, "via must be"),
        (lambda: agent.connect(ticket, timeout=0), ValueError, "above 0"),
        (lambda: peer.gather("a", [0], out=out), ValueError, "out has 2 rows for 1 indices"),
        (lambda: peer.gather("a", [0], out=out, at=[2]), IndexError, "index 2 is out of range"),
        (lambda: peer.gather("a", [0], out=out, at=[0, 1]), ValueError, "2 positions"),
        (lambda: peer.gather("a", [0.0, 1.0], out=out), TypeError, "must be integers"),
        (lambda: peer.gather("a", [0, 1], out=torch.zeros(1).expand(2, 3)), ValueError, "repeats"),
        (lambda: peer.gather(["a", "b"], [0, 1], out=[out]), TypeError, "as many buffers"),
        (lambda: peer.gather([], [], out=[]), ValueError, "1 to 1,024 regions"),
        (lambda: peer.read("a", [(0, 1)], out=b"x"), ValueError, "read-only"),
        (lambda: peer.read("a", [(0, 65)], out=out), ValueError, "has 64 bytes, .* needs 65"),
        (lambda: peer.read("a", [(0, 1)], out=out, at=[(64, 1)]), IndexError, "needs 65"),
        (lambda: peer.write("a", [(0, 1)], out, at=[(0, 2)]), ValueError, "covers 2 bytes"),
        (lambda: peer.write("a", too_many, out), ValueError, "split it"),
        (lambda: peer.notify("text"), TypeError, "must be bytes"),
        (lambda: peer.notify(bytes(2**20 + 1)), ValueError, "at most 1,048,576 bytes"),
        (lambda: peer.notify(b"", after=[1]), TypeError, "takes events"),
    ]:
        with refused(builtin, words):
            call()


def test_a_program_that_closes_nothing_delivers_hears_of_failures_and_exits(agent):
    code = """
        import logging, sys, rowlane as rl
        logging.basicConfig(stream=sys.stdout)
        peer = rl.Agent().connect(bytes.fromhex(sys.argv[1]))
        peer.write("shut", [(0, 1)], b"x")
        peer.write("table", [(0, 2**24)], bytes([5]) * 2**24, notify=b"sent")
        print({"torch", "nixl", "rowlane.nixl"} & set(sys.modules))
    """
    table, _ = agent.empty("table", 2**24, "uint8", writable=True), agent.empty("shut", 1, "uint8")
    imported, warning = run_python(code, agent.ticket().hex()).splitlines()
    assert imported == "set()"
    assert "'shut' is read-only" in warning
    assert (agent.notifications(), table.min()) == ([b"sent"], 5)


def test_a_short_soak(spawn):
    code = """
        import contextlib, importlib, io, sys
        sys.path.append(root)
        sys.argv[1:] = "--transfers=2000", "--kills=6"
        (soak := importlib.import_module("benchmarks.soak")).PEERS = 3
        with contextlib.redirect_stdout(output := io.StringIO()):
            status = soak.main()
    """
    status, output = spawn(bare=True).run(code, "status, output.getvalue()", root=str(ROOT))
    assert status == 0, output
    assert "6 peers killed" in output


def test_the_example_hands_over_a_cache():
    command = [sys.executable, ROOT / "examples" / "kv_cache.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("32 layers") == output.count("is exact") == output.count("freed") == 3
