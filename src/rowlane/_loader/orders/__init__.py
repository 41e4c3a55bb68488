"""The orders of an epoch's rows. Checkpoints depend on them, so none can ever change."""

from rowlane._loader.orders.blocks import BlockShuffled
from rowlane._loader.orders.order import Order
from rowlane._loader.orders.sequential import Sequential
from rowlane._loader.orders.shuffled import Shuffled

SHUFFLES: dict[bool | str, type[Order]] = {
    True: Shuffled,
    False: Sequential,
    "block": BlockShuffled,
}
"""By the value of `shuffle=`, which is also what a state saves."""
