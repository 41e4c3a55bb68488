import os
import shutil
import subprocess
import sys

from support import ROOT

TESTS = """
import pytest

@pytest.mark.skip(reason="Triton runs here")
def test_expected(): pass

@pytest.mark.skip(reason="a server is missing")
def test_marked(): pass

def test_within():
    pytest.skip("a tool is missing")
"""


def test_ci_fails_on_a_skip_that_it_does_not_expect(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    settings = os.environ | {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 2 errors" in done.stdout
