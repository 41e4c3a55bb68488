import re
import runpy
import subprocess
import sys

import pytest
from support import ROOT

REFERENCE = ROOT / "docs" / "api.md"  # test_docstrings runs its examples
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {REFERENCE})]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(examples(page), str(page), "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current():
    render = runpy.run_path(ROOT / "docs" / "make_api.py")["render"]
    assert REFERENCE.read_text() == render() + "\n", "run `make docs`"


def test_the_demo_resumes_exactly_and_beats_a_constant_guess():
    command = [sys.executable, ROOT / "examples" / "flights.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    model, constant = map(float, re.findall(r"log loss ([\d.]+)", output))
    assert model < constant / 2
    assert re.search(r"Resumed at epoch 1, row [1-9].*rows: 3 epochs", output, re.DOTALL)
