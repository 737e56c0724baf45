"""The examples run as written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
everywhere = pytest.mark.parametrize("name", ["CPU", pytest.param("CUDA", marks=pytest.mark.cuda)])


def run_example(script, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@everywhere
def test_quickstart(tmp_path, name):
    output = run_example("quickstart.py", tmp_path, "--steps", "400", "--platform", name)
    temperature = float(re.search(r"100.0%\t400\t\S+\t(\S+)", output)[1])
    assert 260 < temperature < 340
    assert "ns/day" in output
    assert ("cuda_graph      yes" in output) == (name == "CUDA")
    assert (tmp_path / "trajectory.dcd").stat().st_size > 10 * 1000 * 12


def test_learned_variable(tmp_path):
    output = run_example("learned_variable.py", tmp_path)
    assert int(re.search(r"Crossings: (\d+)", output)[1]) > 5
    assert 22 < int(re.search(r"Barrier: (\d+)", output)[1]) < 38
