"""The part of `nixl_agent` that comes before any transfer: backends, memory and metadata."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Sequence

from rowlane._errors import ArgumentTypeError, Error
from rowlane._system.memory import Array
from rowlane._transfer import Agent
from rowlane._transfer.finalizers import WAIT_SECONDS, is_interrupting, start_thread
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.regions import checked_name
from rowlane.nixl import _exceptions as nixl
from rowlane.nixl import _lists
from rowlane.nixl._backends import PLUGINS, Backends
from rowlane.nixl._constants import (
    DEFAULT_COMM_PORT,
    DRAM_SEG,
    FILE_SEG,
    MEMORY_TYPES,
    OPERATIONS,
    VRAM_SEG,
    nixl_mem_t,
    nixl_thread_sync_t,
)
from rowlane.nixl._coverage import Coverage
from rowlane.nixl._files import Files, describe_file
from rowlane.nixl._inputs import Descs, required, to_list
from rowlane.nixl._listener import FETCH, FORGET, SEND, Listener, call
from rowlane.nixl._lists import ListColumns, nixlRegDList, nixlXferDList
from rowlane.nixl._memory import NO_ROWS, Gpus, Registrations
from rowlane.nixl._remotes import Remote, Remotes, decode_metadata, encode_metadata, text_of

_CLOSING_SECONDS = 5.0


class nixl_agent_config:
    """An agent's settings. Transfers always progress by themselves.

    Args:
        enable_prog_thread: Ignored.
        enable_listen_thread: Whether it exchanges metadata with whoever reaches `listen_port`.
        listen_port: On `ROWLANE_HOST`, or else on loopback.
        capture_telemetry: Whether `get_xfer_telemetry` answers.
        num_threads: Ignored.
        backends: Names from `get_plugin_list`.
        sync_mode: Ignored.

    Example:
        >>> agent = nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["UCX", "POSIX"]))
    """

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if sync_mode is not None and not isinstance(sync_mode, nixl_thread_sync_t):
            raise ArgumentTypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.enable_pthread, self.enable_listen = enable_prog_thread, enable_listen_thread
        self.port, self.capture_telemetry = listen_port, capture_telemetry
        self.num_threads, self.backends, self.sync_mode = num_threads, list(backends), sync_mode


class Setup(Backends):
    def __init__(self, name: str, config: nixl_agent_config) -> None:
        super().__init__(config.backends)
        self.name = checked_name(name, "an agent")
        self.nixl_mems, self.nixl_ops = dict(MEMORY_TYPES), dict(OPERATIONS)
        self._engine = engine = Agent()
        engine._owner.inbox.makes_room = True  # Ray notifies owners who never collect
        parts: list[Agent | Listener] = [engine]
        weakref.finalize(self, _close_soon, parts, os.getpid()).atexit = False
        self._memory = Registrations(name, engine._owner.regions)
        self._gpus = Gpus(name, engine._owner.regions)
        self._named_files = Files(name)
        self._files = self._named_files.registrations
        self._remotes, self._changes = Remotes(engine, name), engine._changes
        # Not a bound method, which the listener's thread would keep this agent alive by.
        self._metadata = functools.partial(
            _metadata, name, engine.ticket(), self._memory, self._gpus
        )
        self._listener: Listener | None = None
        if config.enable_listen:
            self._listener = Listener(config.port, self._metadata, self._remotes)
            parts.insert(0, self._listener)

    def get_xfer_descs(self, descs: Descs, mem_type: str | None = None) -> nixlXferDList | None:
        """From `descs`: tuples of 3, an N x 3 or N x 5 array, tensors, or either kind of list.

        Tuples and arrays need a `mem_type`: "DRAM", "VRAM" or "FILE". Malformed ones give None.
        """
        return to_list(nixlXferDList, descs, mem_type)

    def get_reg_descs(self, descs: Descs, mem_type: str | None = None) -> nixlRegDList | None:
        """As `get_xfer_descs`, for `descs` of `mem_type`, but from tuples of 4."""
        return to_list(nixlRegDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList) -> bytes:
        """`descs` as bytes, for `deserialize_descs`."""
        return _lists.serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlXferDList | nixlRegDList:
        """The list in `serialized_descs`. Unlike NIXL's, it unpickles nothing."""
        return _lists.deserialize(serialized_descs)

    def register_memory(
        self, reg_list: Descs, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Offers `reg_list` of `mem_type`. Tensors are kept alive, and raw memory must be."""
        descs = required(nixlRegDList, self.get_reg_descs(reg_list, mem_type), "reg_list")
        if (own := self._registrations(descs.getType(), backends)) is self._files:
            self._changes.make(self._named_files.add, descs._columns())
        else:
            self._changes.make(own.add, descs._columns().table(), descs._tensors)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Withdraws `dereg_list`, and waits for the transfers in flight."""
        descs = required(nixlRegDList, dereg_list, "dereg_list")
        if (own := self._registrations(descs.getType(), backends)) is self._files:
            self._changes.make(self._named_files.remove, descs._columns())
        else:
            self._changes.make(own.remove, descs._columns().table())

    def query_memory(
        self, reg_list: Descs, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        """The size, mode and time of the file that each meta in `reg_list` names, or None.

        `backend` must take files, and `mem_type` is as in `get_reg_descs`.
        """
        descs = required(nixlRegDList, self.get_reg_descs(reg_list, mem_type), "reg_list")
        self._check_backends([backend])
        if FILE_SEG not in PLUGINS[backend]:
            raise nixl.nixlNotSupportedError(
                'only backends for files, like "POSIX", answer queries'
            )
        return list(map(describe_file, descs._columns().each_meta()))

    def get_agent_metadata(self) -> bytes:
        """It holds a secret: whoever has it may read and write all registered memory."""
        self._changes.catch_up()
        return self._metadata()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """Metadata that adds just the registered `descs` to what its receiver knows.

        It holds the whole secret, and how to connect, whatever `inc_conn_info` is.
        """
        listed, rows = required(nixlRegDList, descs, "descs"), {}
        self._changes.catch_up()
        if not listed.isEmpty():
            self._blocks(None, listed.getType(), listed._columns(), backends)
            rows[listed.getType()] = listed._columns().table()
        ranges = rows.get(DRAM_SEG, NO_ROWS), rows.get(VRAM_SEG, NO_ROWS)
        return encode_metadata(self.name, self._engine.ticket(), *ranges, is_partial=True)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Makes an agent known by its `metadata`, and returns its name."""
        self._changes.make(self._remotes.add, decoded := decode_metadata(metadata))
        return decoded.name.encode()

    def remove_remote_agent(self, agent: str | bytes) -> None:
        """Lets what has been posted to `agent` finish, and disconnects."""
        self._changes.make(self._remotes.remove, text_of(agent))

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        """Whether `agent` is known, and has registered all of `descs`."""
        self._changes.catch_up()
        try:
            remote = self._remotes.get(agent)
            if descs is not None and not required(nixlXferDList, descs, "descs").isEmpty():
                self._blocks(remote, descs.getType(), descs._columns(), ())
        except (nixl.nixlNotFoundError, nixl.nixlNotSupportedError):
            return False
        return True

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """To the agent that listens at `ip_addr` and `port`. Returns once that has added it."""
        call(ip_addr, port, SEND, self.get_agent_metadata())

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        """Sends the partial metadata of `descs` and `inc_conn_info` to `ip_addr` and `port`.

        Ignores `label`.
        """
        call(ip_addr, port, SEND, self.get_partial_agent_metadata(descs, inc_conn_info, backends))

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        """Has the agent that listens at `ip_addr` and `port`, if any, remove this one."""
        call(ip_addr, port, FORGET, self.get_partial_agent_metadata(nixlRegDList(DRAM_SEG)))

    def fetch_remote_metadata(
        self, remote_agent: str, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        """Adds `remote_agent`, which listens at `ip_addr` and `port`. Ignores `label`."""
        metadata = decode_metadata(call(ip_addr, port, FETCH))
        self._changes.make(self._remotes.add, metadata, text_of(remote_agent), (ip_addr, port))

    def _registrations(self, kind: nixl_mem_t, backends: Sequence[str]) -> Registrations | Gpus:
        self._backend_for(kind, backends)
        if kind == VRAM_SEG:
            return self._gpus
        return self._files if kind == FILE_SEG else self._memory

    def _blocks(
        self,
        remote: Remote | None,
        kind: nixl_mem_t,
        descs: ListColumns | Array,
        backends: Sequence[str],
    ) -> Blocks:
        """The engine's form of descriptors, all of which must be registered."""
        coverage = self._coverage(remote, kind, backends)
        try:
            return coverage.blocks(self._named_files.resolved(descs) if kind == FILE_SEG else descs)
        except nixl.nixlNotFoundError:
            if remote is None or remote.listener is None:
                raise
        # A listener answers from its agent's start, which is before that has registered anything.
        with contextlib.suppress(Error):
            metadata = decode_metadata(call(*remote.listener, FETCH, waits=False))
            self._changes.make(self._remotes.add, metadata, remote.name)
        return remote.coverage[kind].blocks(descs)

    def _coverage(
        self, remote: Remote | None, kind: nixl_mem_t, backends: Sequence[str]
    ) -> Coverage:
        own = self._registrations(kind, backends)
        if remote is None or remote is self._remotes.own:
            return own.coverage
        if kind == FILE_SEG:
            raise nixl.nixlNotFoundError("files are local: name this agent itself as the remote")
        return remote.coverage[kind]


def _metadata(name: str, ticket: bytes, memory: Registrations, gpus: Gpus) -> bytes:
    return encode_metadata(name, ticket, memory.rows, gpus.rows)


def _close_soon(parts: list[Agent | Listener], process: int) -> None:
    """NIXL's agents have no `close`. A collection may hold any lock, so another thread does it."""

    def close() -> None:
        for part in parts:
            with contextlib.suppress(Error):
                part.close()
        closed.release()

    closed = threading.Lock()
    closed.acquire()
    if os.getpid() == process and start_thread(close):  # else the exit has closed it
        closed.acquire(timeout=WAIT_SECONDS if is_interrupting() else _CLOSING_SECONDS)
