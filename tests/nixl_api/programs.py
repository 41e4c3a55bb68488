"""Programs for NIXL's API, after the call sequences of its clients.

Each role runs in a process of its own, gets the package and a pipe to the other role, checks its
data and exceptions, and yields what else it sees. Nothing here knows which package it has.
"""

import contextlib
import importlib
import os
import signal
import tempfile
import time

import numpy as np

LAYERS, PAGES, PAGE_BYTES = 4, 50, 512
FOREIGN = []
"""The exceptions seen that are no `rl.Error`."""


@contextlib.contextmanager
def raising(name):
    """NIXL's own exceptions must have exactly this name, and others may derive from it."""
    kinds = []
    try:
        yield
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__]
    assert name in kinds[: 1 if name.startswith("nixl") else None], (name, kinds)
    FOREIGN.extend([] if "Error" in kinds else kinds[:1])


def until(condition):
    deadline = time.monotonic() + 60
    while not (outcome := condition()):
        assert time.monotonic() < deadline
    return outcome


def finish(agent, handle, *message):
    assert agent.transfer(handle, *message) in ("DONE", "PROC")
    until(lambda: agent.check_xfer_state(handle) != "PROC")
    return agent.check_xfer_state(handle)


def notifications(agent, sender, count):
    got = []
    until(lambda: got.extend(agent.get_new_notifs().get(sender, [])) or len(got) >= count)
    return got


def pages(seed):
    return np.random.default_rng(seed).integers(256, size=(LAYERS, PAGES, PAGE_BYTES), dtype="u1")


def register_layers(agent, cache):
    layers = [(layer.ctypes.data, layer.nbytes, 0, "") for layer in cache]
    descs = agent.get_reg_descs(layers, "DRAM")
    agent.register_memory(descs, backends=["UCX"])
    return descs, [layer[0] for layer in layers]


def paged_prefill(nixl, pipe):
    """As vLLM: it publishes its cache, and frees pages once it hears that they were read."""
    agent, cache = nixl.nixl_agent("prefill", nixl.nixl_agent_config(num_threads=1)), pages(0)
    registered, bases = register_layers(agent, cache)
    pipe.send((agent.get_agent_metadata(), bases))
    yield notifications(agent, "decode", 4)
    pipe.send("heard")
    pipe.recv()
    agent.deregister_memory(registered)


def paged_decode(nixl, pipe):
    mode = nixl._api.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
    config = nixl._api.nixl_agent_config(False, capture_telemetry=True, sync_mode=mode)
    agent, cache = nixl._api.nixl_agent("decode", config), pages(1)
    registered, bases = register_layers(agent, cache)
    metadata, remote_bases = pipe.recv()
    yield (remote := agent.add_remote_agent(metadata))
    blocks = [(base + PAGE_BYTES * page, PAGE_BYTES, 0) for base in bases for page in range(PAGES)]
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", agent.get_xfer_descs(blocks, "DRAM"))
    strided = np.array([[base, PAGE_BYTES, 0, PAGE_BYTES, PAGES] for base in remote_bases], "u8")
    far, expected = agent.prep_xfer_dlist(remote, strided, "DRAM"), cache.copy()
    requests = [([0, 2, 9], [40, 7, 3], np.array), ([20, 21], [5, 6], list), ([49], [0], np.int32)]
    for number, (ours, theirs, form) in enumerate(requests):
        ids = [
            form([layer * PAGES + page for layer in range(LAYERS) for page in chosen])
            for chosen in (ours, theirs)
        ]
        handle = agent.make_prepped_xfer("READ", local, ids[0], far, ids[1], f"request {number}")
        ids[0][0] = ids[1][0] = 1  # too late to matter
        yield finish(agent, handle)
        expected[:, ours] = pages(0)[:, theirs]
        assert np.array_equal(cache, expected)
        telemetry = agent.get_xfer_telemetry(handle)
        assert isinstance(telemetry, nixl._bindings.nixlXferTelemetry)
        assert telemetry.xferDuration >= telemetry.postDuration >= 0
        yield telemetry.totalBytes, telemetry.descCount
        agent.release_xfer_handle(handle)
    agent.send_notif(remote, notif_msg=b"nothing to read")
    yield agent.release_dlist_handle(local), agent.release_dlist_handle(far)
    until(lambda: agent.get_new_notifs() or pipe.poll())
    pipe.send("done")
    agent.remove_remote_agent(remote)
    agent.deregister_memory(registered)


