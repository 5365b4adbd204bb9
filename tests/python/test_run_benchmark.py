"""scripts/run_benchmark.py: every engine does the same work, and all of it is reported."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tiny_models import random_model

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "run_benchmark.py"


def test_the_report_has_every_engine_and_they_agree(device, tmp_path):
    random_model("llama", vocab_size=10_000).save_pretrained(tmp_path / "model")
    flags = f"--device {device} --precision fp32 int8 --compare-pytorch --threads 1"
    flags += " --tokens 5,20 --batch 1,2 --seconds 0"
    command = [sys.executable, SCRIPT, "model", *flags.split()]
    table = subprocess.check_output(command, cwd=tmp_path, text=True)

    folder = tmp_path / "benchmark-results"
    engines = json.loads((folder / "results.json").read_text())["engines"]
    expected = {"warpfuse fp32", "warpfuse int8", "transformers"}
    if device == "cuda":
        expected |= {"transformers, compiled", "PyTorch, CUDA graph", "warpfuse fp32, CPU"}
    assert {name for name in engines if not name.startswith("llama.cpp")} == expected
    for name in expected:
        assert f"| {name} |" in table
        assert list(engines[name]["ms_per_token"]) == ["5", "20"]
        assert list(engines[name]["tokens_per_second"]) == (["1"] if "CPU" in name else ["1", "2"])
        if "int8" not in name:
            assert engines[name]["tokens"][:8] == engines["warpfuse fp32"]["tokens"][:8]
    for plot in ("speed.png", "costs.png"):
        assert (folder / plot).read_bytes().startswith(b"\x89PNG")


def test_a_failure_costs_one_engine_and_resuming_keeps_the_others(tmp_path):
    random_model("llama", vocab_size=10_000).save_pretrained(tmp_path / "model")

    def run(*flags):
        small = "--device cpu --threads 1 --tokens 5 --batch 1 --seconds 0"
        command = [sys.executable, SCRIPT, "model", *small.split(), *flags]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        report = json.loads((tmp_path / "benchmark-results" / "results.json").read_text())
        return result, report["engines"]

    result, first = run("--precision", "int3", "fp32")
    assert result.returncode == 1
    assert "Not measured: warpfuse int3." in result.stderr
    assert "| warpfuse fp32 |" in result.stdout

    result, second = run("--precision", "int8", "fp32", "--resume")
    assert result.returncode == 0, result.stderr
    assert second["warpfuse fp32"] == first["warpfuse fp32"]
    assert "| warpfuse int8 |" in result.stdout


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_the_work_that_the_graphs_capture_gives_the_tokens_of_generate(
    family, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from benchmarking.pytorch import Eager, Graph

    monkeypatch.setattr(torch, "compile", lambda work: work)
    monkeypatch.setattr(Graph, "_capture", lambda self, work: work() or work)
    random_model(family).save_pretrained(tmp_path)
    with torch.no_grad():  # restores what the engines switch off
        eager, graph = (way(tmp_path, "cpu", torch.get_num_threads()) for way in (Eager, Graph))
        for prompts in ([[5, 9, 2]], [[7] * 20], [[5, 9, 2]], [[8, 1, 4], [3, 3, 3]]):
            assert graph.generate(prompts, 12).tokens == eager.generate(prompts, 12).tokens
