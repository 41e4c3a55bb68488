import os
from pathlib import Path

import pytest

from rowlane._system.memory import HUGE_PAGE, address
from rowlane._system.shared import CAN_SHARE, create_shared, map_shared

pytestmark = pytest.mark.skipif(not CAN_SHARE, reason="needs Linux")


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:rowlane")


@pytest.mark.parametrize("size", [1, 4 * HUGE_PAGE + 5])
def test_shared_memory_starts_on_a_huge_page_and_goes_with_its_last_view(size):
    before = mappings()
    owned, descriptor = create_shared(size, others_may_write=False)
    mapped = map_shared(descriptor, size, writable=False)
    with pytest.raises(PermissionError):
        map_shared(descriptor, size, writable=True)
    with pytest.raises(ValueError, match="smaller"):
        map_shared(descriptor, size + 1, writable=False)
    os.close(descriptor)
    assert (len(mapped), mapped.any(), mapped.flags.writeable) == (size, False, False)
    assert address(owned) % HUGE_PAGE == address(mapped) % HUGE_PAGE == 0
    owned[-1], last = 7, mapped[-1:]
    del owned, mapped
    assert last.tolist() == [7]
    del last
    assert mappings() <= before
