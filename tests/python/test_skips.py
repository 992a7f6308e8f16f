"""In CI no test is skipped for a failed download or a missing tool."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

TESTS = """
import pytest

def test_download():
    pytest.skip("the model cannot be downloaded")

@pytest.mark.skipif(True, reason="needs FFmpeg")
def test_tool(): ...

@pytest.mark.skip(reason="needs a GPU")
def test_gpu(): ...
"""


@pytest.mark.parametrize(("ci", "summary"), [("", "3 skipped"), ("true", "1 failed, 1 skipped, 1 error")])
def test_only_a_gpu_may_be_missing_in_ci(tmp_path, ci, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    variables = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT / "tests/python"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "skips"], cwd=tmp_path, env=variables, capture_output=True
    )
    assert re.search(rf"^{summary} in ", result.stdout.decode(), re.MULTILINE) and result.returncode == bool(ci), result