def pushing_decode(nixl, pipe):
    """As SGLang: it says where it wants pages, and is written to."""
    agent, cache = nixl.nixl_agent("decode", nixl.nixl_agent_config(backends=[])), pages(1)
    assert {"UCX", "POSIX"} <= set(agent.get_plugin_list())
    agent.create_backend("UCX", {})
    _, bases = register_layers(agent, cache)
    pipe.send((agent.get_agent_metadata(), bases))
    until(lambda: agent.check_remote_xfer_done("prefill", b"last", tag_is_prefix=False))
    assert np.array_equal(cache[:, 10:13], pages(0)[:, 30:33])
    assert np.array_equal(cache[:, 13:], pages(1)[:, 13:])
    yield list(agent.update_notifs()["prefill"])
    yield [agent.check_remote_xfer_done("prefill", tag) for tag in (b"room", b"_7", b"room", b"r")]
    pipe.send("done")


def pushing_prefill(nixl, pipe):
    agent, cache = nixl.nixl_agent("prefill", nixl.nixl_agent_config(False)), pages(0)
    _, bases = register_layers(agent, cache)
    metadata, remote_bases = pipe.recv()
    yield agent.check_remote_metadata("decode")
    agent.add_remote_agent(metadata)
    agent.make_connection("decode")
    near, far = (
        agent.get_xfer_descs(
            np.array([[base + first * PAGE_BYTES, 3 * PAGE_BYTES, 0] for base in layers]), "DRAM"
        )
        for layers, first in ((bases, 30), (remote_bases, 10))
    )
    stray = agent.get_xfer_descs([(remote_bases[0] - 1, 2, 0)], "DRAM")
    yield [agent.check_remote_metadata("decode", descs) for descs in (None, far, stray)]
    handle = agent.initialize_xfer("WRITE", near, far, "decode", b"room_7_kv")
    near[0] = stray[0]  # too late to matter
    yield finish(agent, handle), finish(agent, handle), finish(agent, handle, b"room_7_last")
    with raising("nixlNoTelemetryError"):
        agent.get_xfer_telemetry(handle)
    until(lambda: agent.get_new_notifs() or pipe.poll())


def storage(nixl, pipe):
    """As SGLang's cache on disk: a file for each page, and this agent as its own remote."""
    agent, cache = nixl.nixl_agent("store", nixl.nixl_agent_config(backends=["POSIX"])), pages(0)
    memory = agent.register_memory([(cache.ctypes.data, cache.nbytes, 0, "")], "DRAM")
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}" for number in range(3)]
        descriptors = [os.open(path, os.O_RDWR | os.O_CREAT) for path in paths]
        rows = [(8, PAGE_BYTES, *file) for file in zip(descriptors, paths, strict=True)]
        files = agent.register_memory(rows, "FILE")

        def between(operation, layer, in_files):
            ours = [(page.ctypes.data, PAGE_BYTES, 0) for page in cache[layer, :6:2]]
            near = agent.get_xfer_descs(ours[: in_files.descCount()], "DRAM")
            return finish(agent, agent.initialize_xfer(operation, near, in_files, "store"))

        with raising("nixlBackendError"):
            between("READ", 2, files.trim())
        yield between("WRITE", 0, files.trim()), between("READ", 1, files.trim())
        assert np.array_equal(cache[1, :6:2], pages(0)[0, :6:2])
        assert os.pread(descriptors[2], 999, 0) == bytes(8) + cache[0, 4].tobytes()
        with raising("nixlNotFoundError"):
            between("WRITE", 0, agent.get_xfer_descs([(9, PAGE_BYTES, descriptors[0])], "FILE"))
        asked = [(0, 0, 0, path) for path in (paths[0], f"{folder}/absent")]
        found, absent = agent.query_memory(asked, "POSIX", "FILE")
        yield sorted(found), found["size"], found["mode"], absent
        agent.deregister_memory(files)
        with raising("nixlNotFoundError"):
            between("READ", 1, files.trim())
    agent.deregister_memory(memory)


def tensor_sender(nixl, pipe):
    """As Ray: it registers tensors as it goes, and sends their lists with new metadata."""
    import torch

    agent = nixl.nixl_agent("sender", nixl.nixl_agent_config(backends=["UCX"]))
    for turn in range(2):
        tensors = [torch.arange(1000.0) + turn, torch.full((3, 5), turn, dtype=torch.bfloat16)]
        registered = agent.register_memory(tensors)
        pipe.send((agent.get_serialized_descs(registered.trim()), agent.get_agent_metadata()))
        yield notifications(agent, "receiver", 1)
        pipe.recv()
        agent.deregister_memory(registered)


