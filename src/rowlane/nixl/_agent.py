"""`nixl_agent`: transfers and notifications."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, Error
from rowlane._lock import Lock
from rowlane._system.memory import Array
from rowlane._transfer.limits import MAX_NOTIFICATION_BYTES
from rowlane._transfer.peer_queue import checked_notification
from rowlane._types import Indices
from rowlane.nixl import _exceptions as nixl
from rowlane.nixl._backends import PLUGINS
from rowlane.nixl._constants import (
    DRAM_SEG,
    FILE_SEG,
    MEMORY_TYPES,
    NIXL_WRITE,
    OPERATIONS,
    VRAM_SEG,
    nixl_mem_t,
)
from rowlane.nixl._handles import LongWay, nixl_xfer_handle, nixlXferTelemetry
from rowlane.nixl._inputs import Descs, required
from rowlane.nixl._lists import ListColumns, nixlXferDList
from rowlane.nixl._memory import only_gpu
from rowlane.nixl._polling import Polling
from rowlane.nixl._remotes import Remote, text_of
from rowlane.nixl._routes import CheckedList, Route, check_pairs, nixl_prepped_dlist_handle
from rowlane.nixl._setup import Setup, nixl_agent_config

Handle = TypeVar("Handle", nixl_prepped_dlist_handle, nixl_xfer_handle)

_LOCAL = "", "NIXL_INIT_AGENT"
_VERBS = "READ", "WRITE"
_ON = "y", "yes", "on", "true", "1", "enable"


def _missing(name: str) -> Callable[..., NoReturn]:
    def refuse(self: object, *arguments: object, **options: object) -> NoReturn:
        """Not supported."""
        raise nixl.nixlNotSupportedError(f"rowlane.nixl does not have {name}")

    return refuse


class nixl_agent(Setup):
    """NIXL's agent. It stops serving when it and its handles are gone, or at exit.

    Where a method takes `backends`, they must be among the agent's, and by default are all.

    Args:
        agent_name: What other agents call it.
        nixl_conf: Its settings.
        instantiate_all: Without settings, whether it has every backend, and not just "UCX".

    Example:
        >>> agent, memory = nixl.nixl_agent("a"), np.arange(4, dtype="uint8")
        >>> start = memory.ctypes.data
        >>> halves = agent.get_xfer_descs([(start, 2, 0), (start + 2, 2, 0)], "DRAM")
        >>> registered = agent.register_memory(agent.get_reg_descs(halves))
        >>> near, far = agent.prep_xfer_dlist("", halves), agent.prep_xfer_dlist("a", halves)
        >>> handle = agent.make_prepped_xfer("READ", near, [0], far, [1], b"read")
        >>> state = agent.transfer(handle)
        >>> while state == "PROC":
        ...     state = agent.check_xfer_state(handle)
        >>> memory.tolist(), agent.get_new_notifs()
        ([2, 3, 2, 3], {'a': [b'read']})
        >>> agent.release_xfer_handle(handle), agent.release_dlist_handle(far)
        (None, None)
        >>> agent.deregister_memory(registered)
    """

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config(backends=[*PLUGINS] if instantiate_all else ["UCX"])
        super().__init__(agent_name, config)
        setting = os.environ.get("NIXL_TELEMETRY_ENABLE", "").lower()
        self._has_telemetry = setting in _ON if setting else config.capture_telemetry
        self.notifs: dict[str, list[bytes]] = {}
        self._polling, self._notifs_lock = Polling(), Lock()
        self._signature = self.name.encode() + b"\0"

    def make_connection(self, remote_agent: str | bytes, backends: Sequence[str] = ()) -> None:
        """Connects to `remote_agent` now, which the first transfer otherwise does."""
        self._check_backends(backends)
        self._changes.make(self._connect, remote_agent)

    def prep_xfer_dlist(
        self,
        agent_name: str | bytes,
        xfer_list: Descs,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        """Checks `xfer_list` once, for `make_prepped_xfer` to choose from.

        It lies in `mem_type` of `agent_name`, where "" is the local side. N x 5 rows stay strided.
        """
        self._changes.catch_up()
        remote = None if text_of(agent_name) in _LOCAL else self._remotes.get(agent_name)
        if not (isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,)):
            descs = self.get_xfer_descs(xfer_list, mem_type)
            return nixl_prepped_dlist_handle(self, self._side(remote, descs, "xfer_list", backends))
        if mem_type is None:
            raise ArgumentError("strided descriptors need a mem_type")
        kind = nixl.look_up("memory type", MEMORY_TYPES, mem_type)
        return nixl_prepped_dlist_handle(self, self._checked(remote, kind, xfer_list, backends))

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Indices,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Indices,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """A transfer between chosen descriptors, which `transfer` starts.

        `operation` is "READ" or "WRITE". `local_indices` choose from `local_xfer_side`, and
        `remote_indices` from `remote_xfer_side`. The remote agent gets `notif_msg` afterwards.
        `skip_desc_merge` changes only the telemetry.
        """
        local, remote, merges = local_xfer_side, remote_xfer_side, not skip_desc_merge
        if (
            type(remote) is nixl_prepped_dlist_handle
            and (pairing := remote._pairing) is not None
            and pairing.local is local
            and local._side is not None
            and local._agent is self
            and operation in _VERBS
            and not (route := pairing.route).remote.is_removed
            and (tables := pairing.choose(local_indices, remote_indices)) is not None
        ):
            if backends:
                self._check_backends(backends)
            signed = self._signed(notif_msg) if notif_msg else b""
            return nixl_xfer_handle(self, route, operation == "WRITE", tables, signed, merges, None)
        is_write = _is_write(operation)
        self._check_backends(backends)
        near = self._own(nixl_prepped_dlist_handle, local)._select(local_indices)
        far = self._own(nixl_prepped_dlist_handle, remote)._select(remote_indices)
        handle = self._handle(is_write, near, far, notif_msg, merges=merges)
        remote._pair_with(local, handle._route)
        return handle

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        """A transfer between `local_descs` and the `remote_descs` of `remote_agent`.

        `operation` and `notif_msg` are as in `make_prepped_xfer`.
        """
        self._changes.catch_up()
        is_write, remote = _is_write(operation), self._remotes.get(remote_agent)
        near = self._side(None, local_descs, "local_descs", backends)
        far = self._side(remote, remote_descs, "remote_descs", backends)
        return self._handle(is_write, near, far, notif_msg, merges=False)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Starts `handle`, with any new `notif_msg`. Returns as `check_xfer_state` does."""
        if type(handle) is not nixl_xfer_handle or handle._agent is not self:  # saves a call
            self._own(nixl_xfer_handle, handle)
        return handle._post(self._signed(notif_msg) if notif_msg else b"")

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Returns "PROC" or "DONE" for `handle`. A failure is raised."""
        return self._own(nixl_xfer_handle, handle)._state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        """The times and sizes of `handle`, which are zero until it is done."""
        if not self._has_telemetry:
            raise nixl.nixlNoTelemetryError("telemetry needs capture_telemetry=True")
        return self._own(nixl_xfer_handle, handle)._telemetry()

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        """The first of this agent's backends that could move `handle`."""
        if self._own(nixl_xfer_handle, handle)._route.in_files:
            return self._backend_for(FILE_SEG)
        networks = [name for name in self.backends if FILE_SEG not in PLUGINS[name]]
        return self._backend_for(DRAM_SEG, networks)

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """Ends the use of `handle`, and stops its transfer if that is under way."""
        self._own(nixl_xfer_handle, handle).release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        """Ends the use of `handle`. Transfers that were made from it stay usable."""
        self._own(nixl_prepped_dlist_handle, handle).release()

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        """Queues `notif_msg` behind the transfers to `remote_agent_name`, on any `backend`."""
        self._check_backends([] if backend is None else [backend])
        self._changes.make(self._notify, remote_agent_name, self._signed(notif_msg))

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """The notifications since the last call, by their senders' names."""
        return self._collect(backends)

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Adds the new notifications to `notifs`, and returns that."""
        if not (self._notifs_lock.is_held() or self._engine._owner.inbox.is_held()):
            with self._notifs_lock:
                for sender, messages in self._collect(backends).items():
                    self.notifs.setdefault(sender, []).extend(messages)
        return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: str | bytes,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes a notification of `remote_agent_name` out of `notifs`, and says if there was one.

        It must begin with `lookup_tag`, or unless `tag_is_prefix` just contain it.
        """
        matches = bytes.startswith if tag_is_prefix else bytes.__contains__
        tag = _as_bytes(lookup_tag)
        messages = self.update_notifs(backends).get(text_of(remote_agent_name), [])
        for message in messages.copy():
            if matches(message, tag):
                with contextlib.suppress(ValueError):  # another thread has taken it
                    messages.remove(message)
                    return True
        return False

    estimate_xfer_cost = _missing("estimate_xfer_cost")
    get_remote_descs = _missing("get_remote_descs")
    prep_mem_view = _missing("prep_mem_view")
    release_mem_view = _missing("release_mem_view")

    def _connect(self, name: str | bytes) -> None:
        remote = self._remotes.get(name)
        remote.collect(remote.queue.enqueue("connect", None))

    def _notify(self, name: str | bytes, message: bytes) -> None:
        if (remote := self._remotes.get(name)) is not self._remotes.own:
            remote.notify(message)
            return
        try:
            self._engine._owner.inbox.post(message)
        except Error as error:
            raise nixl.translated(error) from None

    def _collect(self, backends: Sequence[str]) -> dict[str, list[bytes]]:
        """A finalizer that has interrupted the inbox leaves them for the next call."""
        self._check_backends(backends)
        notifs: dict[str, list[bytes]] = {}
        if not self._engine._owner.inbox.is_held():
            try:
                waiting = self._engine.notifications(timeout=self._polling.pause())
            except Error as error:
                raise nixl.translated(error) from None
            for signed in waiting:
                sender, _, message = signed.partition(b"\0")
                notifs.setdefault(text_of(sender), []).append(message)
        if not notifs:
            self._polling.missed()
        return notifs

    def _side(
        self, remote: Remote | None, descs: object, role: str, backends: Sequence[str]
    ) -> CheckedList:
        listed = required(nixlXferDList, descs, role)
        return self._checked(remote, listed.getType(), listed._columns(), backends)

    def _checked(
        self,
        remote: Remote | None,
        kind: nixl_mem_t,
        descs: ListColumns | Array,
        backends: Sequence[str],
    ) -> CheckedList:
        """From columns, or an N x 5 array."""
        blocks, gpu = self._blocks(remote, kind, descs, backends), None
        if kind == VRAM_SEG:
            gpu = only_gpu(descs[:, 2] if isinstance(descs, np.ndarray) else descs.devices)
        return CheckedList(blocks, remote, kind == FILE_SEG, gpu)

    def _handle(
        self,
        is_write: bool,
        near: CheckedList,
        far: CheckedList,
        message: bytes | str,
        *,
        merges: bool,
    ) -> nixl_xfer_handle:
        signed = self._signed(message) if message else b""
        route, tables = Route(self, near, far), (near.blocks.table, far.blocks.table)
        check_pairs(near.blocks, far.blocks)
        way = LongWay(route, is_write, near.blocks, far.blocks)
        return nixl_xfer_handle(self, route, is_write, tables, signed, merges, way)

    def _own(self, kind: type[Handle], handle: object) -> Handle:
        if not isinstance(handle, kind):
            raise ArgumentTypeError(f"expected a {kind.__name__}, not {type(handle).__name__}")
        if handle._agent is not self:
            raise nixl.nixlInvalidParamError("the handle belongs to another agent")
        return handle

    def _signed(self, message: bytes | str) -> bytes:
        if type(message) is bytes and len(message) + len(self._signature) <= MAX_NOTIFICATION_BYTES:
            return self._signature + message
        try:
            return checked_notification(self._signature + _as_bytes(message))
        except ArgumentError as error:
            raise nixl.translated(error) from None


def _is_write(operation: str) -> bool:
    return nixl.look_up("operation", OPERATIONS, operation) == NIXL_WRITE


def _as_bytes(message: bytes | str) -> bytes:
    return message.encode() if isinstance(message, str) else checked_notification(message)
