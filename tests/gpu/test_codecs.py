"""What every codec must do on a device."""

# ruff: noqa: F811

import numpy as np
import torch
from gpu_checks import assert_same_on
from records.examples import codec, mixed_layouts, random_records, reference_unpack  # noqa: F401

from rowlane._records.unpack_device import DeviceUnpacker


def test_any_bytes_unpack_as_the_format_says_beside_other_codecs(device, codec):
    rng, layouts = np.random.default_rng(0), mixed_layouts(codec)
    unpacker = DeviceUnpacker(layouts, torch.device(device))
    packs = [random_records(rng, record, 16) for record in layouts]
    padded = [np.pad(pack, [(0, 0), (0, unpacker.stride - pack.shape[1])]) for pack in packs]
    words = torch.from_numpy(np.concatenate(padded, axis=None).view(np.int64)).to(device)
    got = unpacker.unpack(words, 32, None, torch.arange(32, device=device) // 16)
    for at, group in enumerate(layouts[0].groups):
        each = zip(layouts, packs, strict=True)
        expected = [reference_unpack(one, pack, one.groups[at]) for one, pack in each]
        assert_same_on(device, got[group.feature], np.concatenate(expected))
