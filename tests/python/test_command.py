"""The `warpfuse` command, in front of the native executable, and the download script."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import warpfuse
from warpfuse.cli import NATIVE_COMMANDS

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


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "COMMAND"),
        (["generat"], 2, "invalid choice"),
        (["generate"], 2, "MODEL is missing"),
        (["generate", "--jsno", "acme/large", "text"], 2, "no flag --jsno"),
        (["generate", GPT2, "text", "--seed"], 2, "--seed needs a value"),
        (["generate", GPT2, "text", "--seed", "x"], 2, "--seed takes a whole number"),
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