def tensor_receiver(nixl, pipe):
    import torch

    agent = nixl.nixl_agent("receiver", nixl.nixl_agent_config(False))
    for turn in range(2):
        serialized, metadata = pipe.recv()
        tensors = [torch.empty(1000), torch.empty(3, 5, dtype=torch.bfloat16)]
        registered, far = agent.register_memory(tensors), agent.deserialize_descs(serialized)
        yield [far[index][1:] for index in range(far.descCount())], int(far.getType())
        name = agent.add_remote_agent(metadata)
        handle = agent.initialize_xfer("READ", agent.get_xfer_descs(tensors), far, name, b"UUID")
        yield finish(agent, handle)
        assert torch.equal(tensors[0], torch.arange(1000.0) + turn)
        assert (tensors[1] == turn).all()
        agent.release_xfer_handle(handle)
        agent.remove_remote_agent(name)
        agent.deregister_memory(registered)
        pipe.send("done")


def lists(nixl, pipe):
    import torch

    agent, bindings = nixl.nixl_agent("lists", nixl.nixl_agent_config(backends=[])), nixl._bindings
    rows = [(4096, 8, 0), (64, 2**40, 3), (2**62, 0, 1)]

    def shown(descs):
        return descs and (type(descs).__name__, [descs[at] for at in range(descs.descCount())])

    for given in rows, rows[:1] * 3, np.array(rows), np.array(rows, "u8"), -np.array(rows):
        yield shown(agent.get_xfer_descs(given, "DRAM"))
    metas = "a", b"\0b", ""
    described = agent.get_reg_descs([(*r, m) for r, m in zip(rows, metas, strict=True)], "FILE")
    yield (
        shown(described),
        shown(described.trim()),
        shown(agent.get_reg_descs(np.array(rows), "cpu")),
    )
    copy = agent.deserialize_descs(agent.get_serialized_descs(described))
    yield shown(copy), copy == described, copy.trim() == described.trim()
    yield agent.get_reg_descs(copy) is copy, copy.getType() == bindings.FILE_SEG

    array = np.array(rows)
    edited = agent.get_xfer_descs(array, "cuda")
    array[:] = 0
    edited.append((1, 2, 3))
    edited[0] = (7, 8, 9)
    edited.remDesc(1)
    yield shown(edited), edited.index((1, 2, 3)), edited.getType() == bindings.VRAM_SEG
    edited.clear()
    yield edited.isEmpty(), bool(edited), shown(bindings.nixlXferDList(bindings.DRAM_SEG, 2))[0]

    tensor = torch.zeros(4, 6)
    yield agent.get_xfer_descs(tensor)[0] == (tensor.data_ptr(), 96, 0)
    yield agent.get_reg_descs(list(tensor))[3] == (tensor[3].data_ptr(), 24, 0, b"")
    for malformed in [(1, 2)], [[1, 2, 3]], np.ones((2, 4), int), tensor.T, [tensor, tensor.T]:
        yield agent.get_xfer_descs(malformed, "DRAM"), agent.get_reg_descs(malformed, "DRAM")
    yield agent.get_xfer_descs(rows), agent.get_reg_descs(rows, "DRAM")
    for name, given, kind in [
        ("IndexError", [], "DRAM"),
        ("KeyError", rows, "RAM"),
        ("ValueError", [*rows, (1, 2)], "DRAM"),
        ("ValueError", np.ones((1, 3)), "DRAM"),
        ("RuntimeError", [(-1, 2, 3)], "DRAM"),
        ("RuntimeError", [(1.0, 2, 3)], "DRAM"),
        ("TypeError", None, "DRAM"),
    ]:
        with raising(name):
            agent.get_xfer_descs(given, kind)

    first, second = (nixl._utils.malloc_passthru(4096) for _ in range(2))
    for buffer in first, second:
        nixl._utils.ba_buf(buffer, 4096)
    yield nixl._utils.verify_transfer(first, second, 4096), nixl._utils.free_passthru(first)
    logger = importlib.import_module(f"{nixl.__name__}.logging").get_logger("_client")
    yield logger.name, nixl.DEFAULT_COMM_PORT


def idle_owner(nixl, pipe):
    agent, cache = nixl.nixl_agent("owner"), pages(0)
    _, bases = register_layers(agent, cache)
    pipe.send((agent.get_agent_metadata(), bases, os.getpid()))
    yield pipe.recv()


