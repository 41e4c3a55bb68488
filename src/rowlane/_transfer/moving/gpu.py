"""Copies between pieces of a GPU's memory and pinned memory, which its kernels can reach."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl

from rowlane._system.memory import Array
from rowlane._torch.gpu import launch
from rowlane._types import Tensor, TorchDevice

TILE = 1024
_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}


def copy_pieces(
    addresses: Array,
    sizes: Array,
    offsets: Array,
    flat: Tensor,
    device: TorchDevice,
    is_gather: bool,
) -> None:
    """Each piece has an address, and an offset in the bytes of `flat`. No two targets overlap."""
    bits = int(np.bitwise_or.reduce(addresses | sizes | offsets)) | flat.data_ptr() | max(_WORDS)
    size = bits & -bits  # of the widest word that keeps every piece whole and aligned
    ends = sizes.cumsum() // size
    firsts, words = ends - sizes // size, int(ends[-1])
    table = np.stack([firsts, addresses - firsts * size, offsets - firsts * size])
    arguments = torch.from_numpy(table).to(device), len(sizes), words, flat, int(is_gather)
    launch(copy_words, (-(-words // TILE),), device, *arguments, _WORDS[size], TILE)


@triton.jit(do_not_specialize=["pieces", "words", "flat", "is_gather"])
def copy_words(
    table: tl.tensor,
    pieces: tl.tensor,
    words: tl.tensor,
    flat: tl.tensor,
    is_gather: tl.tensor,
    WORD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Words are numbered through all pieces, so that each program has the same work at any size.

    The rows of `table` hold each piece's first word, and where word 0 would lie on either side.
    """
    word = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    piece, left = tl.zeros((TILE,), tl.int32), pieces
    while left > 1:
        half = left // 2
        piece += tl.where(tl.load(table + piece + half) <= word, half, 0)
        left -= half
    within, exists = word * (WORD.primitive_bitwidth // 8), word < words
    on_device = (tl.load(table + pieces + piece) + within).to(tl.pointer_type(WORD))
    on_host = (flat + tl.load(table + 2 * pieces + piece) + within).to(tl.pointer_type(WORD))
    if is_gather != 0:
        tl.store(on_host, tl.load(on_device, exists), exists)
    else:
        tl.store(on_device, tl.load(on_host, exists), exists)
