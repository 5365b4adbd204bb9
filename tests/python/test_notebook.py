"""Runs the cells of examples/quickstart.ipynb, on a machine whose GPU is too old or absent."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples" / "quickstart.ipynb"


def run_cells(folder, nvidia_smi, count=None):
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    program.chmod(0o755)
    cells = json.loads(NOTEBOOK.read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return subprocess.check_output(
        [sys.executable, "-c", "\n".join(code[:count])],
        env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"},
        text=True,
    )


@pytest.mark.usefixtures("smollm2_folder")
def test_with_an_old_gpu_it_says_so_and_runs_on_the_cpu(tmp_path):
    output = run_cells(tmp_path, "echo 'Tesla V100, 7.0'")
    assert "Tesla V100, is sm_70, which is older than the sm_75 that warpfuse needs" in output
    for result in ("device='cpu'", "Paris", "tokens/s", "GFLOP/s"):
        assert result in output


@pytest.mark.parametrize(
    ("nvidia_smi", "message"),
    [
        ("exit 9", "No NVIDIA GPU"),
        ("echo 'Tesla T4, 7.5'", "sm_75, and this notebook runs on it"),
        ("echo 'NVIDIA B200, 10.0'", "sm_100, and this notebook runs on"),
    ],
)
def test_it_names_the_device(tmp_path, nvidia_smi, message):
    assert message in run_cells(tmp_path, nvidia_smi, count=1)