def mistakes(nixl, pipe):
    agent, cache = nixl.nixl_agent("client", nixl.nixl_agent_config(False)), pages(1)
    _, (ours, *_) = register_layers(agent, cache)
    metadata, (theirs, second, *_), _ = pipe.recv()
    agent.add_remote_agent(metadata)

    def descs(*rows):
        return agent.get_xfer_descs(list(rows), "DRAM")

    def read(near, far, remote="owner"):
        return agent.initialize_xfer("READ", near, far, remote)

    near, far = descs((ours, 8, 0)), descs((theirs, 8, 0))
    local = agent.prep_xfer_dlist("", descs((ours, 8, 0), (ours, 9, 0)))
    remote = agent.prep_xfer_dlist("owner", far)

    def choose(at, indices, sides=(local, remote)):
        return agent.make_prepped_xfer("READ", sides[0], at, sides[1], indices)

    def strided(*row):
        return agent.prep_xfer_dlist("owner", np.array([row]), "DRAM")

    calls = {
        "nixlNotFoundError": [
            lambda: read(near, far, "nobody"),
            lambda: read(near, descs((theirs - 8, 8, 0))),
            lambda: read(near, descs((second - 4, 8, 0))),
            lambda: read(near, descs((theirs, 8, 1))),
            lambda: read(descs((8, 8, 0)), far),
            lambda: strided(theirs, 8, 0, 1024, 10**6),
            lambda: strided(theirs, 8, 0, 4, 2),
            lambda: strided(theirs, 8, 0, 8, 0),
            lambda: agent.send_notif("nobody", b"x"),
            lambda: agent.make_connection("nobody"),
            lambda: agent.create_backend("NONE"),
            lambda: agent.register_memory([(0, 8, 1, "")], "FILE"),
            lambda: agent.deregister_memory(agent.get_reg_descs([(ours + 1, 8, 0, "")], "DRAM")),
        ],
        "nixlInvalidParamError": [
            lambda: read(near, descs((theirs, 9, 0))),
            lambda: read(descs((ours, 8, 0), (ours, 8, 0)), far),
            lambda: choose([0], [1]),
            lambda: choose([-1], [0]),
            lambda: choose(np.array([2], np.int32), [0]),
            lambda: choose([1], [0]),
            lambda: choose([0, 0], [0]),
            lambda: choose([], []),
            lambda: choose([0], [0], (remote, local)),
            lambda: agent.create_backend("UCX"),
            lambda: agent.add_remote_agent(agent.get_agent_metadata()),
            agent.send_local_metadata,
        ],
        "nixlMismatchError": [lambda: agent.add_remote_agent(b"junk")],
        "nixlNotPostedError": [lambda: agent.check_xfer_state(read(near, far))],
        "nixlNotSupportedError": [lambda: agent.query_memory([(0, 0, 0, "a")], "UCX", "FILE")],
        "KeyError": [
            lambda: agent.initialize_xfer("MOVE", near, far, "owner"),
            lambda: agent.get_new_notifs(["NONE"]),
        ],
        "TypeError": [
            lambda: agent.register_memory([(ours, 8, 0, "")]),
            lambda: nixl.nixl_agent_config(sync_mode=1),
        ],
        "ValueError": [
            lambda: nixl.nixl_agent(""),
            lambda: choose(np.zeros((1, 1), np.int32), [0]),
            lambda: agent.prep_xfer_dlist("owner", np.ones((1, 5), int)),
        ],
    }
    for name, wrong in calls.items():
        for call in wrong:
            with raising(name):
                call()
    yield finish(agent, handle := read(near, far)), agent.remove_remote_agent("nobody")
    yield finish(agent, read(near, descs((ours + 8, 8, 0)), "client"))

    agent.remove_remote_agent("owner")
    for call in lambda: agent.transfer(handle), lambda: choose([0], [0]):
        with raising("nixlNotFoundError"):
            call()
    pipe.send("done")


def survivor(nixl, pipe):
    agent, cache = nixl.nixl_agent("survivor", nixl.nixl_agent_config(False)), pages(1)
    _, (ours, *_) = register_layers(agent, cache)
    metadata, (theirs, *_), owner = pipe.recv()
    agent.add_remote_agent(metadata)
    near, far = (agent.get_xfer_descs([(base, 4096, 0)], "DRAM") for base in (ours, theirs))
    yield finish(agent, handle := agent.initialize_xfer("READ", near, far, "owner"))
    os.kill(owner, signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{owner}"))
    with raising("nixlRemoteDisconnectError"):
        finish(agent, handle)
    yield agent.check_remote_metadata("owner"), agent.remove_remote_agent("owner")
    yield agent.check_remote_metadata("owner")
