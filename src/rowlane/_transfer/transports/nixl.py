"""NIXL over UCX, for RDMA. It moves the bytes, and our own connection carries all the rest."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from rowlane._errors import Error, MissingPackageError, NetworkError, PeerLostError
from rowlane._system.memory import Array
from rowlane._system.shared import has_rdma
from rowlane._transfer import wire
from rowlane._transfer.moving.cpu import next_pieces
from rowlane._transfer.moving.walk import Origin, PlacedBlocks
from rowlane._transfer.regions import Region
from rowlane._transfer.silence import Silence
from rowlane._transfer.streaming import sockets
from rowlane._transfer.streaming.channel import Channel
from rowlane._transfer.transports.stream import Link, TransferPlan
from rowlane._transfer.wire import ON_HOST, Description, Export, PeerRequest, Storage, Verb
from rowlane._types import TorchDevice

if TYPE_CHECKING:
    from nixl._bindings import nixl_mem_t, nixlAgent, nixlRegDList

# NIXL shows no progress within a request, so each is kept short enough for a deadline.
_BATCH_BYTES, _BATCH_PIECES = 32 << 20, 8192
_PROGRESS_DELAY_MICROSECONDS = 100_000  # NIXL's default of 0 spins a core
_SPIN_SECONDS, _POLL_SECONDS = 0.25, 0.001


@functools.cache
def can_use_rdma() -> bool:
    return has_rdma() and importlib.util.find_spec("nixl") is not None


def bindings() -> ModuleType:
    try:
        return importlib.import_module("nixl._bindings")
    except ImportError as error:
        raise MissingPackageError('via="nixl" needs the package nixl. Install it.') from error


def _new_agent(host: str, *, is_owner: bool) -> nixlAgent:
    nixl = bindings()
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = is_owner, _PROGRESS_DELAY_MICROSECONDS
    config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
    agent = nixl.nixlAgent(f"rowlane-{os.urandom(8).hex()}", config)
    # UCX listens by itself, on every interface unless it is told otherwise.
    is_confined = sockets.is_loopback(host) and "UCX_NET_DEVICES" not in os.environ
    agent.createBackend("UCX", {"engine_config": "NET_DEVICES=lo"} if is_confined else {})
    return agent


def _gpu_number(device: TorchDevice | None) -> int:
    return device.index if device is not None and device.type == "cuda" else ON_HOST


def _segment(gpu: int) -> nixl_mem_t:
    return bindings().DRAM_SEG if gpu == ON_HOST else bindings().VRAM_SEG


def _registration(start: int, size: int, gpu: int) -> nixlRegDList:
    return bindings().nixlRegDList(_segment(gpu), [(start, size, max(gpu, 0), "")])


@contextlib.contextmanager
def _failing_as(kind: type[Error], context: str) -> Iterator[None]:
    """NIXL's exceptions have no common base."""
    try:
        yield
    except Exception as error:
        if not type(error).__name__.startswith("nixl"):
            raise
        raise kind(f"{context}: {error}") from None


class Exporter:
    """The owner's side. NIXL starts, and a region is registered with it, when a peer first asks."""

    def __init__(self, host: str) -> None:
        self._host, self._lock, self._generation = host, threading.Lock(), 0
        self._agent: nixlAgent = None
        self._metadata: dict[tuple[int, int, int], bytes] = {}
        self._users: dict[tuple[int, int, int], set[int]] = collections.defaultdict(set)

    def export(self, regions: list[Region]) -> tuple[int, list[Export]]:
        with self._lock, _failing_as(NetworkError, "NIXL cannot serve the region"):
            self._agent = self._agent or _new_agent(self._host, is_owner=True)
            for region in regions:
                if (extent := _extent(region)) not in self._metadata:
                    registration = _registration(*extent)
                    self._agent.registerMem(registration, [])
                    self._metadata[extent] = self._agent.getLocalPartialMD(registration, True, [])
                self._users[extent].add(region.description.number)
            return self._generation, [
                Export(one[0], one[2], self._metadata[one]) for one in map(_extent, regions)
            ]

    def withdraw(self, region: Region) -> None:
        with self._lock:
            if (extent := _extent(region)) in self._users:
                self._users[extent].discard(region.description.number)
                if not self._users[extent]:
                    del self._users[extent], self._metadata[extent]
                    self._generation += 1
                    self._agent.deregisterMem(_registration(*extent), [])

    def close(self) -> None:
        with self._lock:
            self._agent = None
            self._users.clear()


def _extent(region: Region) -> tuple[int, int, int]:
    return region.base, region.description.nbytes, _gpu_number(region.device)


