"""The `warpfuse` command, which runs the native commands too, and the download script."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import warpfuse
from terminal import on_a_terminal
from warpfuse import _native
from warpfuse.cli import NATIVE_COMMANDS, main

GPT2 = "openai-community/gpt2"
ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("gpt2_folder")


def run(*arguments, program=("-m", "warpfuse"), **options):
    """Runs offline, so hub ids come from the cache."""
    # The package's folder is named in full, since PYTHONPATH may be relative.
    package_parent = str(Path(warpfuse.__file__).parents[1])
    search_path = os.pathsep.join([package_parent, os.environ.get("PYTHONPATH", package_parent)])
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": search_path}
    command = [sys.executable, *program, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def test_generate_takes_a_hub_id_and_standard_input(device):
    result = run("generate", GPT2, "-", "--max-tokens", "1", "--device", device, input="1, 2, 3,")
    assert (result.returncode, result.stdout.rstrip()) == (0, " 4")


def test_the_model_is_found_among_flags(gpt2_folder):
    flags = ["--stop", "--json", "--max-tokens=1", "--json", "--revision", gpt2_folder.name]
    result = run("generate", *flags, "--local-files-only", GPT2, "--", "-1, -2, -3,")
    assert json.loads(result.stdout)["text"] == " -"


def test_generate_obeys_a_pattern_or_a_schema(quick_chat_folder, tmp_path, capfd):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    generate = ["generate", str(quick_chat_folder), "Say", "--n=3", "--seed=1"]
    assert main([*generate, "--regex", "-[0-9]{3}"]) == 0
    assert re.fullmatch(r"(-\d{3}\n){3}", capfd.readouterr().out)
    assert main([*generate, "--json-schema", str(file)]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert [list(map(type, json.loads(line))) for line in lines] == [[bool, bool]] * 3


def test_chats_sampling_flags_mean_what_they_do_in_python(quick_chat_folder):
    sampling = {"seed": 3, "top_k": 5, "max_tokens": 30, "logit_bias": {29: 2.5, 30: -1}}
    with warpfuse.InferenceEngine(quick_chat_folder) as engine:
        reply = engine.chat([{"role": "user", "content": "Hi"}], **sampling).text
    flags = ["--seed=3", "--top-k", "5", "--max-tokens=30", "--ignore-eos", "--no-prefix-cache"]
    flags += ["--logit-bias", "29=2.5", "--logit-bias", "30=-1"]
    flags += ["--stop", reply[-9:], "--stop", "--never"]
    result = run("chat", quick_chat_folder, *flags, input="Hi\n")
    assert result.stdout == reply[: reply.index(reply[-9:])] + "\n", result.stderr


@pytest.mark.parametrize(
    ("command", "tables"),
    [
        ("generate", list(_native.OPTIONS)),
        ("chat", ["engine", "sampling", "stopping", "constraint", "hub"]),
        ("bench", ["engine", "sampling", "hub"]),
        *((command, ["engine", "hub"]) for command in ("serve", "batch", "perplexity", "info")),
    ],
)
def test_each_option_is_a_flag_of_the_commands_that_can_use_it(command, tables, capsys):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    names = [option.name for table in tables for option in _native.OPTIONS[table]]
    assert flags >= {"--no-prefix-cache", *(f"--{name.replace('_', '-')}" for name in names)}


def test_generate_points_to_chat_only_on_a_chat_model(quick_chat_folder, gpt2_folder, capfd):
    for folder, is_chat_model in ((quick_chat_folder, True), (gpt2_folder, False)):
        assert main(["generate", str(folder), "Hello", "--max-tokens=0"]) == 0
        shown = capfd.readouterr()
        assert ("warpfuse chat" in shown.err, shown.out) == (is_chat_model, "\n")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve MODEL --max-model-len 4096", "use --max-context"),
        ("serve MODEL --served_model_name=a", "use --model-name"),
        ("generate MODEL a --max-num-seqs 4", "use --max-batch"),
        ("serve MODEL --tool-call-parser hermes", "leave it out"),
        ("serve --model MODEL", "first argument"),
        ("batch -i IN -o OUT", "MODEL IN OUT"),
    ],
)
def test_a_flag_of_vllms_gets_its_counterpart(line, advice, capsys):
    assert main(line.split()) == 2
    assert advice in capsys.readouterr().err


def test_a_flag_of_vllms_may_be_a_value_or_text(quick_chat_folder):
    flags = ["--max-tokens=0", "--stop", "--model"]
    assert main(["generate", str(quick_chat_folder), *flags, "--", "--model"]) == 0


def test_ctrl_c_ends_a_native_command(quick_chat_folder):
    endless = ["generate", quick_chat_folder, "a", "--json", "--ignore-eos", "--max-tokens=30000"]
    with on_a_terminal([sys.executable, "-m", "warpfuse", *endless]) as (process, screen):
        assert b"warpfuse chat" in screen.readline()
        assert b"llama in" in screen.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "COMMAND"),
        (["generat"], 2, "invalid choice"),
        (["generate"], 2, "MODEL is missing"),
        (["generate", "--jsno", "acme/large", "text"], 2, "no flag --jsno"),
        (["generate", GPT2, "text", "--seed"], 2, "--seed needs a value"),
        (["generate", GPT2, "text", "--seed", "x"], 2, "--seed takes a whole number"),
        (["generate", "acme/large", "text", "--precision", "int3"], 2, 'precision "int3"'),
        (["generate", GPT2, "text", "--regex", "("], 2, "regex cannot be used"),
        (["chat", GPT2, "--logit-bias", "5"], 2, "ID=BIAS"),
        (["chat", GPT2, "--logprobs", "5"], 2, "generate --json"),
        (["generate", "./absent", "text"], 1, "absent"),
        (["generate", GPT2, "text", "--revision", "absent"], 1, "not in the cache"),
        (["tokenize", "acme/absent", "text"], 1, "acme/absent is not in the cache"),
        (["perplexity", GPT2, "-", "--against-model", "acme/x"], 1, "acme/x is not in the cache"),
        (["download", "./folder"], 1, "not a Hugging Face id"),
    ],
)
def test_a_mistake_gets_a_message_and_a_status(arguments, status, message):
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", NATIVE_COMMANDS)
def test_help_lists_the_native_flags_and_the_hub_flags(command):
    result = run(command, "--help")
    assert result.returncode == 0
    assert all(text in result.stdout for text in (f"warpfuse {command}", "--json", "--revision"))


def test_both_executables_have_one_version(cli):
    native = subprocess.check_output([cli, "--version"], text=True)
    assert run("--version").stdout == native == f"warpfuse {warpfuse.__version__}\n"


def test_the_download_script_writes_a_model_and_prints_its_path(tmp_path):
    result = run("--model", "gpt2", program=[ROOT / "scripts/download_weights.py"], cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "weights/gpt2/\n")
    with warpfuse.InferenceEngine(tmp_path / "weights/gpt2", device="cpu") as engine:
        assert engine.generate("1, 2, 3,", max_tokens=1) == " 4"
    (tmp_path / "weights/gpt2/model.safetensors").unlink()  # pytest keeps its recent folders
