"""From a process group to a team. Nothing else goes through `torch.distributed`."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from rowlane._errors import ArgumentError, ArgumentTypeError, NetworkError, PeerLostError
from rowlane._queue.ranks import Value
from rowlane._transfer import Agent
from rowlane._transfer.streaming.sockets import is_loopback
from rowlane.distributed._team import Member, Team, failure_of

_ANY_PORT = 9


def group_size(group: dist.ProcessGroup | None) -> int:
    """One, in a program that has no process group."""
    if not dist.is_available() or (group is None and not dist.is_initialized()):
        return 1
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError("this rank is not in the group. Call pack on the group's ranks alone.")
    if not isinstance(group, dist.ProcessGroup | None):
        raise ArgumentTypeError(f"group must be a torch.distributed process group, not {group!r}")
    return dist.get_world_size(group)


def meet(group: dist.ProcessGroup | None) -> Team:
    """Connects every rank to every other. If that fails on one, it fails on all."""
    group = dist.group.WORLD if group is None else group
    me = Member(f"rank {dist.get_rank()} on {socket.gethostname()}", _host())

    def on_all(step: Callable[[], Value]) -> list[Value]:
        return _on_all(group, me.name, step)

    members = [Member(*one) for one in on_all(lambda: tuple(me))]
    spans_hosts = len({member.host for member in members}) > 1
    addresses = on_all(lambda: _address_towards_rendezvous(group)) if spans_hosts else []
    teams: list[Team] = []

    def listen() -> bytes:
        agent = Agent(host=_reachable_address(addresses, dist.get_rank(group)))
        teams.append(Team(agent, dist.get_rank(group), members))
        return agent.ticket()

    try:
        tickets = on_all(listen)
        on_all(lambda: teams[0].connect(tickets))
    except BaseException:
        for team in teams:
            team.close()
        raise
    return teams[0]


def _on_all(group: dist.ProcessGroup, name: str, step: Callable[[], Value]) -> list[Value]:
    """Every rank's result of a step."""
    try:
        result = step()
    except Exception as error:
        _gather(group, (None, failure_of(name, error)))
        raise
    results, failures = zip(*_gather(group, (result, None)), strict=True)
    for failure in filter(None, failures):
        raise PeerLostError(failure)
    return list(results)


def _gather(group: dist.ProcessGroup, value: Value) -> list[Value]:
    values = [value] * dist.get_world_size(group)
    try:
        dist.all_gather_object(values, value, group)
    except RuntimeError as error:
        raise PeerLostError(
            f"the group's ranks could not meet. Each must be alive and call pack: {error}"
        ) from error
    return values


def _host() -> str:
    """Containers and network namespaces on one machine are hosts of their own."""
    if sys.platform != "linux":
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino}"


def _address_towards_rendezvous(group: dist.ProcessGroup) -> str:
    if setting := os.environ.get("ROWLANE_HOST"):
        return setting
    store = group.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    # A rendezvous in a file has no address.
    return _address_towards(
        getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()
    )


def _reachable_address(addresses: list[str], rank: int) -> str | None:
    """None leaves the choice to the agent."""
    if not addresses or os.environ.get("ROWLANE_HOST"):
        return None
    if not is_loopback(addresses[rank]):
        return addresses[rank]
    # The rendezvous is on this host, whose own name often stands for loopback.
    for address in addresses:
        if not is_loopback(address):
            return _address_towards(address)
    raise NetworkError(
        "the group spans hosts, but no rank knows an address other than loopback. "
        "Set ROWLANE_HOST on each host to an address that the others can reach."
    )


def _address_towards(host: str) -> str:
    """Connecting a datagram socket looks up the route, and sends nothing."""
    failure = OSError("it has no address")
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except OSError as error:
        candidates, failure = [], error
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
        except OSError as error:
            failure = error
    raise NetworkError(f"cannot find a route to {host!r}: {failure}. Set ROWLANE_HOST.")
