import socket
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers.image_utils  # noqa: F401  (it must see that torchvision is absent)
from transfer.processes import until

from rowlane import nixl
from rowlane.nixl import _remotes

# SGLang's models of images import it, and its builds need CUDA.
for part in "", ".io", ".transforms", ".transforms.functional", ".transforms.v2":
    sys.modules[f"torchvision{part}"] = mock.MagicMock(__spec__=mock.Mock())

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll  # noqa: E402
from sglang.srt.disaggregation.nixl import conn  # noqa: E402
from sglang.srt.disaggregation.nixl.transport import NixlTransport, StridedRun  # noqa: E402
from sglang.srt.disaggregation.transport.base import Status  # noqa: E402
from sglang.srt.disaggregation.utils import DisaggregationMode  # noqa: E402
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig  # noqa: E402
from sglang.srt.mem_cache.storage.nixl.hicache_nixl import HiCacheNixl  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

PAGES, PAGE = 16, 4096
STATES = "types", "data_ptrs", "data_lens", "item_lens", "layer_ids", "dim_per_tensor"
DECODE = """
    from rowlane import nixl
    agent, cache = nixl.nixl_agent("decode"), np.zeros((16, 4096), np.uint8)
    agent.register_memory([(cache.ctypes.data, cache.nbytes, 0, "")], "DRAM")
"""


