"""Finding a GGUF model, and refusing one that is damaged or that would run wrongly."""

import json
import resource
import struct
import subprocess

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import tokenizer_styles
from gguf_files import tokenizer_keys, write_gguf
from gguf_models import convert, tiny_model
from warpfuse import InferenceEngine, ModelError, quantize

MEMORY_CAP = 512 << 20
DOWN = "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def contents():
    architecture, keys, tensors = convert(tiny_model("qwen3", vocab_size=1024))
    return architecture, keys | tokenizer_keys(tokenizer_styles.qwen(), pre="qwen2"), tensors


@pytest.fixture
def file(tmp_path, contents):
    return write_gguf(tmp_path / "tiny-F32.gguf", *contents)


def logits_of(model):
    with InferenceEngine(model, device="cpu", threads=1) as engine:
        return engine.logits("Some text").tolist()


def run(cli, *words):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    command = [cli, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, preexec_fn=cap_memory, timeout=60
    )


def test_a_file_under_any_name_or_its_folder_is_the_model(file, tmp_path):
    expected = logits_of(file)
    for name in ("mmproj-F16.gguf", "._tiny-F32.gguf", "config.json", "tokenizer.json"):
        (tmp_path / name).write_text("of no use")
    assert logits_of(tmp_path) == expected
    assert logits_of(file.rename(tmp_path / "sha256-0123")) == expected


def test_a_folder_with_several_models_lists_them(file, tmp_path, contents):
    write_gguf(tmp_path / "other.gguf", *contents, split_max_tensors=15)
    with pytest.raises(ModelError, match=r"one: other-00001-of-00002\.gguf, tiny-F32\.gguf$"):
        InferenceEngine(tmp_path)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_of_a_split_model_stands_for_all(file, tmp_path, contents, small_first_shard):
    (folder := tmp_path / "parts").mkdir()
    options = {"split_max_tensors": 10, "small_first_shard": small_first_shard}
    write_gguf(folder / "tiny.gguf", *contents, **options)
    first, second, *_, last = sorted(folder.iterdir())
    assert logits_of(first) == logits_of(last) == logits_of(folder) == logits_of(file)
    last.replace(second)
    with pytest.raises(ModelError, match=r'00002-of.*"split\.no" is \d, but must be 1'):
        InferenceEngine(first)
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} is missing"):
        InferenceEngine(first)
    with pytest.raises(ModelError, match="is not named as a part is"):
        InferenceEngine(first.rename(folder / "renamed.gguf"))


def test_the_native_executable_reads_it_too(cli, file):
    options = ["--device", "cpu", "--threads", 1, "--max-context", 64, "--max-batch", 1, "--json"]
    reply = run(cli, "generate", file, "Some text", "--max-tokens", 5, *options)
    with InferenceEngine(file, device="cpu") as engine:
        assert json.loads(reply.stdout)["text"] == engine.generate("Some text", max_tokens=5)
        ids = engine.tokenize("Some text")
    assert run(cli, "tokenize", file, "Some text").stdout.split() == list(map(str, ids))
    assert json.loads(run(cli, "info", file, *options).stdout)["family"] == "qwen3"


