"""Which of a model's files tell it from another."""

import json

import pytest

from warpfuse import ModelError
from warpfuse._adapters import ModelPaths
from warpfuse._fingerprint import fingerprint

INDEX = json.dumps({"weight_map": {"a": "a.safetensors", "b": "parts/b.safetensors"}})
SHARDED = {"model.safetensors.index.json": INDEX, "a.safetensors": "", "parts/b.safetensors": ""}
SPLIT = {"m-00001-of-00002.gguf": "GGUF", "m-00002-of-00002.gguf": "GGUF"}


def of_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return fingerprint(ModelPaths(folder, None))


@pytest.mark.parametrize(
    ("files", "name", "counts"),
    [
        (SHARDED, "parts/b.safetensors", True),
        (SHARDED, "hf_quant_config.json", True),
        (SHARDED, "additional_chat_templates/tool_use.jinja", True),
        (SHARDED, "old.safetensors", False),
        (SHARDED, "other.gguf", False),
        (SPLIT, "m-00002-of-00002.gguf", True),
        (SPLIT, "results.json", False),
    ],
)
def test_only_the_files_that_are_loaded_count(tmp_path, files, name, counts):
    before = of_files(tmp_path, files)
    assert (of_files(tmp_path, {name: "GGUF, changed"}) != before) == counts


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*/a\.safetensors"):
        of_files(tmp_path, {"model.safetensors.index.json": INDEX})


def test_a_change_deep_in_a_large_file_counts(tmp_path):
    with (tmp_path / "model.safetensors").open("wb", buffering=0) as file:
        file.truncate(2**30)
        before = of_files(tmp_path, {})
        file.seek(2**29 + 12345)
        file.write(b"1" * (2**30 // 4096))
    assert of_files(tmp_path, {}) != before
