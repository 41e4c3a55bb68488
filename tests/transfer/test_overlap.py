"""A transfer within one process reads its source as it was, wherever its target lies."""

import numpy as np
import pytest

import rowlane as rl


@pytest.fixture(params=["mapped", "registered"])
def offer(request, agent):
    def offer(name, rows):
        values = np.arange(rows * 16).reshape(rows, 16) + 10**9 * len(name)
        if request.param == "mapped":
            table = agent.empty(name, values.shape, values.dtype, writable=True)
        else:
            agent.register(name, table := np.empty_like(values), writable=True)
        table[:] = values
        return table

    return offer


@pytest.mark.parametrize("rows", [8, 40_000])
def test_a_region_is_permuted_in_place(agent, offer, via, rows):
    table, rng = offer("x", rows), np.random.default_rng(0)
    peer, expected = agent.connect(agent.ticket(), via=via), table.copy()
    for _ in range(3):  # small ones then take the shortcut
        order = rng.permutation(rows)
        expected = expected[order]
        np.testing.assert_array_equal(peer.gather("x", order, out=table).result(), expected)
        expected[order] = expected.copy()
        peer.scatter("x", order, table).result()
        np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("rows", [8, 40_000])
def test_bytes_are_shifted_either_way_by_another_agent(agent, offer, via, rows):
    flat = offer("x", rows).reshape(-1).view(np.uint8)
    expected, size = flat.copy(), len(flat) - 24
    with rl.Agent() as other:
        peer = other.connect(agent.ticket(), via=via)
        for source, target in [(0, 24), (24, 0)] * 2:
            peer.read("x", [(source, size)], out=flat, at=[(target, size)]).result()
            peer.write("x", [(target, size)], flat[source : source + size]).result()
            for _ in range(2):
                expected[target : target + size] = expected[source : source + size].copy()
            np.testing.assert_array_equal(flat, expected)


def test_two_regions_change_places(agent, offer, via):
    first, second = offer("x", 40_000), offer("yy", 40_000)
    expected = np.stack([second, first])
    peer = agent.connect(agent.ticket(), via=via)
    peer.gather(["x", "yy"], np.arange(40_000), out=[second, first]).result()
    np.testing.assert_array_equal([first, second], expected)