def test_quantize_refuses_it(file, tmp_path):
    with pytest.raises(ModelError, match=r"is a GGUF file.*; give the safetensors model"):
        quantize(file, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_adapter_is_refused_on_it(file, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for base in (file, file.parent):
        with pytest.raises(ModelError, match="is a GGUF model, which an adapter cannot be merged"):
            InferenceEngine(base, adapter=adapter, device="cpu")


def blocks(kind, size, byte):
    return np.full((128, size), byte, np.uint8), kind


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "message"),
    [
        ("falcon", {}, {}, r'architecture" is "falcon", which is not supported; .*llama'),
        ("clip", {}, {}, "is a vision or audio projector"),
        ("qwen3", {"general.type": "adapter"}, {}, '"adapter", so this is not a whole model'),
        ("qwen3", {".pooling_type": 3}, {}, 'pooling_type" is 3, which is not supported'),
        ("qwen3", {".attention.causal": False}, {}, 'causal" is 0, which is not supported'),
        ("qwen3", {"prism.hadamard.version": 1}, {}, "hadamard"),
        ("qwen3", {".rope.scaling.type": "dynamic"}, {}, '"dynamic", which is not supported'),
        ("qwen3", {".rope.dimension_count": 32}, {}, "rotates the whole head"),
        ("qwen3", {".embedding_length": None}, {}, 'embedding_length" is missing'),
        ("qwen3", {".block_count": "two"}, {}, 'block_count" is "two", but must hold'),
        ("qwen3", {".block_count": 2**31 - 1}, {}, "does not fit the file's 25 tensors"),
        ("qwen3", {".block_count": 3}, {}, r'lacks the tensor "blk\.2\.'),
        ("qwen3", {".block_count": 1}, {}, r'has the tensor "blk\.1\.'),
        ("qwen3", {".attention.head_count_kv": 4}, {}, r"attn_k.*\[128, 128\].* \[256, 128\]"),
        ("qwen3", {}, {"blk.0.ffn_up.scale": np.float32([2])}, r'up\.scale", which is not supp'),
        ("qwen3", {}, {DOWN: blocks(Type.IQ2_XXS, 66, 0)}, "down.* type IQ2_XXS, which is not"),
        ("qwen3", {}, {DOWN: blocks(Type.Q4_0, 6 * 18, 255)}, "down.*a scale in row .* not finite"),
        (
            "qwen3",
            {},
            {DOWN: blocks(Type.MXFP4, 6 * 17, 255)},
            "down.*a scale in row .* not finite",
        ),
    ],
)
def test_what_would_run_wrongly_is_refused(
    tmp_path, contents, architecture, keys, tensors, message
):
    path = write_gguf(tmp_path / "x.gguf", architecture, contents[1] | keys, contents[2] | tensors)
    with pytest.raises(ModelError, match=message):
        InferenceEngine(path, device="cpu")


def patched(after, offset, form, *values):
    def patch(data):
        start = data.index(after) + len(after) + offset
        return data[:start] + struct.pack(form, *values) + data[start + struct.calcsize(form) :]

    return patch


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "is cut off"),
        (lambda data: data[:3000], "is cut off"),
        (lambda data: data[:-1], "runs past the end of the file"),
        (lambda _: b"<!DOCTYPE html>", "does not start as a GGUF file does"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (patched(b"GGUF", 0, "<I", 1), "is of GGUF version 1"),
        (patched(b"GGUF", 0, ">I", 3), "is big-endian"),
        (patched(b"GGUF", 4, "<Q", 2**60), "tensors, and the limit is 100000"),
        (patched(b"GGUF", 12, "<Q", 2**60), "keys, and the limit is 65536"),
        (patched(b"GGUF", 20, "<Q", 2**40), "bytes in a name"),
        (patched(b"general.architecture", 0, "<I", 13), "has values of type 13"),
        (patched(b"general.architecture", 4, "<Q", 2**64 - 1), "its header runs past its end"),
        (patched(b"general.architecture", 4, "<Q", 10**8), "a header of more than 100000000"),
        (patched(b"ggml.tokens", 8, "<Q", 2**32), "and the limit is 2097152"),
        (patched(DOWN.encode(), 0, "<I", 5), "has 5 dimensions"),
        (patched(DOWN.encode(), 4, "<Q", 2**62), "columns"),
        (patched(DOWN.encode(), 12, "<Q", 2**62), "entries in a dimension"),
        (patched(DOWN.encode(), 20, "<I", 99), "is of type 99"),
        (patched(DOWN.encode(), 20, "<I", Type.Q4_K), "not whole blocks of Q4_K"),
        (patched(DOWN.encode(), 24, "<Q", 2**63), "runs past the end of the file"),
        (patched(DOWN.encode(), 24, "<Q", 1), "is not aligned"),
        (patched(DOWN.encode(), 24, "<Q", 32), "shares its name or its bytes"),
    ],
)
def test_a_damaged_file_gets_one_sentence_in_little_memory(cli, file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    if "a header of more" in message:
        with file.open("ab") as longer:
            longer.truncate(2 * 10**8)
    result = run(cli, "generate", file, "a", "--device", "cpu")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert str(file) in result.stderr
    assert message in result.stderr
