"""Transfers between prepared lists that have made one before, and their telemetry."""

import numpy as np
import pytest
import torch
from nixl_api.programs import finish
from support import refused

from rowlane import nixl
from rowlane._system.memory import address


@pytest.mark.parametrize("is_strided", [False, True])
def test_small_transfers_between_lists_that_have_met_do_as_the_first(client, agent, is_strided):
    rng, own, remote = np.random.default_rng(0), client.agent, client.remote
    client.owner.run("table[:] = np.arange(1 << 20) % 251")
    ours, theirs = client.buffer.reshape(-1, 64), client.owner.get("table").reshape(-1, 64)
    # Two runs of unequal size, or blocks in no order.
    places = np.r_[100:130, 0:70] if is_strided else rng.permutation(100)
    runs = np.array([[6400, 64, 0, 64, 30], [0, 64, 0, 64, 70]])
    rows = runs if is_strided else places[:, None] * [64, 0, 0] + [0, 64, 0]
    shift = np.eye(rows.shape[1], dtype=int)[0]
    near = own.prep_xfer_dlist("", rows + shift * address(ours), "DRAM")
    far = own.prep_xfer_dlist("owner", rows + shift * remote, "DRAM")
    forms = (
        np.int32,
        np.int64,
        np.uint8,
        np.ndarray.tolist,
        torch.tensor,
        lambda i: i.repeat(2)[::2],
    )
    expected, said = ours.copy(), []
    for turn in range(60):
        at, indices = rng.permuted(np.tile(np.arange(100), (2, 1)), axis=1)[:, : 1 + turn % 11]
        operation, form = rng.choice(["READ", "WRITE"]).item(), forms[turn % 6]
        if operation == "READ":
            expected[places[at]] = theirs[places[indices]]
        else:
            theirs[places[indices]] = expected[places[at]]
        said += [message] if (message := b"%d" % turn * (turn % 5)) else []
        handle = own.make_prepped_xfer(operation, near, form(at), far, form(indices), message)
        at[:] = indices[:] = 0  # too late to matter
        finish(own, handle)
        assert handle._telemetry().totalBytes == 64 * len(at)
    assert np.array_equal(ours, expected)
    assert np.array_equal(client.owner.get("table"), theirs.ravel())
    assert client.owner.get("agent.get_new_notifs()") == {"client": said}

    assert far._pairing.choose([1], [2])
    for at, indices in ([0], [100]), ([-1], [0]), ([0], [0, 1]), ([2**32], [0]), ([], []):
        for form in list, np.int64:
            with refused(nixl.nixlInvalidParamError, "out of range|descriptors meet"):
                own.make_prepped_xfer("READ", near, form(at), far, form(indices))
    with refused(TypeError, "must be integers"):
        own.make_prepped_xfer("READ", near, [0], far, [0.0])
    with refused(KeyError, "MOVE"):
        own.make_prepped_xfer("MOVE", near, [0], far, [0])
    with refused(nixl.nixlInvalidParamError, "another agent"):
        agent.make_prepped_xfer("READ", near, [0], far, [0])
    own.remove_remote_agent("owner")
    with refused(nixl.nixlNotFoundError, "removed"):
        own.make_prepped_xfer("READ", near, [0], far, [0])
    near.release()
    with refused(nixl.nixlInvalidParamError, "released"):
        own.make_prepped_xfer("READ", near, [0], far, [0])


def test_small_transfers_between_lists_of_mixed_lengths(client):
    own, sizes = client.agent, np.array([8, 24, 8, 24])
    client.owner.run("table[:] = np.arange(1 << 20) % 251")
    rows = np.column_stack([[0, 100, 200, 300], sizes, [0] * 4])
    near = own.prep_xfer_dlist("", rows + np.array([address(client.buffer), 0, 0]), "DRAM")
    runs = np.array([[client.remote, 24, 0, 50, 2], [client.remote + 100, 8, 0, 10, 2]])
    far = own.prep_xfer_dlist("owner", runs, "DRAM")
    for at, indices in [([0], [3]), ([1, 2], [0, 2]), ([3], [1]), ([2, 3, 0], [3, 0, 2])] * 2:
        client.buffer.fill(0)
        finish(own, handle := own.make_prepped_xfer("READ", near, at, far, indices))
        expected = np.zeros(400, np.uint8)
        for ours, start in zip(at, np.array([0, 50, 100, 110])[indices], strict=True):
            expected[100 * ours :][: sizes[ours]] = start + np.arange(sizes[ours])
        assert np.array_equal(client.buffer[:400], expected)
        assert handle._telemetry().totalBytes == sizes[at].sum()
    assert far._pairing.choose([0, 1], [2, 0])
    with refused(nixl.nixlInvalidParamError, "pair 0 has the lengths 8 and 24"):
        own.make_prepped_xfer("READ", near, [0, 1], far, [0, 2])


def test_telemetry_merges_what_neighbours_on_both_sides(agent):
    rng, start = np.random.default_rng(0), agent.register_memory(torch.zeros(4096))[0][0]
    near, far = (
        agent.prep_xfer_dlist(name, np.array([[start + first, 8, 0, 8, 1024]]), "DRAM")
        for name, first in (("", 0), ("alone", 8192))
    )
    for chances in np.ndindex(3, 3):  # lists of one run, of several, and of starts alone
        steps = [1 + (rng.random(200) < [0, 0.03, 0.5][one]) for one in chances]
        at, indices = np.cumsum(steps, axis=1)
        merged = 1 + (np.max(steps, axis=0)[1:] > 1).sum()
        for skips, count in (False, merged), (True, 200):
            handle = agent.make_prepped_xfer("READ", near, at, far, indices, skip_desc_merge=skips)
            finish(agent, handle)
            assert (handle._telemetry().totalBytes, handle._telemetry().descCount) == (1600, count)
