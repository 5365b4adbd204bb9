"""Prompts that quantise their activations: the options, and what that costs a real model."""

import json
import subprocess

import pytest
import torch

from sentences import PROSE
from tiny_models import log_softmax, random_model, random_tokens
from warpfuse import DeviceError, InferenceEngine

TOKENS = random_tokens(20, 256)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    random_model("llama", "bf16").save_pretrained(folder)
    return folder


def load(model, device, **options):
    try:
        return InferenceEngine(model, device=device, max_context=128, max_batch=1, **options)
    except DeviceError as error:
        if "needs a Hopper GPU" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("precision", ["int4", "bf16"])
def test_a_second_copy_is_reported_and_serves_prompts_alone(folder, device, precision):
    with (
        load(folder, device, precision=precision) as exact,
        load(folder, device, precision=precision, prefill="fp8") as engine,
    ):
        assert (exact.info.prefill, exact.info.prefill_weight_bytes) == ("exact", 0)
        assert (engine.info.precision, engine.info.prefill) == (precision, "fp8")
        added = engine.info.weight_bytes - exact.info.weight_bytes
        assert engine.info.prefill_weight_bytes == added > 0
        assert (engine.logits(TOKENS, path="decode") == exact.logits(TOKENS, path="decode")).all()
        assert (engine.logits(TOKENS) != exact.logits(TOKENS)).any()


@pytest.fixture(scope="module")
def phi3_folder(tmp_path_factory):
    """The same model as `folder`, with its projections fused."""
    llama, phi3 = random_model("llama", "bf16"), random_model("phi3", "bf16", rms_norm_eps=1e-6)
    weights = llama.state_dict()
    for name in phi3.state_dict():
        for fused, parts in {"qkv": "qkv", "gate_up": ["gate", "up"]}.items():
            if f".{fused}_proj" in name:
                weights[name] = torch.cat([weights.pop(name.replace(fused, x)) for x in parts])
    phi3.load_state_dict(weights)
    phi3.save_pretrained(fused_folder := tmp_path_factory.mktemp("phi3"))
    return fused_folder


@pytest.mark.parametrize(("precision", "prefill"), [("int4", "fp8"), ("auto", "int8")])
def test_phi3s_fused_projections_change_no_bit(folder, phi3_folder, device, precision, prefill):
    with (
        load(folder, device, precision=precision, prefill=prefill) as separate,
        load(phi3_folder, device, precision=precision, prefill=prefill) as fused,
    ):
        for path in ("prefill", "decode"):
            assert (fused.logits(TOKENS, path=path) == separate.logits(TOKENS, path=path)).all()


def test_the_commands_show_a_second_copy(folder, cli):
    def run(command, *flags):
        words = [cli, command, folder, "--device", "cpu", "--precision=int4", "--prefill=int8"]
        return subprocess.run([*words, *flags], capture_output=True, text=True, check=True)

    info = json.loads(run("info", "--json").stdout)
    assert info["prefill"] == "int8"
    assert 0 < info["prefill_weight_bytes"] < info["weight_bytes"]
    bench = run("bench", "--prompt=2", "--steps=1", "--runs=1")
    assert "int4 with int8 prefill from a second copy" in bench.stderr
    assert "in a second copy for prompts" in bench.stdout


@pytest.fixture(scope="module")
def gpt2_truth(gpt2_folder):
    with load(gpt2_folder, "cpu", precision="fp32") as engine:
        tokens = engine.tokenize(PROSE)[:128]
        return tokens, torch.from_numpy(log_softmax(engine.logits(tokens)))


@pytest.mark.parametrize(("prefill", "limit"), [("fp8", 0.03), ("int8", 0.01)])
def test_gpt2_stays_near_fp32(gpt2_folder, gpt2_truth, device, prefill, limit):
    tokens, exact = gpt2_truth
    with load(gpt2_folder, device, prefill=prefill) as engine:
        info = engine.info
        assert (info.precision, info.prefill, info.prefill_weight_bytes) == (prefill, prefill, 0)
        ours = torch.from_numpy(log_softmax(engine.logits(tokens)))
    assert (exact.exp() * (exact - ours)).sum(-1).mean() <= limit
