"""The native executable's `perplexity`."""

import math
import re
import shutil

import pytest
import torch

import published_layouts as layouts
import warpfuse
from sentences import PROMPT, TEXT
from tiny_models import (
    load_reference,
    random_model,
    reference_logits,
)


@pytest.mark.parametrize("path", ["prefill", "decode"])
def test_perplexity_equals_that_of_transformers(cli_json, tiny_gpt2, gpt2_tokenizer, device, path):
    flags = ("--window", 50, "--path", path, "--precision", "fp32", "--device", device)
    result = cli_json("perplexity", tiny_gpt2, "-", *flags, stdin=TEXT.encode())
    ids = gpt2_tokenizer.encode(TEXT).ids
    assert len(ids) % 50 != 0
    windows = torch.tensor(ids[: len(ids) // 50 * 50]).view(-1, 50)
    with torch.no_grad():
        loss = load_reference(tiny_gpt2)(windows, labels=windows).loss
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert (result["windows"], result["tokens"]) == (len(windows), len(windows) * 49)


def test_against_adds_divergence_and_agreement(cli_json, tiny_gpt2, gpt2_tokenizer, device):
    flags = ("--windows", 1, "--window", 100, "--precision", "bf16", "--device", device)
    plain = cli_json("perplexity", tiny_gpt2, "-", *flags, stdin=TEXT.encode())
    result = cli_json(
        "perplexity", tiny_gpt2, "-", *flags, "--against", "fp32", stdin=TEXT.encode()
    )
    ids = gpt2_tokenizer.encode(TEXT).ids[:100]
    with warpfuse.InferenceEngine(tiny_gpt2, precision="bf16", device=device) as engine:
        rounded = torch.from_numpy(engine.logits(ids))[:-1].double().log_softmax(-1)
    exact = torch.from_numpy(reference_logits(load_reference(tiny_gpt2), ids))[:-1].log_softmax(-1)
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean().item()
    agreement = (exact.argmax(-1) == rounded.argmax(-1)).double().mean().item()
    assert result["mean_kl"] == pytest.approx(divergence, rel=1e-2)
    assert result["top1_agreement"] == pytest.approx(agreement)
    assert result["perplexity"] == pytest.approx(plain["perplexity"], rel=1e-5)
    loss = -exact[range(99), ids[1:]].mean().item()
    assert result["against_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


@pytest.mark.parametrize(("option", "usual"), [("prefill", "exact"), ("kv_cache_dtype", "fp32")])
def test_the_reference_quantises_neither_prompts_nor_its_cache(cli_json, tiny_gpt2, option, usual):
    def against(*flags):
        flags = ("--windows", 1, "--window", 20, "--device", "cpu", "--against", "fp32", *flags)
        return cli_json("perplexity", tiny_gpt2, "-", *flags, stdin=TEXT.encode())

    flag = "--" + option.replace("_", "-")
    exact, quantized = against("--precision", "fp32"), against("--precision", "fp32", flag, "fp8")
    assert (exact[option], quantized[option]) == (usual, "fp8")
    assert quantized["against_perplexity"] == exact["against_perplexity"]
    assert quantized["mean_kl"] > 0


def test_a_quantised_model_is_compared_with_itself_or_with_another_folder(
    run_cli, cli_json, tiny_gpt2, tmp_path
):
    def against(*flags):
        flags = ("--windows", 1, "--window", 20, "--precision", "int4", "--group-size", 32, *flags)
        return cli_json("perplexity", tiny_gpt2, "-", *flags, stdin=TEXT.encode())

    itself = against("--against", "fp32")
    assert (itself["precision"], itself["group_size"], itself["against"]) == ("int4", 32, "fp32")
    assert itself["mean_kl"] > 0
    assert against("--against-model", tiny_gpt2) == itself

    random_model("gpt2", vocab_size=50257, n_embd=32, n_head=1).save_pretrained(tmp_path / "other")
    other = against("--against-model", tmp_path / "other", "--against", "bf16")
    assert (other["perplexity"], other["against"]) == (itself["perplexity"], "bf16")
    assert other["mean_kl"] > 10 * itself["mean_kl"]

    random_model("gpt2").save_pretrained(tmp_path / "small")
    flags = ("--against-model", tmp_path / "small")
    refused = run_cli("perplexity", tiny_gpt2, "-", *flags, status=2, stdin=TEXT.encode())
    assert "another vocabulary" in refused.stderr


def test_a_reference_that_is_stored_quantised_is_warned_of(run_cli, tiny_gpt2, tmp_path):
    config = {"quant_method": "awq", "bits": 4, "group_size": 64}
    layouts.save_quantized(
        load_reference(tiny_gpt2),
        tmp_path,
        config,
        layouts.awq,
        lambda name: None if name == "lm_head" else {},
    )
    shutil.copy(tiny_gpt2 / "tokenizer.json", tmp_path)

    def messages(*flags):
        return run_cli("perplexity", tmp_path, "-", *flags, stdin=PROMPT.encode()).stderr

    assert re.search("warning: .* stored in int4.* --against-model", messages("--against", "fp32"))
    assert "warning" not in messages("--against-model", tiny_gpt2)


def test_a_short_text_is_one_window_and_one_token_is_too_few(run_cli, cli_json, tiny_gpt2):
    assert cli_json("perplexity", tiny_gpt2, "-", stdin=PROMPT.encode())["tokens"] == 4
    assert "at least 2" in run_cli("perplexity", tiny_gpt2, "-", stdin=b"a", status=1).stderr


def test_the_default_window_fits_the_context_and_the_cache(cli_json, tiny_gpt2):
    for flag, size in [("--max-context", 100), ("--kv-cache-tokens", 128)]:
        result = cli_json("perplexity", tiny_gpt2, "-", flag, size, stdin=2 * TEXT.encode())
        assert result["window"] == size
