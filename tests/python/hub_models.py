"""Models to publish on a mock hub, ways for it to fail, and the folders that result."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from mock_hub import HANG_UP, Reply
from warpfuse import download

MODEL = "acme/tiny"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"bos_token": "<s>"}',
    "added_tokens.json": b'{"<x>": 7}',
    "chat_template.jinja": b"{{ messages }}",
    "LICENSE.txt": b"the terms",
}
SINGLE = {**SMALL_FILES, WEIGHTS: b"all the weights"}
SHARDS = {"part-1.safetensors": b"first half", "part-2.safetensors": b"second half"}
SHARD_LIST = json.dumps({"weight_map": dict(zip("abc", [*SHARDS, *SHARDS], strict=False))}).encode()
SHARDED = {**SMALL_FILES, **SHARDS, INDEX: SHARD_LIST}
ADAPTER = {
    "adapter_config.json": json.dumps(
        {"peft_type": "LORA", "base_model_name_or_path": MODEL, "revision": "v1"}
    ).encode(),
    "adapter_model.safetensors": safetensors.numpy.save({"norm.weight": np.zeros(128, np.float32)}),
    "chat_template.jinja": b"{{ messages }}",
}
# Every file differs from its older self, and has a valid form.
NEWER = {name: content + b" " for name, content in SHARDED.items()}
CLUTTER = {
    "README.md": b"a model card",
    "pytorch_model.bin": b"a pickle",
    "consolidated.safetensors": b"the weights again",
    "LICENSES/other.txt": b"the terms of something else",
    "onnx/config.json": b"another config",
    "modeling_custom.py": b"import os",
}

on_hub_and_mirror = pytest.mark.parametrize("hub", ["hub", "mirror"], indirect=True)


def no_network(request):
    return HANG_UP


def login_page(request):
    return Reply(200, b"<!DOCTYPE html>")


def failing(name, reply, methods=("GET",)):
    return lambda request: reply if request.file == name and request.method in methods else None


def failures_at(name):
    yield failing(name, HANG_UP)
    yield failing(name, Reply(200, b"{"))
    yield failing(name, Reply(503), ("HEAD", "GET"))


def with_config(files, **settings):
    return {**files, "config.json": json.dumps({"model_type": "llama"} | settings).encode()}


def without(files, name):
    return {other: content for other, content in files.items() if other != name}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def write(folder, files):
    (folder := Path(folder)).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def offline(**options):
    return download(MODEL, local_files_only=True, **options)