@pytest.fixture(autouse=True, scope="module")
def server(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ServerArgs(
        model_path="dummy",
        device="cpu",
        host="127.0.0.1",
        disaggregation_transfer_backend="nixl",
        disaggregation_bootstrap_port=port,
    )
    ranks = runtime_context.SpawnRanks(world_rank=0)
    runtime_context.publish(arguments, role="test", ranks=ranks)
    return arguments


def manager_of(server, mode, cache, outputs):
    """Over the keys and values of two layers, and a row of outputs for each request."""
    arguments = KVArgs()
    vars(arguments).update(
        {f"state_{name}": [] for name in STATES},
        **dict.fromkeys(["engine_rank", "gpu_id", "pp_rank", "system_dp_rank"], 0),
        kv_data_ptrs=[layer.ctypes.data for layer in cache],
        kv_data_lens=[layer.nbytes for layer in cache],
        kv_item_lens=[PAGE] * len(cache),
        kv_data_mem_kinds=["DRAM"] * len(cache),
        kv_layer_ids=[],
        kv_cache_dtype_str="auto",
        kv_head_num=4,
        total_kv_head_num=4,
        aux_data_ptrs=[outputs.ctypes.data],
        aux_data_lens=[outputs.nbytes],
        aux_item_lens=[outputs[0].nbytes],
        page_size=1,
        prefill_start_layer=0,
        ib_device=None,
    )
    with (
        runtime_context.get_parallel().override(pp_group=None),  # there is one stage
        mock.patch.object(threading.Thread, "daemon", True),  # nothing stops its threads
    ):
        return conn.NixlKVManager(arguments, mode, server)


def test_the_managers_of_prefill_and_decode_hand_over_requests(server):
    rng, port = np.random.default_rng(0), server.disaggregation_bootstrap_port
    caches = rng.integers(256, size=(2, 4, PAGES, PAGE), dtype=np.uint8)
    outputs = rng.integers(256, size=(2, PAGES, 64), dtype=np.uint8)
    bootstrap, address = conn.NixlKVBootstrapServer("127.0.0.1", port), f"127.0.0.1:{port}"
    prefill = manager_of(server, DisaggregationMode.PREFILL, caches[0], outputs[0])
    decode = manager_of(server, DisaggregationMode.DECODE, caches[1], outputs[1])
    assert isinstance(prefill.transport._agent, nixl.nixl_agent)
    until(lambda: decode.try_ensure_parallel_info(address))
    expected, expected_outputs = caches[1].copy(), outputs[1].copy()
    for room in range(1, 9):
        ours, theirs = (rng.permutation(PAGES)[:room].astype(np.int32) for _ in range(2))
        sender = conn.NixlKVSender(prefill, address, room)
        receiver = conn.NixlKVReceiver(decode, address, room)
        receiver.init(0)
        receiver.send_metadata(theirs, aux_index=room)
        assert state_after(sender, KVPoll.Bootstrapping) == KVPoll.WaitingForInput
        sender.init(room, aux_index=room + 1)
        for chunk in np.array_split(ours, min(room, 2)):
            sender.send(chunk)
        for end in sender, receiver:
            assert state_after(end, KVPoll.WaitingForInput, KVPoll.Transferring) == KVPoll.Success
            end.clear()
        expected[:, theirs], expected_outputs[room] = caches[0][:, ours], outputs[0, room + 1]
        assert np.array_equal(caches[1], expected)
        assert np.array_equal(outputs[1], expected_outputs)
    bootstrap.close()


def state_after(end, *passing):
    until(lambda: end.poll() not in passing)
    return end.poll()


def outcome(transport, handle):
    until(lambda: transport.status(handle).status is not Status.PENDING)
    return transport.status(handle).status


@pytest.mark.parametrize("backend", ["UCX", "LIBFABRIC"])
def test_prefill_writes_pages_to_a_peer_that_stalls_and_resumes(spawn, monkeypatch, backend):
    options = {"backend_params": {}, "num_threads": 8, "gpu_id": 0, "init_timeout_s": 200}
    transport, decode = NixlTransport.create(backend=backend, **options), spawn(bare=True)
    assert isinstance(transport._agent, nixl.nixl_agent)
    cache = np.random.default_rng(0).integers(1, 256, (PAGES, PAGE), np.uint8)
    transport.register("kv", cache.ctypes.data, cache.nbytes, -1)
    metadata, base = decode.run(DECODE, "agent.get_agent_metadata(), cache.ctypes.data")
    with monkeypatch.context() as patch:
        patch.setattr(_remotes, "SILENCE_SECONDS", 2)
        remote = transport.import_registration(
            agent_name="decode", metadata=metadata, bases={"kv": base}, devices={"kv": -1}
        )
    for side in None, remote:
        transport.prepare(side, "pages", [StridedRun("kv", 0, PAGE, PAGE, PAGES)])

    def write(ours, theirs):
        indices = {"src_indices": np.int32(ours), "dst_indices": np.int32(theirs)}
        layouts = {"src_layout": "pages", "dst_layout": "pages"}
        return outcome(transport, *transport.write_prepared(remote=remote, **layouts, **indices))

    assert write([3, 9], [0, 5]) is Status.DONE
    with decode.stopped():
        assert write([1], [7]) is Status.FAILED
    assert transport.is_loaded(remote)
    assert write([1], [7]) is Status.DONE
    transport.reload(remote)
    ranges = np.array([[2 * PAGE, 15 * PAGE, PAGE]])
    assert outcome(transport, transport.write(remote, "kv", "kv", ranges)) is Status.DONE
    expected = np.zeros_like(cache)
    expected[[0, 5, 7, 15]] = cache[[3, 9, 1, 2]]
    assert np.array_equal(decode.get("cache"), expected)
    transport.close()


def test_the_hierarchical_cache_stores_pages_in_files(tmp_path):
    pages = torch.randn(PAGES, PAGE)
    pool = SimpleNamespace(  # the real one belongs to a GPU's
        layout="layer_first",
        pin_memory=False,
        page_size=1,
        kv_buffer=pages,
        get_dummy_flat_data_page=lambda: torch.zeros(PAGE),
        get_data_page=lambda index, flat: pages[index],
        set_from_flat_data_page=pages.__setitem__,
    )
    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, "model")
    storage, keys = HiCacheNixl(config, str(tmp_path)), [f"key{number}" for number in range(8)]
    storage.register_mem_pool_host(pool)
    assert storage.registry.path_mode
    assert storage.batch_set_v1(keys, torch.arange(8)) == [True] * 8
    assert storage.batch_exists([*keys, "absent"]) == 8
    assert storage.batch_get_v1(keys, torch.arange(8, 16)) == [True] * 8
    assert torch.equal(pages[8:], pages[:8])
    assert storage.batch_get_v1(["absent"], torch.arange(1)) == [False]
    storage.close()
