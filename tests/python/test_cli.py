"""The native executable's help, its messages for mistakes, and `check`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import warpfuse
from sentences import TEXT
from warpfuse.cli import NATIVE_COMMANDS


def test_check_passes_and_reports_each_error(cli_json, device):
    report = cli_json("check", "--device", device)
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


def test_help_agrees_with_the_python_command_and_the_manual(run_cli):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    assert run_cli("--version").stdout == f"warpfuse {warpfuse.__version__}\n"
    for command in NATIVE_COMMANDS:
        assert command in run_cli("--help").stdout
        flags = re.findall(r"^  (--\S+)", run_cli(command, "-h").stdout, re.MULTILINE)
        assert "--json" in flags
        for flag in flags:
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
def test_mistakes_get_a_message_and_an_exit_status(run_cli, tiny_gpt2, line, status, message):
    words = [tiny_gpt2 if word == "MODEL" else word for word in line.split()]
    result = run_cli(*words, status=status, stdin=TEXT.encode())
    assert message in result.stderr
    assert result.stdout == ""
