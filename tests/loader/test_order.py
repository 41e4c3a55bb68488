import collections
import hashlib
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowlane._loader.order import BLOCK_ROWS, WINDOW_BLOCKS, block_shuffled, shuffled
from rowlane._loader.schedule import Schedule


def reference_order(count, seed, epoch, position):
    """The algorithm as docs/format.md states it."""
    digest = hashlib.sha256(f"{count} rows {seed} {epoch}".encode()).digest()
    keys = [int.from_bytes(digest[at : at + 4], "little") for at in range(0, 24, 4)]
    bits = max(6, math.ceil((count - 1).bit_length() / 2))
    highs = max(64, -(-count // 2**bits))

    def mix(half, key):
        mixed = (half ^ key) * 0x9E3779B1 % 2**32
        return (mixed ^ mixed >> 15) * 0x85EBCA77 % 2**32

    high, low = divmod(position, 2**bits)
    while True:
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            high = (high + (mix(low, first) * highs >> 32)) % highs
            low = (low ^ mix(high, second) ^ mix(high, second) >> 16) % 2**bits
        if (high << bits | low) < count:
            return high << bits | low


def chi_squared_sigmas(counts):
    """How many standard deviations counts lie from what a uniform draw would give."""
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    return abs(statistic - freedom) / math.sqrt(2 * freedom)


@given(
    st.integers(1, 5000) | st.integers(1, 2**62),
    st.integers(-5, 2**64 - 1),
    st.integers(0, 9),
    st.data(),
)
def test_the_kernel_follows_the_reference(count, seed, epoch, data):
    start = data.draw(st.integers(0, count - 1))
    positions = range(start, min(count, start + 20))
    expected = [reference_order(count, seed, epoch, position) for position in positions]
    assert shuffled(count, seed, epoch).rows(start, positions.stop).tolist() == expected


def test_orders_are_pinned():
    got = [
        shuffled(5, 0, 0).rows(0, 5),
        shuffled(10**6, 7, 3).rows(500, 504),
        shuffled(2**40, 0, 1).rows(2**40 - 2, 2**40),
        block_shuffled(10**7, 0, 0).rows(0, 2),
        block_shuffled(10**7, 1, 2).rows(10**7 - 2, 10**7),
    ]
    assert [one.tolist() for one in got] == [
        [0, 3, 1, 4, 2],
        [919763, 198178, 698631, 545441],
        [664875263730, 699785230531],
        [3629538, 6547474],
        [928623, 2913157],
    ]


@pytest.mark.parametrize("shuffle", [shuffled, block_shuffled])
@pytest.mark.parametrize("count", [0, 1, 2, 4095, 4096, 4097, 70_001, 2**20, 2**21 + 4097])
def test_each_row_comes_once_however_the_order_is_cut(shuffle, count):
    order = shuffle(count, 1, 2)
    whole = order.rows(0, count)
    assert np.array_equal(np.sort(whole), np.arange(count))
    pieces = [order.rows(start, min(start + 99_991, count)) for start in range(0, count, 99_991)]
    assert np.array_equal(np.concatenate([whole[:0], *pieces]), whole)


def test_every_order_of_five_rows_is_equally_likely():
    counts = collections.Counter(
        shuffled(5, 0, epoch).rows(0, 5).tobytes() for epoch in range(6000)
    )
    assert len(counts) == 120
    assert chi_squared_sigmas(list(counts.values())) < 4


@pytest.mark.parametrize("lag", [1, 2, 1024, 4096])
def test_a_million_rows_are_well_mixed(lag):
    count = 1_000_003
    order = shuffled(count, 0, lag).rows(0, count)
    for first, second in (np.arange(count), order), (order, np.roll(order, lag)):
        assert chi_squared_sigmas(np.bincount(first * 64 // count * 64 + second * 64 // count)) < 4
        assert chi_squared_sigmas(np.bincount(first % 64 * 64 + second % 64)) < 4


def test_a_block_shuffle_reads_few_long_ranges_at_a_time():
    count, window = 8 * BLOCK_ROWS * WINDOW_BLOCKS, BLOCK_ROWS * WINDOW_BLOCKS
    rows = block_shuffled(count, 0, 0).rows(window, 2 * window)
    assert WINDOW_BLOCKS // 2 < (np.diff(np.sort(rows)) > 1).sum() <= WINDOW_BLOCKS
    assert len(np.unique(rows[:4096] // BLOCK_ROWS)) >= WINDOW_BLOCKS


@given(st.integers(0, 20), st.integers(0, 60), st.integers(1, 5), st.integers(1, 6), st.booleans())
def test_ranks_share_out_every_step(start, left, batch_size, world_size, drop_last):
    ranks = [
        Schedule(start, start + left, batch_size, rank, world_size, drop_last)
        for rank in range(world_size)
    ]
    steps = (math.floor if drop_last else math.ceil)(left / (batch_size * world_size))
    assert {rank.steps for rank in ranks} == {steps}
    taken = []
    for step in range(steps):
        shares = [range(*rank.share(step)) for rank in ranks]
        sizes = list(map(len, shares))
        assert max(sizes) <= min(batch_size, min(sizes) + 1)
        assert min(sizes) > 0 or left < world_size or batch_size == 1
        taken += [position for share in shares for position in share]
        assert ranks[0].position(step + 1) == start + len(taken)
    assert taken == list(
        range(start, start + (steps * batch_size * world_size if drop_last else left))
    )
