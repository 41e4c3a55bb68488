"""Network namespaces that stand in for hosts. They reach each other and nothing else."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
from typing import NamedTuple

_CLONE_NEWNET = 0x40000000
_LINK = "link0"


class Host(NamedTuple):
    holder: int
    """A process in the namespace, which ends with it."""
    address: str
    interface: str

    @property
    def prefix(self) -> list[str]:
        """What runs a command on this host."""
        return ["nsenter", f"--net=/proc/{self.holder}/ns/net"]

    def ip(self, command: str) -> None:
        subprocess.run([*self.prefix, "ip", *command.split()], check=True)

    def enter(self) -> None:
        with open(f"/proc/{self.holder}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def can_make_hosts() -> bool:
    """It takes Linux, root, util-linux and iproute2."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


@contextlib.contextmanager
def lone_host():
    """It has only loopback, where torch's rendezvous can listen on every address in private."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            raise OSError("cannot make a network namespace")
        host = Host(holder.pid, "127.0.0.1", "lo")
        host.ip("link set lo up")
        yield host


@contextlib.contextmanager
def two_hosts(congestion_control: str | None = None):
    """Joined by a virtual Ethernet pair. By default TCP has the machine's settings there."""
    with lone_host() as first, lone_host() as second:
        first.ip(f"link add {_LINK} type veth peer name {_LINK} netns {second.holder}")
        hosts = Host(first.holder, "10.0.0.1", _LINK), Host(second.holder, "10.0.0.2", _LINK)
        for host in hosts:
            host.ip(f"address add {host.address}/24 dev {_LINK}")
            host.ip(f"link set {_LINK} up")
            if congestion_control:
                host.ip(f"route change 10.0.0.0/24 dev {_LINK} congctl {congestion_control}")
        yield hosts


@contextlib.contextmanager
def many_hosts(count: int):
    """Up to 254, joined by a switch that has a namespace of its own."""
    with contextlib.ExitStack() as stack:
        switch, *lone = (stack.enter_context(lone_host()) for _ in range(1 + count))
        switch.ip("link add switch up type bridge")
        hosts = [Host(one.holder, f"10.0.0.{at}", _LINK) for at, one in enumerate(lone, 1)]
        for number, host in enumerate(hosts):
            switch.ip(f"link add port{number} type veth peer name {_LINK} netns {host.holder}")
            switch.ip(f"link set port{number} up master switch")
            host.ip(f"address add {host.address}/24 dev {_LINK}")
            host.ip(f"link set {_LINK} up")
        yield hosts
