"""The Triton twin of the shuffle's permutation."""

import triton
import triton.language as tl

from rowlane._system.memory import Array
from rowlane._torch.gpu import launch
from rowlane._torch.gpu_words import Lanes
from rowlane._torch.tensors import to_device
from rowlane._types import Tensor

TILE = tl.constexpr(1024)


@triton.jit
def _mix(half: Lanes, key: Lanes) -> Lanes:
    mixed = (half ^ key) * 0x9E3779B1
    return (mixed ^ (mixed >> 15)) * 0x85EBCA77


@triton.jit
def _feistel(
    rows: Lanes, keys: Lanes, low_bits: Lanes, highs: Lanes, ROUNDS: tl.constexpr
) -> Lanes:
    mask = ((1 << low_bits) - 1).to(tl.uint32)
    high, low = (rows >> low_bits).to(tl.uint32), rows.to(tl.uint32) & mask
    for round_ in tl.static_range(0, ROUNDS, 2):
        first, second = tl.load(keys + round_), tl.load(keys + round_ + 1)
        turn = _mix(low, first.to(tl.uint32)).to(tl.uint64) * highs.to(tl.uint64) >> 32
        high += turn.to(tl.uint32)
        high = tl.minimum(high, high - highs.to(tl.uint32))  # modulo `highs`
        mixed = _mix(high, second.to(tl.uint32))
        low = (low ^ mixed ^ (mixed >> 16)) & mask
    return high.to(tl.int64) << low_bits | low.to(tl.int64)


@triton.jit(do_not_specialize=["length"])
def permute(positions: Lanes, length: Lanes, permutation: Lanes, ROUNDS: tl.constexpr) -> None:
    """Replaces positions by their rows. `permutation` is its count, low bits, highs and keys."""
    count, low_bits, highs = (
        tl.load(permutation),
        tl.load(permutation + 1),
        tl.load(permutation + 2),
    )
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    rows = tl.load(positions + places, mask=places < length, other=0)
    is_pending = places < length
    while tl.max(is_pending.to(tl.int32)) > 0:
        rows = tl.where(is_pending, _feistel(rows, permutation + 3, low_bits, highs, ROUNDS), rows)
        is_pending = rows >= count
    tl.store(positions + places, rows, mask=places < length)


def permute_in_place(positions: Tensor, permutation: Array, rounds: int) -> None:
    device, grid = positions.device, (-(-len(positions) // TILE.value),)
    words = to_device(permutation, "int64", device)
    launch(permute, grid, device, positions, len(positions), words, ROUNDS=rounds)
