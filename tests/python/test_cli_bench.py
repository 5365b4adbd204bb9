"""The native executable's `bench` and `info`, which count the same bytes."""

import re
import shutil

import pytest

import warpfuse
from tiny_models import (
    GEMMA4_EXPERTS,
    random_model,
)


def test_bench_counts_the_bytes_that_a_step_reads(cli_json, tiny_gpt2, device):
    flags = ("--batch", "1,3", "--prompt", 140, "--steps", 3, "--runs", 2, "--precision", "fp16")
    report = cli_json("bench", tiny_gpt2, *flags, "--device", device)
    matrices = 2 * 12 * 64 * 64 + 50257 * 64
    for batch, result in zip([1, 3], report["results"], strict=True):
        cache = batch * 2 * 2 * 64 * (141 + 142 + 143) / 3
        assert (result["batch"], result["expected_experts"]) == (batch, None)
        assert result["bytes_per_step"] == 2 * (matrices + cache + batch * 64)
        assert 0 < result["fastest_step_ms"] <= result["step_ms"] <= result["slowest_step_ms"]
        seconds_at_the_limit = result["bytes_per_step"] / report["bandwidth"]
        share = seconds_at_the_limit / (result["step_ms"] / 1000)
        assert result["bandwidth_share"] == pytest.approx(share)


def test_bench_and_info_follow_the_encodings(run_cli, cli_json, tiny_gpt2, device):
    flags = ("--precision", "int4", "--group-size", 32, "--device", device)
    report = cli_json("bench", tiny_gpt2, *flags, "--prompt", 9, "--steps", 1, "--runs", 1)
    layers, head, cache = 2 * 12 * 64 * 64, (50257 + 1) * 64, 2 * 2 * 64 * 10
    assert report["results"][0]["bytes_per_step"] == (5 * layers + 8.5 * head + 16 * cache) / 8
    expected = {"precision": "int4", "dtype": "fp16", "group_size": 32, "bits_per_weight": 5}
    for described in (report, cli_json("info", tiny_gpt2, *flags)):
        assert {name: described[name] for name in expected} == expected
    assert re.search(
        r"^bits_per_weight +5.00$", run_cli("info", tiny_gpt2, *flags).stdout, re.MULTILINE
    )
    assert cli_json("info", tiny_gpt2)["group_size"] is None


def test_bench_counts_the_experts_that_a_step_is_expected_to_read(run_cli, cli_json, tmp_path):
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32}
    random_model("mixtral", "bf16", **sizes).save_pretrained(tmp_path)
    flags = ("--batch", "1,2", "--prompt", 49, "--steps", 1, "--runs", 1, "--device", "cpu")
    one, two = cli_json("bench", tmp_path, *flags)["results"]
    assert (one["expected_experts"], two["expected_experts"]) == (2, 3.5)
    experts, cache = 1.5 * 3 * 32 * 128, 50 * 2 * 2 * 32
    assert two["bytes_per_step"] - one["bytes_per_step"] == 2 * (2 * (experts + cache) + 128)
    assert re.search(
        r"if routing is even\n.* 2\.0\n.* 3\.5\n", run_cli("bench", tmp_path, *flags).stdout
    )


def test_bench_and_info_know_states_windows_and_shared_caches(cli_json, tmp_path):
    def bytes_per_row_and_info(model_type, **settings):
        random_model(model_type, "bf16", **settings).save_pretrained(tmp_path)
        flags = ("--batch", "1,2", "--prompt", 49, "--steps", 1, "--runs", 1, "--device", "cpu")
        one, two = cli_json("bench", tmp_path, *flags)["results"]
        return two["bytes_per_step"] - one["bytes_per_step"], cli_json("info", tmp_path)

    read, info = bytes_per_row_and_info("qwen3_5_text")
    state, channels, cache = 4 * 16 * 32, 2 * 2 * 16 + 4 * 32, 50 * 2 * 2 * 32
    assert read == 2 * 4 * state + 2 * (4 * channels + cache + 128)
    assert (info["recurrent_layers"], info["heads"], info["kv_heads"]) == (1, 4, 2)

    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    read, info = bytes_per_row_and_info("gemma4_text", num_kv_shared_layers=2, **layers)
    caches = 2 * (33 * 2 * 2 * 32 + 50 * 2 * 2 * 64)
    assert read == 2 * (caches + 128 + 4 * 64)
    assert (info["windowed_layers"], info["shared_cache_layers"]) == (2, 2)


def test_info_counts_experts_and_parameters(cli_json, tmp_path):
    sizes = GEMMA4_EXPERTS | {"attention_k_eq_v": True}  # with two matrices that serve twice
    model = random_model("gemma4_text", **sizes)
    model.save_pretrained(tmp_path)
    total = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    info = cli_json("info", tmp_path)
    assert (info["experts"], info["chosen_experts"], info["parameters"]) == (6, 2, total)
    assert info["active_parameters"] == total - 2 * (6 - 2) * 3 * 64 * 128


def test_bench_says_what_the_prefix_cache_spared(cli_json, tiny_gpt2):
    flags = ("--prompt", 140, "--steps", 1, "--runs", 1)
    cold = cli_json("bench", tiny_gpt2, *flags)
    warm = cli_json("bench", tiny_gpt2, *flags, "--prefix-cache")
    assert (cold["prefix_cache"], cold["results"][0]["cached_tokens"]) == (False, 0)
    assert (warm["prefix_cache"], warm["results"][0]["cached_tokens"]) == (True, 128)


def test_bench_samples_when_a_filter_is_given(run_cli, tiny_gpt2, tmp_path):
    # bench prints no tokens, but a model with `typical_p` refuses just the requests that sample.
    folder = shutil.copytree(tiny_gpt2, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "typical_p": 0.5}')
    bench = ("bench", folder, "--prompt=2", "--steps=1", "--runs=1")
    run_cli(*bench)
    assert "typical_p" in run_cli(*bench, "--top-p=0.9", status=1).stderr


def test_bench_runs_a_named_shape(run_cli):
    table = run_cli("bench", "--shape", "gpt2", "--prompt", 2, "--steps", 1, "--runs", 1).stdout
    assert "ms per step" in table
    assert re.search(r"\n +1( +[\d.]+){4} MB +[\d.]+%\n$", table)


def test_info_describes_the_machine_or_a_model(run_cli, cli_json, tiny_gpt2, device):
    machine = cli_json("info")
    assert "llama-3.1-8b" in machine["shapes"]
    assert ("gpu" in machine) != ("gpu_problem" in machine)
    described = cli_json("info", tiny_gpt2, "--device", device, "--max-batch", 2)
    with warpfuse.InferenceEngine(tiny_gpt2, device=device, max_batch=2) as engine:
        for name in ("device", "precision", "weight_bytes", "kv_cache_bytes", "max_context"):
            assert described[name] == getattr(engine.info, name)
    assert re.search(r"^vocab_size +50257$", run_cli("info", tiny_gpt2).stdout, re.MULTILINE)


def test_info_describes_a_shape_as_the_real_model(cli_json, gpt2_folder):
    flags = ("--device", "cpu", "--precision", "int8")
    shape, real = cli_json("info", "--shape", "gpt2", *flags), cli_json("info", gpt2_folder, *flags)
    for name in ("family", "layers", "parameters", "weight_bytes", "max_context"):
        assert shape[name] == real[name]
