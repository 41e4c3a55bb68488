"""The same programs on rowlane.nixl and on the wheel."""

import os

import pytest
from support import ROOT

PROGRAMS = [
    ("paged_decode", "paged_prefill"),
    ("pushing_prefill", "pushing_decode"),
    ("tensor_receiver", "tensor_sender"),
    ("storage",),
    ("lists",),
    ("mistakes", "idle_owner"),
    ("survivor", "idle_owner"),
]
ROLE = """
    import importlib, sys
    from multiprocessing.connection import Client
    os.environ |= {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "FATAL"}
    sys.path.append(folder)
    programs = importlib.import_module("nixl_api.programs")
    pipe = None if address is None else Client(address) if is_first else listener.accept()
    seen = list(getattr(programs, role)(importlib.import_module(package), pipe))
"""


def run(spawn, package, roles):
    processes = [spawn(bare=True) for _ in roles]
    address = f"\0rowlane-test-{os.urandom(8).hex()}" if len(roles) == 2 else None
    for process in processes[1:]:
        listen = "from multiprocessing.connection import Listener; listener = Listener(address)"
        process.run(listen, address=address)
    for process, role in zip(processes, roles, strict=True):
        values = {"folder": str(ROOT / "tests"), "address": address, "is_first": role == roles[0]}
        process.start(ROLE, "seen, programs.FOREIGN", package=package, role=role, **values)
    outcomes = [process.finish() for process in processes[: 1 if "survivor" in roles else 2]]
    for process in processes:
        process.kill()
    return zip(*outcomes, strict=True)


@pytest.mark.parametrize("roles", PROGRAMS, ids=lambda roles: roles[0])
def test_a_program_sees_what_it_sees_on_the_wheel(spawn, roles):
    ours, foreign = run(spawn, "rowlane.nixl", roles)
    assert not any(foreign)
    pytest.importorskip("nixl._api", reason="it ran on ours, and the wheel is absent")
    theirs, _ = run(spawn, "nixl", roles)
    assert ours == theirs
