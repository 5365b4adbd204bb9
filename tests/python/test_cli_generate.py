"""The native executable's `generate` and `tokenize`."""

import json
import math
import subprocess
from pathlib import Path

import pytest
import torch

import warpfuse
from sentences import PROMPT, TEXT
from tiny_models import (
    load_reference,
    random_model,
    reference_choices,
)


def test_real_text_goes_to_stdout_and_the_rest_to_stderr(
    run_cli, gpt2_folder, gpt2_tokenizer, device
):
    flags = ("--max-tokens", 12, "--precision", "fp32", "--device", device)
    result = run_cli("generate", gpt2_folder, PROMPT, *flags)
    prompt = torch.tensor([gpt2_tokenizer.encode(PROMPT).ids])
    expected = load_reference(gpt2_folder).generate(prompt, max_new_tokens=12, do_sample=False)
    assert result.stdout == gpt2_tokenizer.decode(expected[0, prompt.shape[1] :].tolist()) + "\n"
    assert f"fp32 on {device}" in result.stderr
    assert "12 generated (length)" in result.stderr


def test_every_sampling_flag_means_what_it_does_in_python(cli_json, tiny_gpt2):
    sampling = {
        "max_tokens": 40,
        "temperature": 0.7,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.05,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "seed": 2**64 - 1,
        "logprobs": 2,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    flags += ["--logit-bias", "11=+9", "--logit-bias", "13=-inf", "--ignore-eos"]
    result = cli_json("generate", tiny_gpt2, PROMPT, *flags)
    with warpfuse.InferenceEngine(tiny_gpt2) as engine:
        bias = {11: 9, 13: -math.inf}
        expected = engine.complete(PROMPT, logit_bias=bias, ignore_eos=True, **sampling)
    assert result["token_ids"] == expected.token_ids
    assert result["text"] == expected.text
    assert result["logprobs"] == pytest.approx(expected.logprobs)
    assert [[int(token) for token in top] for top in result["top_logprobs"]] == [
        list(top) for top in expected.top_logprobs
    ]
    assert (result["finish_reason"], result["prompt_tokens"]) == ("length", 5)


@pytest.mark.parametrize("character", ['"', "\\", "\n", "\t", "\x00", "é"])
def test_json_holds_any_text(cli_json, tiny_gpt2, gpt2_tokenizer, character):
    [token] = gpt2_tokenizer.encode(character).ids
    result = cli_json("generate", tiny_gpt2, "a", "--max-tokens", 2, f"--logit-bias={token}=100")
    assert result["text"] == character * 2


def test_n_results_come_a_line_each_with_the_prompts_scores(run_cli, tiny_gpt2):
    flags = ("--n", 3, "--seed", 5, "--max-tokens", 4, "--prompt-logprobs", "--json")
    results = map(json.loads, run_cli("generate", tiny_gpt2, PROMPT, *flags).stdout.splitlines())
    with warpfuse.InferenceEngine(tiny_gpt2) as engine:
        expected = engine.complete(PROMPT, n=3, seed=5, max_tokens=4, prompt_logprobs=True)
    for result, each in zip(results, expected, strict=True):
        assert result["token_ids"] == each.token_ids
        assert result["prompt_logprobs"] == each.prompt_logprobs


def test_the_earliest_of_several_stop_strings_ends_the_text(run_cli, tiny_gpt2):
    text = run_cli("generate", tiny_gpt2, PROMPT, "--max-tokens", 20).stdout
    first, second = text[20:24], text[40:44]
    stopped = run_cli("generate", tiny_gpt2, PROMPT, "--stop", second, "--stop", first).stdout
    assert stopped == text[: min(text.index(first), text.index(second))] + "\n"


def test_a_model_without_a_tokenizer_takes_and_prints_ids(run_cli, tmp_path):
    reference = random_model("llama")
    reference.save_pretrained(tmp_path)
    flags = ("--prompt-ids", "5,6,7", "--max-tokens", 8, "--precision", "fp32")
    ids = [int(word) for word in run_cli("generate", tmp_path, *flags).stdout.split()]
    assert len(ids) == 8
    assert ids == reference_choices(reference, [5, 6, 7], ids)
    assert "tokenizer.json" in run_cli("generate", tmp_path, "text", status=1).stderr


def test_printed_ids_can_be_given_back_as_a_prompt(run_cli, tiny_gpt2):
    expected = run_cli("generate", tiny_gpt2, PROMPT, "--max-tokens", 4).stdout
    ids = run_cli("tokenize", tiny_gpt2, PROMPT).stdout.strip()
    for spelling in (ids, ids.replace(" ", ", ")):
        result = run_cli("generate", tiny_gpt2, "--prompt-ids", spelling, "--max-tokens", 4)
        assert result.stdout == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_and_pipes_lose_only_their_last_newline(
    cli_json, tiny_gpt2, gpt2_tokenizer, tmp_path, encoding, newline
):
    saved = (TEXT + "\n").replace("\n", newline).encode(encoding)
    (tmp_path / "text").write_bytes(saved)
    expected = {"token_ids": gpt2_tokenizer.encode(TEXT).ids}
    assert cli_json("tokenize", tiny_gpt2, "--prompt-file", tmp_path / "text") == expected
    assert cli_json("tokenize", tiny_gpt2, "-", stdin=saved) == expected


def test_text_after_a_double_hyphen_is_never_a_flag(run_cli, tiny_gpt2, gpt2_tokenizer):
    ids = run_cli("tokenize", "--", tiny_gpt2, "--help\n").stdout.split()
    assert [int(word) for word in ids] == gpt2_tokenizer.encode("--help\n").ids


def test_a_closed_pipe_is_no_failure_but_a_full_disk_is(cli, tiny_gpt2):
    words = [cli, "generate", tiny_gpt2, "-"]
    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        process.stdout.close()
        process.stdin.write(b"a")
        process.stdin.close()
        assert b"warpfuse:" not in process.stderr.read()
    assert process.returncode == 0
    with Path("/dev/full").open("wb") as full:
        result = subprocess.run(words, input=b"a", stdout=full, stderr=pipe)
    assert result.returncode == 1
    assert b"No space left" in result.stderr
