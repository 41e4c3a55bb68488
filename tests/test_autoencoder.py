"""examples/autoencoder.py on made-up activations. `make frameworks` runs it on a real model's."""

import re
import runpy

import torch
from support import ROOT

WIDTH, ROWS = 16, 600


def activations(shard):
    generator = torch.Generator().manual_seed(shard)
    return torch.randn(ROWS, WIDTH, generator=generator)


def test_each_epoch_sees_all_shards_so_far_and_a_resumed_run_learns_the_same(tmp_path, capsys):
    example, seen = runpy.run_path(str(ROOT / "examples" / "autoencoder.py")), []
    train, unexplained = example["train"], example["unexplained"]

    def noting(model, rows):
        if torch.is_grad_enabled():
            seen.append(rows.clone())
        return unexplained(model, rows)

    train.__globals__["unexplained"] = noting
    train(tmp_path / "whole", 3, activations)
    whole, output = torch.cat(seen), capsys.readouterr().out
    assert re.findall(r"([\d,]+) rows", output) == ["600", "1,200", "1,800"]
    for count, epoch in enumerate(whole.split([ROWS, 2 * ROWS, 3 * ROWS]), 1):
        stored = torch.cat([activations(shard) for shard in range(count)]).bfloat16()
        assert not torch.equal(epoch, stored)
        assert sorted(epoch.tolist()) == sorted(stored.tolist())

    seen.clear()
    for epochs in 1, 3:
        train(tmp_path / "resumed", epochs, activations)
    assert torch.equal(torch.cat(seen), whole)
    assert capsys.readouterr().out == output
