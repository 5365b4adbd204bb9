"""Fixtures shared by the Python tests.

The package is imported inside the fixtures, from wherever Python finds it: an installed wheel, or
`PYTHONPATH=<build>/python` after a CMake build with `-DWARPFUSE_PYTHON=ON`.
"""

import functools
import gc
import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"  # so that the oracle is transformers' own code, on a GPU too
pytest.register_assert_rewrite("replies", "tiny_models", "tokenizer_pairs")

# PyTorch's and BLAS's threads spin while they wait, so pytest-xdist's workers share the cores out.
if workers := os.getenv("PYTEST_XDIST_WORKER_COUNT"):
    os.environ["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // int(workers), 1))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The imports make a million objects that last, which the collector need never search.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    # A GPU that is present but unusable fails these tests: a bad build must not pass by skipping.
    if item.get_closest_marker("gpu"):
        from warpfuse import _native

        if not _native.nvidia_gpu_present():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def default_device(device):
    """Has PyTorch make its tensors on each device in turn."""
    import torch

    with torch.device(device):
        yield device


def real_model(model_id):
    """The cached snapshot, which is downloaded first if there is none."""
    from warpfuse import ModelError, download

    try:
        return download(model_id, local_files_only=True)
    except ModelError:
        return download(model_id)


@pytest.fixture(scope="session")
def gpt2_folder():
    return real_model("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm2_folder():
    return real_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite_folder():
    return real_model("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(
    scope="module", params=["gpt2", "smollm2", "granite", "llama3", "qwen", "llama2", "mistral"]
)
def pair(request, tmp_path_factory):
    """A real tokenizer, or a small one in a family's style, as both libraries load it."""
    from tokenizer_pairs import Pair, trained
    from tokenizer_styles import STYLES

    if request.param not in STYLES:
        return Pair(request.getfixturevalue(f"{request.param}_folder") / "tokenizer.json")
    path = tmp_path_factory.mktemp(request.param) / "tokenizer.json"
    path.write_text(trained(request.param), encoding="utf-8")
    return Pair(path)


@pytest.fixture
def variant(tmp_path):
    from tokenizer_pairs import save_variant

    return functools.partial(save_variant, tmp_path)


@pytest.fixture(scope="session")
def tiny_llama_folder(tmp_path_factory):
    """Random weights, with no tokenizer and no end-of-sequence token."""
    from tiny_models import random_model

    folder = tmp_path_factory.mktemp("tiny_llama")
    random_model("llama").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory, gpt2_folder):
    """Tiny random weights behind GPT-2's tokenizer, at a path with a space and an accent."""
    from tiny_models import random_model

    folder = tmp_path_factory.mktemp("petit modèle")
    random_model("gpt2", vocab_size=50257, n_embd=64, n_head=1).save_pretrained(folder)
    shutil.copy(gpt2_folder / "tokenizer.json", folder)
    return folder


@pytest.fixture(scope="session")
def gpt2_tokenizer(gpt2_folder):
    import tokenizers

    return tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))


@pytest.fixture(scope="session")
def quick_chat_folder(tmp_path_factory, smollm2_folder):
    """Tiny random weights with SmolLM2's tokenizer, template and end token, and a long context."""
    from tiny_models import random_model

    folder = tmp_path_factory.mktemp("quick_chat")
    sizes = {"vocab_size": 49152, "max_position_embeddings": 131072}
    random_model("llama", "fp16", **sizes).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2_folder / name, folder / name)
    return folder


@pytest.fixture(scope="session")
def format_engines(tmp_path_factory):
    """A tiny chat model for each format of reply, to which all tokens are equally likely."""
    from scripted_chat import FAMILIES, save_scripted_chat
    from warpfuse import InferenceEngine

    folders = {x: save_scripted_chat(tmp_path_factory.mktemp("family"), x) for x in FAMILIES}
    loaded = {name: InferenceEngine(x, device="cpu", threads=1) for name, x in folders.items()}
    yield loaded
    for engine in loaded.values():
        engine.close()


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    from scripted_agent import save_scripted_agent

    return save_scripted_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent_server(agent_folder):
    from servers import serving

    with serving(agent_folder, "--device", "cpu", "--threads", 1) as server:
        yield server


@pytest.fixture(scope="session")
def cli():
    """The native executable: beside `<build>/python`, or else where pip puts commands."""
    import warpfuse

    build = Path(warpfuse.__file__).parents[2]
    folder = build if (build / "CMakeCache.txt").exists() else Path(sysconfig.get_path("scripts"))
    executable = folder / "warpfuse-cli"
    assert os.access(executable, os.X_OK), f"{executable} was not built"
    return executable


@pytest.fixture(scope="session")
def run_cli(cli):
    def run(*words, status=0, stdin=b""):
        result = subprocess.run([cli, *map(str, words)], input=stdin, capture_output=True)
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def cli_json(run_cli):
    return lambda *words, **options: json.loads(run_cli(*words, "--json", **options).stdout)


@pytest.fixture
def hub(request, monkeypatch, tmp_path):
    from huggingface_hub import constants, hf_api

    from mock_hub import MockHub, serving

    with serving(MockHub()) as mock:
        mock.is_mirror = getattr(request, "param", "hub") == "mirror"
        template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", mock.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", mock.url)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        yield mock
