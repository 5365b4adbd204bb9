"""scripts/run_benchmark.py: every engine does the same work, and all of it is reported."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tiny_models import random_model
from warpfuse import _native

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "run_benchmark.py"
RESULTS = Path("benchmark-results")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A new folder, in which `vllm` is the stand-in."""
    shutil.copy(Path(__file__).with_name("stand_in_vllm.py"), tmp_path / "vllm.py")
    paths = [Path(each).absolute() for each in os.getenv("PYTHONPATH", "").split(":") if each]
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, [tmp_path, *paths])))
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)


def run(flags, status=0):
    command = [sys.executable, SCRIPT, "--seconds", "0", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def saved(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def vllm_log():
    """Its starts, and its calls."""
    entries = list(map(json.loads, Path("vllm.jsonl").read_text().splitlines()))
    return [[each for each in entries if key in each] for key in ("options", "prompts")]


def test_the_report_has_every_engine_and_they_agree(device, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling would take minutes
    random_model("llama", vocab_size=10_000).save_pretrained("model")
    flags = f"model --device {device} --precision fp32 int8 --compare-pytorch --threads 1"
    table = run(f"{flags} --tokens 5,20 --batch 1,2 --agents 2,40,2 --peers vllm").stdout

    engines = saved("results")["engines"]
    real = {"warpfuse fp32", "warpfuse int8", "transformers"}
    if device == "cuda":
        real |= {"transformers, compiled", "PyTorch, CUDA graph", "warpfuse fp32, CPU"}
    assert set(engines) == {*real, "vLLM fp32", "vLLM int8, dummy weights"}
    for name, engine in engines.items():
        assert f"| {name} |" in table
        assert list(engine["ms_per_token"]) == ["5", "20"]
        batches = ["1"] if "CPU" in name else ["1", "2"]
        assert list(engine["tokens_per_second"]) == list(engine["step_ms"]) == batches
        has_agents = name.startswith(("warpfuse", "vLLM")) and "CPU" not in name
        assert (engine["agents_seconds"] is not None) == has_agents
        if name in real and "int8" not in name:
            assert engine["tokens"][:8] == engines["warpfuse fp32"]["tokens"][:8]
    for plot in ("speed.png", "costs.png"):
        assert (RESULTS / plot).read_bytes().startswith(b"\x89PNG")

    (stored, dummy), calls = vllm_log()
    assert stored["options"]["model"] == str(Path("model").absolute())
    assert "load_format" not in stored["options"]
    assert dummy["options"]["load_format"] == "dummy"
    assert "quantization_config" in dummy["config"]
    *_, first_token, whole, _, first_turn, second_turn = calls  # with the agents' warm-up between
    assert (len(whole["prompts"][0]), first_token["count"], whole["count"]) == (448, 1, 129)
    assert whole["prompts"][0][:8] != first_token["prompts"][0][:8]  # or a prefix cache would help
    for before, after in zip(first_turn["prompts"], second_turn["prompts"], strict=True):
        assert after[:-256] == before + [7] * 128


def test_a_failure_costs_one_engine_and_resuming_keeps_the_others():
    random_model("llama", vocab_size=10_000).save_pretrained("model")
    small = "model --device cpu --threads 1 --tokens 5 --batch 1 --peers"

    done = run(f"{small} --precision int3 fp32", status=1)
    assert "Not measured: warpfuse int3." in done.stderr
    assert "| warpfuse fp32 |" in done.stdout
    first = saved("results")["engines"]

    assert "| warpfuse int8 |" in run(f"{small} --precision int8 fp32 --resume").stdout
    assert saved("results")["engines"]["warpfuse fp32"] == first["warpfuse fp32"]


def test_a_shape_has_its_figures_and_resuming_measures_only_what_failed(device):
    agents = "2,40,2" if device == "cuda" else "none"  # which need a checkpoint, and so take long
    flags = f"--shapes gpt2:int8 --device {device} --threads 1 --batch 1 --agents {agents}"
    done = run(flags + ' --peers vllm --vllm-options {"fails_at_batch":1}', status=1)
    assert "Not measured: vLLM on gpt2:int8." in done.stderr
    first = saved("headline")["rows"]["gpt2:int8"]
    figures = ["step_ms_at_1", *["agents_seconds"] * (device == "cuda")]
    assert (list(first["warpfuse"]), first["vLLM"]) == (figures, {})

    tables = run(f"{flags} --peers vllm --resume").stdout
    second = saved("headline")["rows"]["gpt2:int8"]
    assert (second["warpfuse"], list(second["vLLM"])) == (first["warpfuse"], figures)
    assert "| Step at batch 1, ms | warpfuse | vLLM |\n| --- | --- | --- |\n| gpt2:int8 |" in tables
    starts, _ = vllm_log()
    assert [start["is_quiet"] for start in starts] == [True, True]

    (RESULTS / "headline.png").unlink()
    assert run("--shapes --draw").stdout == tables
    assert (RESULTS / "headline.png").read_bytes().startswith(b"\x89PNG")


def test_vllm_is_given_each_shape_of_the_readme_at_its_sizes():
    import transformers

    from benchmarking import headline, vllm_peer

    for shape in {headline.Row(*row.split(":")).shape for row in headline.ROWS.split()}:
        settings = json.loads(_native.shape_config(shape))
        vllm_peer.dummy_model(vllm_peer.config_of_shape(settings), "int4", Path(shape))
        config = transformers.AutoConfig.from_pretrained(shape)
        method = "mxfp4" if shape.startswith("gpt-oss") else "compressed-tensors"
        assert config.quantization_config["quant_method"] == method
        assert getattr(transformers, config.architectures[0]).config_class is type(config)
        ours, theirs = transformers.AutoConfig.for_model(**settings), config.get_text_config()
        for size in ("hidden_size", "num_hidden_layers", "vocab_size", "tie_word_embeddings"):
            assert getattr(theirs, size) == getattr(ours, size), (shape, size)
        if shape.startswith("qwen3.5"):
            assert theirs.mamba_ssm_dtype == "float32"


@pytest.mark.parametrize(
    ("name", "starts"),
    [("llama-3.1-8b", [([1], True)]), ("qwen3.5-9b", [([1], False), ([], True)])],
)
def test_vllms_steps_are_timed_with_its_default_prefix_cache(name, starts, monkeypatch):
    from benchmarking import headline, workloads

    def describe(self, make, work):
        yield work.batches, make.args[0].get("enable_prefix_caching", False)

    monkeypatch.setattr(headline.Shape, "_time", describe)
    settings = headline.Settings("cuda", 1, 0, [1], workloads.Agents(), {}, Path("configs"))
    shape = headline.Shape(name, Path(), settings)
    assert list(shape.engines(["vllm"])["vLLM"](headline.Row(name), shape.work)) == starts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shapes gpt3", "choose one of gpt2"),
        ("--shapes gpt2 --precision int4", "--precision is for a model"),
        ("model --shapes", "not allowed with"),
        ("--batch 0", "below 1"),
    ],
)
def test_wrong_flags_are_refused(flags, message):
    assert message in run(flags, status=2).stderr


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_the_work_that_the_graphs_capture_gives_the_tokens_of_generate(
    family, tmp_path, monkeypatch
):
    from benchmarking.pytorch import Eager, Graph

    monkeypatch.setattr(torch, "compile", lambda work: work)
    monkeypatch.setattr(Graph, "_capture", lambda self, work: work() or work)
    random_model(family).save_pretrained(tmp_path)
    with torch.no_grad():  # restores what the engines switch off
        eager, graph = (way(tmp_path, "cpu", torch.get_num_threads()) for way in (Eager, Graph))
        for prompts in ([[5, 9, 2]], [[7] * 20], [[5, 9, 2]], [[8, 1, 4], [3, 3, 3]]):
            assert graph.generate(prompts, 12).replies == eager.generate(prompts, 12).replies
