"""Each example script runs with no arguments."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_and_prints_result(path, tmp_path, monkeypatch):
    # An installed copy might be stale, and would compile every loop a second time.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    process = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.strip()
