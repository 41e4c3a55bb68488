"""examples/autoencoder.py on DistilGPT2, which it downloads. `make frameworks` runs it."""

import os
import re
import subprocess
import sys

from support import ROOT


def test_it_learns_from_shards_that_grow_and_resumes(tmp_path):
    def run(epochs):
        command = [
            sys.executable,
            ROOT / "examples" / "autoencoder.py",
            tmp_path,
            "--epochs",
            epochs,
        ]
        return subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, text=True)

    lines = re.findall(r"([\d,]+) rows. It explains (-?[\d.]+)%", run("2") + run("3"))
    assert [rows for rows, _ in lines] == ["4,064", "8,128", "12,192"]
    first, second, third = (float(share) for _, share in lines)
    assert first < second < third
    assert third > 40
