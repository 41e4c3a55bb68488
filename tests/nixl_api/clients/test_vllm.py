import os
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transfer.processes import until
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    ModelConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import (
    NixlConnector,
    NixlConnectorMetadata,
    NixlPushConnector,
)
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_offload.tiering.p2p.data.nixl import NixlTransport
from vllm.v1.request import Request, RequestStatus

from rowlane import nixl

BLOCKS, LAYERS = 32, [f"model.layers.{number}.self_attn.attn" for number in range(2)]


class Engine:
    """Both halves of the connector, over a cache of random numbers."""

    def __init__(self, model, name, role, monkeypatch, connector, backend):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(self.port))
        monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)  # for models, and none runs
        config = VllmConfig(
            model_config=ModelConfig(
                model, skip_tokenizer_init=True, dtype="float32", enforce_eager=True
            ),
            cache_config=CacheConfig(block_size=32),
            kv_transfer_config=KVTransferConfig(
                kv_connector=connector.__name__,
                engine_id=name,
                kv_role=role,
                kv_buffer_device="cpu",
                kv_connector_extra_config={"backends": [backend]},
            ),
        )
        config.cache_config.kv_cache_layout = connector.get_required_kvcache_layout(config)
        spec = caches.AttentionSpec(
            block_size=32, num_kv_heads=4, head_size=64, dtype=torch.float32
        )
        manager = caches.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = caches.KVCacheGroup(dict.fromkeys(LAYERS, spec), manager, 32)
        layout = caches.KVCacheConfig(BLOCKS, [], [group])
        self.cache = {name: torch.randn(BLOCKS, 4, 32, 128) for name in LAYERS}
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                init_distributed_environment(1, 0, f"file://{model}/group", 0, "gloo")
                initialize_model_parallel()
            self.worker = connector(config, KVConnectorRole.WORKER, layout)
            self.scheduler = connector(config, KVConnectorRole.SCHEDULER, layout)
            self.worker.register_kv_caches(self.cache)
        handshake = {(0, 0): self.worker.get_handshake_metadata()}
        self.scheduler.set_xfer_handshake_metadata_pp_aware(handshake)
        self.sent, self.received = set(), set()

    def step(self, metadata=None):
        self.worker.bind_connector_metadata(metadata or NixlConnectorMetadata())
        self.worker.start_load_kv(None)
        results = self.worker.get_transfer_results(set())
        assert not results.failed_recving
        self.sent |= results.finished_sending
        self.received |= results.finished_recving
        return self


@pytest.fixture
def engines(request, model, monkeypatch):
    cores = os.sched_getaffinity(0)  # the connector takes one for itself
    roles = {"prefill": "kv_producer", "decode": "kv_consumer"}
    both = [Engine(model, *role, monkeypatch, *request.param) for role in roles.items()]
    os.sched_setaffinity(0, cores)
    yield both
    for engine in both:
        engine.worker.shutdown()
        engine.scheduler.shutdown()


@pytest.mark.parametrize(
    "engines", [(NixlConnector, "UCX"), (NixlConnector, "LIBFABRIC")], indirect=True
)
def test_the_connector_pulls_a_requests_blocks_and_frees_them(engines):
    prefill, decode = engines
    assert isinstance(decode.worker.connector_worker.nixl_wrapper, nixl.nixl_agent)
    expected = {name: layer.clone() for name, layer in decode.cache.items()}
    for name, (theirs, ours) in {"a": ([9, 2, 30], [1, 2, 7]), "b": ([4], [31])}.items():
        holding, pulling = NixlConnectorMetadata(), NixlConnectorMetadata()
        holding.reqs_in_batch, holding.reqs_to_send = {name}, {name: float("inf")}
        remote = {"block_ids": (theirs,), "engine_id": "prefill", "request_id": name}
        remote |= {"host": "127.0.0.1", "port": prefill.port}
        parameters = {f"remote_{key}": value for key, value in remote.items()}
        pulling.add_new_req_to_recv(name, (ours,), parameters, (0,), awaiting_kvs=True)
        prefill.step(holding)
        decode.step(pulling)
        for layer in LAYERS:
            expected[layer][ours] = prefill.cache[layer][theirs]
    until(lambda: decode.step().received == prefill.step().sent == {"a", "b"})
    assert all(torch.equal(decode.cache[layer], expected[layer]) for layer in LAYERS)
    moved = decode.worker.get_kv_connector_stats().data["bytes_transferred"]
    assert sum(moved) == 4 * sum(layer[0].nbytes for layer in expected.values())


def request_of(name, blocks, parameters):
    options = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": parameters})
    return Request(name, [1] * 32 * len(blocks), options, None)


@pytest.mark.parametrize("engines", [(NixlPushConnector, "UCX")], indirect=True)
def test_the_push_connector_writes_a_finished_requests_blocks(engines):
    def step(engine):
        return engine.step(engine.scheduler.build_connector_meta(SchedulerOutput.make_empty()))

    def allocate(engine, request, blocks):
        tokens, _ = engine.scheduler.get_num_new_matched_tokens(request, 0)
        allocation = SimpleNamespace(get_unhashed_block_ids_all_groups=lambda: [blocks])
        engine.scheduler.update_state_after_alloc(request, allocation, tokens)

    prefill, decode = engines
    expected = {name: layer.clone() for name, layer in decode.cache.items()}
    requests = {f"request{one}": ([one], [31 - one]) for one in range(6)}
    for name, (theirs, ours) in {"long": ([9, 2, 30], [1, 2, 7]), **requests}.items():
        allocate(prefill, request := request_of(name, theirs, {"do_remote_decode": True}), theirs)
        request.status = RequestStatus.FINISHED_LENGTH_CAPPED
        is_held, parameters = prefill.scheduler.request_finished(request, theirs)
        assert is_held
        allocate(decode, request_of(name, ours, parameters), ours)
        until(lambda name=name: name in step(prefill).sent & step(decode).received)
        for layer in LAYERS:
            expected[layer][ours] = prefill.cache[layer][theirs]
            assert torch.equal(decode.cache[layer], expected[layer])


def test_the_offloading_tier_writes_blocks_and_notices_a_closed_peer():
    ours, theirs = np.random.default_rng(0).integers(0, 256, (2, BLOCKS, 4096), np.uint8)
    expected = theirs.copy()
    expected[[7, 0]] = ours[[3, 4]]
    writer, owner = NixlTransport("writer", ours.data), NixlTransport("owner", theirs.data)
    writer.add_remote_peer("owner", owner.get_agent_metadata(), owner.base_addr, BLOCKS, 4096)
    number = writer.write_blocks("owner", [3, 4], [7, 0])
    until(lambda: number in writer.poll("owner").done)
    owner.close()
    writer.write_blocks("owner", [1], [1])
    until(lambda: writer.poll("owner").peer_fault)
    assert np.array_equal(theirs, expected)
    writer.close()
