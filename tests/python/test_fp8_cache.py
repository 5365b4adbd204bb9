"""A KV cache in FP8: against transformers with the same rounding, and in the commands."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from tiny_models import (
    TORCH_DTYPES,
    load_reference,
    random_model,
    random_tokens,
    reference_logits,
    rms_error,
)
from warpfuse import InferenceEngine

FP8 = torch.float8_e4m3fn
TOKENS = random_tokens(300, 256)
MODELS = {
    "gpt2": {"n_layer": 1, "n_positions": 512},
    "llama": {"num_hidden_layers": 1, "head_dim": 80},
    "mistral": {"num_hidden_layers": 1, "head_dim": 64, "sliding_window": 40},
    "qwen3": {"num_hidden_layers": 1, "head_dim": 128},
    "smollm3": {"num_hidden_layers": 1, "no_rope_layers": [0]},
}

# Where two programs' keys and values differ by a share p of a step of FP8, that share of their
# codes differ, by a whole step. Their logits are then sqrt(12 p) times the noise of FP8 apart. In
# one layer p is about 2^-17 with the CPU's FP32 inputs and 2^-7 with a GPU's FP16 ones, which gives
# 0.01 and 0.3. The first is about one code, which may matter more than most. No rounding gives 1.
SHARE_OF_NOISE = {"cpu": 0.1, "cuda": 0.5}


def round_keys_and_values(monkeypatch, dtype, key_scale=1, value_scale=1):
    """Has transformers attend to keys and values that went through `dtype` and then FP8."""
    attend = torch.nn.functional.scaled_dot_product_attention
    largest = torch.finfo(FP8).max

    def rounded(x, scale):
        return (x / scale).to(dtype).clamp(-largest, largest).to(FP8).to(x.dtype) * scale

    def attend_rounded(queries, keys, values, **options):
        return attend(queries, rounded(keys, key_scale), rounded(values, value_scale), **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend_rounded)


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    random_model(request.param, "fp16", **MODELS[request.param]).save_pretrained(folder)
    return folder


def load(folder, device, **options):
    return InferenceEngine(folder, device=device, max_context=512, max_batch=1, **options)


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "fp32"), ("cpu", "fp16"), pytest.param("cuda", "fp16", marks=pytest.mark.gpu)],
)
def test_logits_match_transformers_with_a_rounded_cache(folder, device, precision, monkeypatch):
    model = load_reference(folder)
    exact = reference_logits(model, TOKENS)
    round_keys_and_values(monkeypatch, TORCH_DTYPES[precision])
    expected = reference_logits(model, TOKENS)
    noise = rms_error(expected, exact)
    with load(folder, device, precision=precision, kv_cache_dtype="fp8") as engine:
        for path in ("prefill", "decode"):
            gap = rms_error(engine.logits(TOKENS, path=path), expected)
            assert gap < SHARE_OF_NOISE[device] * noise, path


def qwen2_with_large_biases():
    """As in Qwen2.5, the bias is on a slowly turning pair, which the queries weigh lightly."""
    model = random_model("qwen2", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    last = attention.head_dim - 1
    with torch.no_grad():
        attention.k_proj.bias[last] = 1500
        for parameter in attention.q_proj.parameters():
            parameter[last // 2 :: attention.head_dim // 2] /= 200
        attention.v_proj.bias[0] = 600
        attention.o_proj.weight[:, :: attention.head_dim] /= 600
    return model


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ({}, (4, 2)),
        ({"k_scale": 0.0, "v_scale": float("nan")}, (4, 2)),
        ({"k_scale": 3.7, "v_scale": [[[0.1]], [[1.45]]]}, (3.7, 1.45)),
        ({"k_proj.k_scale": [3.7]}, (3.7, 2)),
    ],
)
def test_large_keys_and_values_are_scaled(stored, scales, device, tmp_path, monkeypatch):
    model = qwen2_with_large_biases().eval()
    tensors = {f"model.layers.0.self_attn.{name}": torch.tensor(stored[name]) for name in stored}
    model.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(weights).items()} | tensors, weights)
    precision = "fp32" if device == "cpu" else "fp16"

    def rounded_logits(*scales):
        with monkeypatch.context() as patch:
            round_keys_and_values(patch, TORCH_DTYPES[precision], *scales)
            return reference_logits(model, TOKENS)

    exact, expected = reference_logits(model, TOKENS), rounded_logits(*scales)
    noise = rms_error(expected, exact)
    assert rms_error(rounded_logits(1, 1), exact) > 2 * noise, "nothing saturates"
    with load(tmp_path, device, precision=precision, kv_cache_dtype="fp8") as engine:
        for path in ("prefill", "decode"):
            gap = rms_error(engine.logits(TOKENS, path=path), expected)
            assert gap < SHARE_OF_NOISE[device] * noise, path


def test_info_shows_a_cache_of_half_the_size(tiny_llama_folder, device):
    def info(**options):
        with load(tiny_llama_folder, device, precision="bf16", **options) as engine:
            return engine.info

    usual, narrow = info(), info(kv_cache_dtype="fp8")
    assert (usual.kv_cache_dtype, narrow.kv_cache_dtype, narrow.dtype) == ("bf16", "fp8", "bf16")
    assert narrow.kv_cache_tokens == usual.kv_cache_tokens
    assert 2 * narrow.kv_cache_bytes == usual.kv_cache_bytes


def test_the_commands_count_a_byte_for_each_element(tiny_llama_folder, cli):
    def run(command, *flags):
        words = [cli, command, tiny_llama_folder, "--device=cpu", "--precision=fp16", "--json"]
        result = subprocess.run([*words, *flags], capture_output=True, text=True, check=True)
        return json.loads(result.stdout), result.stderr

    assert run("info", "--kv-cache-dtype=fp8")[0]["kv_cache_dtype"] == "fp8"
    sizes = ("--prompt=9", "--steps=1", "--runs=1")
    usual, _ = run("bench", *sizes)
    narrow, notes = run("bench", *sizes, "--kv-cache-dtype=fp8")
    assert "fp16 with an fp8 cache" in notes
    assert (usual["kv_cache_dtype"], narrow["kv_cache_dtype"]) == ("fp16", "fp8")
    saved = usual["results"][0]["bytes_per_step"] - narrow["results"][0]["bytes_per_step"]
    assert saved == 10 * 2 * 2 * 2 * 32  # tokens, layers, a key and a value, KV heads, head size
