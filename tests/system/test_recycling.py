import numpy as np
import pytest

from rowlane._system import recycling

BYTE = np.dtype(np.uint8)


@pytest.fixture(autouse=True)
def empty_pool(monkeypatch):
    monkeypatch.setattr(recycling, "_pool", recycling._Pool())


@pytest.mark.parametrize("size", [recycling.SMALLEST, recycling.RECLAIMABLE])
def test_a_block_is_lent_again_only_once_its_last_view_is_gone(size):
    lender = recycling.Lender((size,), BYTE)
    array, start = lender.lend()
    assert (array.ctypes.data, lender.is_zero) == (start, True)
    view = array[5:].reshape(-1, 1)[::2]
    del array
    other, elsewhere = lender.lend()
    assert elsewhere == other.ctypes.data != start
    del view
    assert (lender.lend()[1], lender.is_zero) == (start, False)


def test_kept_memory_is_limited(monkeypatch):
    monkeypatch.setattr(recycling, "MAX_BYTES", 5 << 20)
    for mebibytes in 1, 2, 3, 6:
        recycling.pooled((mebibytes << 20,), BYTE)
    assert [size >> 20 for size, idle in recycling._pool.ended.items() if idle] == [2, 3]
    held = [recycling.pooled((1 << 20,), BYTE) for _ in range(9)]
    held.clear()
    assert sum(size * len(idle) for size, idle in recycling._pool.ended.items()) == 5 << 20


def test_large_blocks_take_turns_though_together_they_exceed_the_limit(monkeypatch):
    monkeypatch.setattr(recycling, "MAX_BYTES", recycling.RECLAIMABLE)
    lender = recycling.Lender((recycling.RECLAIMABLE,), BYTE)
    held = [lender.lend() for _ in range(3)]
    for _ in range(5):
        del held[0]
        held.append(lender.lend())
        assert not lender.is_zero
    held.clear()
    assert len(recycling._pool.ended[recycling.RECLAIMABLE]) == 1


@pytest.mark.parametrize(("holds_on", "offers"), [(False, 3), (True, 1)])
def test_the_system_may_take_back_a_large_block_unless_a_loop_holds_on(
    holds_on, offers, monkeypatch
):
    advice = []
    monkeypatch.setattr(recycling._Block, "madvise", lambda block, kind: advice.append(kind))
    for _ in range(3):
        recycling.Lender((recycling.RECLAIMABLE,), BYTE, holds_on=holds_on).lend()
    assert advice.count(recycling.MADV_FREE) == offers
    assert recycling._pool._size == recycling.RECLAIMABLE
