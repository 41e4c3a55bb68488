import re
import runpy
import sys

import pytest
from support import ROOT


def test_the_example_repeats_exactly_and_learns_as_with_torch(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dlrm.py", "--steps", "3"])
    runpy.run_path(str(ROOT / "examples" / "dlrm.py"), run_name="__main__")
    output = capsys.readouterr().out
    with_torch, first, second = map(float, re.findall(r"log loss ([\d.]+)", output))
    assert first == second == pytest.approx(with_torch, abs=1e-3)
    assert first < 0.5  # an untrained model gives 0.69
    assert "the same, bit for bit" in output
