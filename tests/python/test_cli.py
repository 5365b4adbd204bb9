"""The native executable, run as a user runs it."""

import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch

import published_layouts as layouts
import warpfuse
from tiny_models import (
    GEMMA4_EXPERTS,
    load_reference,
    random_model,
    reference_choices,
    reference_logits,
)
from warpfuse.cli import NATIVE_COMMANDS

PROMPT = "The transformer architecture was introduced"
TEXT = "".join(f"Line {number} of a naïve “test” — costing €{number**3}.\n" for number in range(9))


@pytest.fixture(scope="module")
def model(tmp_path_factory, gpt2_folder):
    """Tiny random weights behind GPT-2's tokenizer, at a path with a space and an accent."""
    folder = tmp_path_factory.mktemp("petit modèle")
    random_model("gpt2", vocab_size=50257, n_embd=64, n_head=1).save_pretrained(folder)
    shutil.copy(gpt2_folder / "tokenizer.json", folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(gpt2_folder):
    return tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def run(cli):
    def run(*words, status=0, stdin=b""):
        result = subprocess.run([cli, *map(str, words)], input=stdin, capture_output=True)
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture(scope="module")
def run_json(run):
    return lambda *words, **options: json.loads(run(*words, "--json", **options).stdout)


def test_real_text_goes_to_stdout_and_the_rest_to_stderr(run, gpt2_folder, tokenizer, device):
    flags = ("--max-tokens", 12, "--precision", "fp32", "--device", device)
    result = run("generate", gpt2_folder, PROMPT, *flags)
    prompt = torch.tensor([tokenizer.encode(PROMPT).ids])
    expected = load_reference(gpt2_folder).generate(prompt, max_new_tokens=12, do_sample=False)
    assert result.stdout == tokenizer.decode(expected[0, prompt.shape[1] :].tolist()) + "\n"
    assert f"fp32 on {device}" in result.stderr
    assert "12 generated (length)" in result.stderr


def test_every_sampling_flag_means_what_it_does_in_python(run_json, model):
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
    result = run_json("generate", model, PROMPT, *flags)
    with warpfuse.InferenceEngine(model) as engine:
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
def test_json_holds_any_text(run_json, model, tokenizer, character):
    [token] = tokenizer.encode(character).ids
    result = run_json("generate", model, "a", "--max-tokens", 2, f"--logit-bias={token}=100")
    assert result["text"] == character * 2


def test_n_results_come_a_line_each_with_the_prompts_scores(run, model):
    flags = ("--n", 3, "--seed", 5, "--max-tokens", 4, "--prompt-logprobs", "--json")
    results = map(json.loads, run("generate", model, PROMPT, *flags).stdout.splitlines())
    with warpfuse.InferenceEngine(model) as engine:
        expected = engine.complete(PROMPT, n=3, seed=5, max_tokens=4, prompt_logprobs=True)
    for result, each in zip(results, expected, strict=True):
        assert result["token_ids"] == each.token_ids
        assert result["prompt_logprobs"] == each.prompt_logprobs


def test_the_earliest_of_several_stop_strings_ends_the_text(run, model):
    text = run("generate", model, PROMPT, "--max-tokens", 20).stdout
    first, second = text[20:24], text[40:44]
    stopped = run("generate", model, PROMPT, "--stop", second, "--stop", first).stdout
    assert stopped == text[: min(text.index(first), text.index(second))] + "\n"


def test_a_model_without_a_tokenizer_takes_and_prints_ids(run, tmp_path):
    reference = random_model("llama")
    reference.save_pretrained(tmp_path)
    flags = ("--prompt-ids", "5,6,7", "--max-tokens", 8, "--precision", "fp32")
    ids = [int(word) for word in run("generate", tmp_path, *flags).stdout.split()]
    assert len(ids) == 8
    assert ids == reference_choices(reference, [5, 6, 7], ids)
    assert "tokenizer.json" in run("generate", tmp_path, "text", status=1).stderr


def test_printed_ids_can_be_given_back_as_a_prompt(run, model):
    expected = run("generate", model, PROMPT, "--max-tokens", 4).stdout
    ids = run("tokenize", model, PROMPT).stdout.strip()
    for spelling in (ids, ids.replace(" ", ", ")):
        result = run("generate", model, "--prompt-ids", spelling, "--max-tokens", 4)
        assert result.stdout == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_and_pipes_lose_only_their_last_newline(
    run_json, model, tokenizer, tmp_path, encoding, newline
):
    saved = (TEXT + "\n").replace("\n", newline).encode(encoding)
    (tmp_path / "text").write_bytes(saved)
    expected = {"token_ids": tokenizer.encode(TEXT).ids}
    assert run_json("tokenize", model, "--prompt-file", tmp_path / "text") == expected
    assert run_json("tokenize", model, "-", stdin=saved) == expected


def test_text_after_a_double_hyphen_is_never_a_flag(run, model, tokenizer):
    ids = run("tokenize", "--", model, "--help\n").stdout.split()
    assert [int(word) for word in ids] == tokenizer.encode("--help\n").ids


def test_a_closed_pipe_is_no_failure_but_a_full_disk_is(cli, model):
    words = [cli, "generate", model, "-"]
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


@pytest.mark.parametrize("path", ["prefill", "decode"])
def test_perplexity_equals_that_of_transformers(run_json, model, tokenizer, device, path):
    flags = ("--window", 50, "--path", path, "--precision", "fp32", "--device", device)
    result = run_json("perplexity", model, "-", *flags, stdin=TEXT.encode())
    ids = tokenizer.encode(TEXT).ids
    assert len(ids) % 50 != 0
    windows = torch.tensor(ids[: len(ids) // 50 * 50]).view(-1, 50)
    with torch.no_grad():
        loss = load_reference(model)(windows, labels=windows).loss
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert (result["windows"], result["tokens"]) == (len(windows), len(windows) * 49)


def test_against_adds_divergence_and_agreement(run_json, model, tokenizer, device):
    flags = ("--windows", 1, "--window", 100, "--precision", "bf16", "--device", device)
    plain = run_json("perplexity", model, "-", *flags, stdin=TEXT.encode())
    result = run_json("perplexity", model, "-", *flags, "--against", "fp32", stdin=TEXT.encode())
    ids = tokenizer.encode(TEXT).ids[:100]
    with warpfuse.InferenceEngine(model, precision="bf16", device=device) as engine:
        rounded = torch.from_numpy(engine.logits(ids))[:-1].double().log_softmax(-1)
    exact = torch.from_numpy(reference_logits(load_reference(model), ids))[:-1].log_softmax(-1)
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean().item()
    agreement = (exact.argmax(-1) == rounded.argmax(-1)).double().mean().item()
    assert result["mean_kl"] == pytest.approx(divergence, rel=1e-2)
    assert result["top1_agreement"] == pytest.approx(agreement)
    assert result["perplexity"] == pytest.approx(plain["perplexity"], rel=1e-5)
    loss = -exact[range(99), ids[1:]].mean().item()
    assert result["against_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


@pytest.mark.parametrize(("option", "usual"), [("prefill", "exact"), ("kv_cache_dtype", "fp32")])
def test_the_reference_quantises_neither_prompts_nor_its_cache(run_json, model, option, usual):
    def against(*flags):
        flags = ("--windows", 1, "--window", 20, "--device", "cpu", "--against", "fp32", *flags)
        return run_json("perplexity", model, "-", *flags, stdin=TEXT.encode())

    flag = "--" + option.replace("_", "-")
    exact, quantized = against("--precision", "fp32"), against("--precision", "fp32", flag, "fp8")
    assert (exact[option], quantized[option]) == (usual, "fp8")
    assert quantized["against_perplexity"] == exact["against_perplexity"]
    assert quantized["mean_kl"] > 0


def test_a_quantised_model_is_compared_with_itself_or_with_another_folder(
    run, run_json, model, tmp_path
):
    def against(*flags):
        flags = ("--windows", 1, "--window", 20, "--precision", "int4", "--group-size", 32, *flags)
        return run_json("perplexity", model, "-", *flags, stdin=TEXT.encode())

    itself = against("--against", "fp32")
    assert (itself["precision"], itself["group_size"], itself["against"]) == ("int4", 32, "fp32")
    assert itself["mean_kl"] > 0
    assert against("--against-model", model) == itself

    random_model("gpt2", vocab_size=50257, n_embd=32, n_head=1).save_pretrained(tmp_path / "other")
    other = against("--against-model", tmp_path / "other", "--against", "bf16")
    assert (other["perplexity"], other["against"]) == (itself["perplexity"], "bf16")
    assert other["mean_kl"] > 10 * itself["mean_kl"]

    random_model("gpt2").save_pretrained(tmp_path / "small")
    flags = ("--against-model", tmp_path / "small")
    refused = run("perplexity", model, "-", *flags, status=2, stdin=TEXT.encode())
    assert "another vocabulary" in refused.stderr


def test_a_reference_that_is_stored_quantised_is_warned_of(run, model, tmp_path):
    config = {"quant_method": "awq", "bits": 4, "group_size": 64}
    layouts.save_quantized(
        load_reference(model),
        tmp_path,
        config,
        layouts.awq,
        lambda name: None if name == "lm_head" else {},
    )
    shutil.copy(model / "tokenizer.json", tmp_path)

    def messages(*flags):
        return run("perplexity", tmp_path, "-", *flags, stdin=PROMPT.encode()).stderr

    assert re.search("warning: .* stored in int4.* --against-model", messages("--against", "fp32"))
    assert "warning" not in messages("--against-model", model)


def test_a_short_text_is_one_window_and_one_token_is_too_few(run, run_json, model):
    assert run_json("perplexity", model, "-", stdin=PROMPT.encode())["tokens"] == 4
    assert "at least 2" in run("perplexity", model, "-", stdin=b"a", status=1).stderr


def test_the_default_window_fits_the_context_and_the_cache(run_json, model):
    for flag, size in [("--max-context", 100), ("--kv-cache-tokens", 128)]:
        result = run_json("perplexity", model, "-", flag, size, stdin=2 * TEXT.encode())
        assert result["window"] == size


def test_bench_counts_the_bytes_that_a_step_reads(run_json, model, device):
    flags = ("--batch", "1,3", "--prompt", 140, "--steps", 3, "--runs", 2, "--precision", "fp16")
    report = run_json("bench", model, *flags, "--device", device)
    matrices = 2 * 12 * 64 * 64 + 50257 * 64
    for batch, result in zip([1, 3], report["results"], strict=True):
        cache = batch * 2 * 2 * 64 * (141 + 142 + 143) / 3
        assert (result["batch"], result["expected_experts"]) == (batch, None)
        assert result["bytes_per_step"] == 2 * (matrices + cache + batch * 64)
        assert 0 < result["fastest_step_ms"] <= result["step_ms"] <= result["slowest_step_ms"]
        seconds_at_the_limit = result["bytes_per_step"] / report["bandwidth"]
        share = seconds_at_the_limit / (result["step_ms"] / 1000)
        assert result["bandwidth_share"] == pytest.approx(share)


def test_bench_and_info_follow_the_encodings(run, run_json, model, device):
    flags = ("--precision", "int4", "--group-size", 32, "--device", device)
    report = run_json("bench", model, *flags, "--prompt", 9, "--steps", 1, "--runs", 1)
    layers, head, cache = 2 * 12 * 64 * 64, (50257 + 1) * 64, 2 * 2 * 64 * 10
    assert report["results"][0]["bytes_per_step"] == (5 * layers + 8.5 * head + 16 * cache) / 8
    expected = {"precision": "int4", "dtype": "fp16", "group_size": 32, "bits_per_weight": 5}
    for described in (report, run_json("info", model, *flags)):
        assert {name: described[name] for name in expected} == expected
    assert re.search(r"^bits_per_weight +5.00$", run("info", model, *flags).stdout, re.MULTILINE)
    assert run_json("info", model)["group_size"] is None


def test_bench_counts_the_experts_that_a_step_is_expected_to_read(run, run_json, tmp_path):
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32}
    random_model("mixtral", "bf16", **sizes).save_pretrained(tmp_path)
    flags = ("--batch", "1,2", "--prompt", 49, "--steps", 1, "--runs", 1, "--device", "cpu")
    one, two = run_json("bench", tmp_path, *flags)["results"]
    assert (one["expected_experts"], two["expected_experts"]) == (2, 3.5)
    experts, cache = 1.5 * 3 * 32 * 128, 50 * 2 * 2 * 32
    assert two["bytes_per_step"] - one["bytes_per_step"] == 2 * (2 * (experts + cache) + 128)
    assert re.search(
        r"if routing is even\n.* 2\.0\n.* 3\.5\n", run("bench", tmp_path, *flags).stdout
    )


def test_bench_and_info_know_states_windows_and_shared_caches(run_json, tmp_path):
    def bytes_per_row_and_info(model_type, **settings):
        random_model(model_type, "bf16", **settings).save_pretrained(tmp_path)
        flags = ("--batch", "1,2", "--prompt", 49, "--steps", 1, "--runs", 1, "--device", "cpu")
        one, two = run_json("bench", tmp_path, *flags)["results"]
        return two["bytes_per_step"] - one["bytes_per_step"], run_json("info", tmp_path)

    read, info = bytes_per_row_and_info("qwen3_5_text")
    state, channels, cache = 4 * 16 * 32, 2 * 2 * 16 + 4 * 32, 50 * 2 * 2 * 32
    assert read == 2 * 4 * state + 2 * (4 * channels + cache + 128)
    assert (info["recurrent_layers"], info["heads"], info["kv_heads"]) == (1, 4, 2)

    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    read, info = bytes_per_row_and_info("gemma4_text", num_kv_shared_layers=2, **layers)
    caches = 2 * (33 * 2 * 2 * 32 + 50 * 2 * 2 * 64)
    assert read == 2 * (caches + 128 + 4 * 64)
    assert (info["windowed_layers"], info["shared_cache_layers"]) == (2, 2)


def test_info_counts_experts_and_parameters(run_json, tmp_path):
    sizes = GEMMA4_EXPERTS | {"attention_k_eq_v": True}  # with two matrices that serve twice
    model = random_model("gemma4_text", **sizes)
    model.save_pretrained(tmp_path)
    total = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    info = run_json("info", tmp_path)
    assert (info["experts"], info["chosen_experts"], info["parameters"]) == (6, 2, total)
    assert info["active_parameters"] == total - 2 * (6 - 2) * 3 * 64 * 128


def test_bench_says_what_the_prefix_cache_spared(run_json, model):
    flags = ("--prompt", 140, "--steps", 1, "--runs", 1)
    cold = run_json("bench", model, *flags)
    warm = run_json("bench", model, *flags, "--prefix-cache")
    assert (cold["prefix_cache"], cold["results"][0]["cached_tokens"]) == (False, 0)
    assert (warm["prefix_cache"], warm["results"][0]["cached_tokens"]) == (True, 128)


def test_bench_samples_when_a_filter_is_given(run, model, tmp_path):
    # bench prints no tokens, but a model with `typical_p` refuses just the requests that sample.
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "typical_p": 0.5}')
    bench = ("bench", folder, "--prompt=2", "--steps=1", "--runs=1")
    run(*bench)
    assert "typical_p" in run(*bench, "--top-p=0.9", status=1).stderr


def test_bench_runs_a_named_shape(run):
    table = run("bench", "--shape", "gpt2", "--prompt", 2, "--steps", 1, "--runs", 1).stdout
    assert "ms per step" in table
    assert re.search(r"\n +1( +[\d.]+){4} MB +[\d.]+%\n$", table)


def test_check_passes_and_reports_each_error(run_json, device):
    report = run_json("check", "--device", device)
    assert report["device"].startswith(device) and report["bandwidth"] > 0
    assert len({result["name"] for result in report["results"]}) >= 9
    for result in report["results"]:
        assert result["problem"] is None
        assert result["prefill_error"] > 0 and result["decode_error"] > 0


def test_check_does_not_pass_without_a_gpu(cli):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([cli, "check"], capture_output=True, text=True, env=hidden)
    assert (result.returncode, result.stdout) == (1, "")
    assert "GPU" in result.stderr or "CUDA" in result.stderr


def test_info_describes_the_machine_or_a_model(run, run_json, model, device):
    machine = run_json("info")
    assert "llama-3.1-8b" in machine["shapes"]
    assert ("gpu" in machine) != ("gpu_problem" in machine)
    described = run_json("info", model, "--device", device, "--max-batch", 2)
    with warpfuse.InferenceEngine(model, device=device, max_batch=2) as engine:
        for name in ("device", "precision", "weight_bytes", "kv_cache_bytes", "max_context"):
            assert described[name] == getattr(engine.info, name)
    assert re.search(r"^vocab_size +50257$", run("info", model).stdout, re.MULTILINE)


def test_info_describes_a_shape_as_the_real_model(run_json, gpt2_folder):
    flags = ("--device", "cpu", "--precision", "int8")
    shape, real = run_json("info", "--shape", "gpt2", *flags), run_json("info", gpt2_folder, *flags)
    for name in ("family", "layers", "parameters", "weight_bytes", "max_context"):
        assert shape[name] == real[name]


def test_help_agrees_with_the_python_command_and_the_manual(run):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    assert run("--version").stdout == f"warpfuse {warpfuse.__version__}\n"
    for command in NATIVE_COMMANDS:
        assert command in run("--help").stdout
        for flag in re.findall(r"^  (--\S+)", run(command, "-h").stdout, re.MULTILINE):
            assert re.search(f"`{flag}[ `]", manual), flag


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND is missing"),
        ("train", 2, '"train" is not a command'),
        ("generate", 2, "MODEL is missing"),
        ("generate MODEL", 2, "PROMPT is missing"),
        ("generate MODEL two words", 2, "put quotes"),
        ("generate MODEL a --prompt-file b", 2, "too many"),
        ("generate MODEL a --temp 1", 2, "no flag --temp"),
        ("generate MODEL a --prompt 1", 2, "no flag --prompt"),
        ("generate MODEL -x", 2, "no flag -x"),
        ("generate MODEL a --runs 1", 2, "no flag --runs"),
        ("generate MODEL a --seed", 2, "--seed needs a value"),
        ("generate MODEL a --json=1", 2, "--json takes no value"),
        ("generate MODEL a --top-p 0,9", 2, "--top-p takes a number"),
        ("generate MODEL a --top-p 9", 2, "top_p must be from 0 to 1"),
        ("generate MODEL a --seed -1", 2, "--seed takes a whole number, 0 or more"),
        ("generate MODEL a --max-tokens 9999999999", 2, "within range"),
        ("generate MODEL a --logit-bias 5", 2, "ID=BIAS"),
        ("generate MODEL a --logprobs 1", 2, "add --json"),
        ("generate MODEL a --prompt-logprobs", 2, "add --json"),
        (
            "generate MODEL a --regex b",
            2,
            "--regex needs Python; give it to the `warpfuse` command",
        ),
        ("info MODEL --revision main", 2, "--revision needs Python"),
        ("generate MODEL a --precision int3", 2, 'precision "int3"'),
        ("generate MODEL a --group-size 64", 2, "group_size needs precision"),
        ("generate MODEL --prompt-ids 50257", 2, "out of range"),
        ("perplexity MODEL - --path fast", 2, "prefill or decode"),
        ("perplexity MODEL - --window 257", 2, "max_context is 256"),
        ("perplexity MODEL - --max-context 1", 2, "max_context is 1"),
        ("perplexity MODEL - --window 129 --kv-cache-tokens 128", 2, "kv_cache_tokens is 128"),
        ("perplexity MODEL - --against half", 2, '"half"'),
        ("perplexity MODEL - --against-model nowhere", 1, "nowhere"),
        ("bench", 2, "--shape"),
        ("bench MODEL --shape gpt2", 2, "give one"),
        ("info MODEL --shape gpt2", 2, "give one"),
        ("bench --shape gpt5", 2, "llama-3.1-8b"),
        ("bench MODEL --batch 1,,2", 2, "--batch takes"),
        ("bench --shape gpt2 --draft-model gpt2", 2, "--draft-model needs --speculate"),
        ("generate MODEL hi --speculate some", 2, "--speculate takes a whole number"),
        ("bench MODEL", 2, "max_context is 256"),
        ("generate nowhere a", 1, "nowhere"),
        ("tokenize nowhere a", 1, "nowhere"),
        ("generate MODEL --prompt-file nowhere", 1, "nowhere"),
        ("generate MODEL a --device cuda:99", 1, "warpfuse:"),
        ("info MODEL --kv-cache-tokens 1000000000000", 1, "are needed"),
    ],
)
def test_mistakes_get_a_message_and_an_exit_status(run, model, line, status, message):
    words = [model if word == "MODEL" else word for word in line.split()]
    result = run(*words, status=status, stdin=TEXT.encode())
    assert message in result.stderr
    assert result.stdout == ""