class NixlLink(Link):
    """Unless `was_asked_for`, read-only regions go over TCP, where that is enforced."""

    via = "nixl"

    def __init__(self, channel: Channel, host: str, *, was_asked_for: bool) -> None:
        super().__init__(channel)
        self._host, self._was_asked_for, self._generation = host, was_asked_for, -1
        self._agent: nixlAgent = None
        self._loaded: set[bytes] = set()
        self._owner = b""
        bindings()
        self.ask(PeerRequest(Verb.LEASE))  # shows that the owner has NIXL as well
        self.ask(PeerRequest(Verb.RELEASE))

    def reaches_gpus(self, plan: TransferPlan) -> bool:
        """It does whenever NIXL moves the bytes."""
        return all(
            region.storage in (Storage.MEMORY, Storage.SHARED)
            and (region.is_writable or self._was_asked_for)
            for region in plan.regions
        )

    def move(self, plan: TransferPlan) -> None:
        if not self.reaches_gpus(plan):
            super().move(plan)
            return
        lease = self.ask(PeerRequest(Verb.LEASE, plan.parts, payload=bytes([plan.is_write])))
        generation, exports = wire.decode_exports(lease, len(plan.regions))
        with _failing_as(PeerLostError, f"NIXL has failed to reach {self.channel.other}"):
            self._load(generation, [one.metadata for one in exports])
            low, high = plan.local.blocks.low, plan.local.blocks.high
            devices = plan.local.devices or [None] * len(exports)
            # One region at a time: NIXL refuses a piece that runs on into the next registration.
            for near, device, export in zip(plan.local.origins, devices, exports, strict=True):
                gpus, far = (_gpu_number(device), export.gpu), Origin(export.address, near.unit)
                local = _registration(
                    near.base + low * near.unit, (high - low) * near.unit, gpus[0]
                )
                self._agent.registerMem(local, [])
                for sides in _batches(
                    PlacedBlocks(plan.local.blocks, [near]), PlacedBlocks(plan.blocks, [far])
                ):
                    self._run(plan.is_write, sides, gpus)
                    self.channel.send(*wire.encode(PeerRequest(Verb.RENEW)))
                self._agent.deregisterMem(local, [])
        self.ask(PeerRequest(Verb.RELEASE))

    def close(self) -> None:
        """Any failure in flight leads here. Only the end of its agent surely stops NIXL."""
        self._agent = None
        super().close()

    def _shortcut(self, region: Description) -> None:
        """There is none."""

    def _load(self, generation: int, metadata: list[bytes]) -> None:
        if generation != self._generation:  # an address may have a new key
            self._agent, self._generation = _new_agent(self._host, is_owner=False), generation
            self._loaded.clear()
        for blob in set(metadata) - self._loaded:
            self._owner = self._agent.loadRemoteMD(blob)
            self._loaded.add(blob)

    def _run(self, is_write: bool, sides: tuple[Array, Array], gpus: tuple[int, int]) -> None:
        nixl, silence, lists = bindings(), Silence(), []
        for rows, gpu in zip(sides, gpus, strict=True):
            rows[:, 2] = max(gpu, 0)
            lists.append(nixl.nixlXferDList(_segment(gpu), rows))
        operation = nixl.NIXL_WRITE if is_write else nixl.NIXL_READ
        request = self._agent.createXferReq(operation, *lists, self._owner, "", [])
        try:
            status = self._agent.postXferReq(request, "")
            while status == nixl.NIXL_IN_PROG:
                waited = silence.seconds()
                pause = _POLL_SECONDS if waited > _SPIN_SECONDS else 0
                if sockets.wait_for_input(self.channel.socket, pause):
                    raise self.channel.closed_error()
                if waited > self.channel.patience:
                    raise self.channel.silent_error()
                status = self._agent.getXferStatus(request)
        finally:
            with contextlib.suppress(Exception):  # it cannot always cancel
                self._agent.releaseXferReq(request)


def _batches(local: PlacedBlocks, remote: PlacedBlocks) -> Iterator[tuple[Array, Array]]:
    """Both sides as NIXL's (address, length, device) rows, cut wherever either side is."""
    walks, left = (local.walk(), remote.walk()), local.nbytes
    ours, theirs = np.empty((2, _BATCH_PIECES, 2), np.int64)
    while left:
        start = walks[0].cursor.copy()
        _, size = next_pieces(walks[0], ours, min(left, _BATCH_BYTES))
        their_count, size = next_pieces(walks[1], theirs, size)
        walks[0].cursor[:] = start  # the other side may have filled its batch sooner
        our_count, _ = next_pieces(walks[0], ours, size)
        sides = ours[:our_count], theirs[:their_count]
        ends = [side[:, 1].cumsum() for side in sides]
        cuts = np.union1d(*ends)
        lengths = np.diff(cuts, prepend=0)
        rows = np.zeros((2, len(cuts), 3), np.int64)
        for side, its_ends, its_rows in zip(sides, ends, rows, strict=True):
            piece = np.searchsorted(its_ends, cuts)
            its_rows[:, 0] = side[piece].sum(axis=1) - (its_ends[piece] - cuts) - lengths
            its_rows[:, 1] = lengths
        yield rows[0], rows[1]
        left -= size
