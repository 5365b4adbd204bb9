"""Files from llama.cpp's own converter and quantiser, against transformers and tokenizers.

WARPFUSE_LLAMA_CPP names a checkout of llama.cpp, and the quantiser is that of llama-cpp-python.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys

import gguf
import pytest
from tokenizers import Tokenizer

import tokenizer_styles
from conftest import real_model
from gguf_files import replace_weights, train_sentence_piece
from gguf_models import MODELS, tiny_model
from tiny_models import (
    edit_json,
    largest_error,
    load_reference,
    random_tokens,
    reference_logits,
)
from warpfuse import InferenceEngine

CHECKOUT = os.getenv("WARPFUSE_LLAMA_CPP")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="WARPFUSE_LLAMA_CPP names no checkout")

# It has a gguf package of its own, and takes long to import.
CONVERT = """
import json, runpy, sys
from transformers.models.auto import tokenization_auto
# Or Qwen's rules would replace those of the tiny model's tokenizer.
tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS.remove("qwen3_5_moe_text")
for words in json.loads(sys.argv[1]):
    sys.argv = ["convert_hf_to_gguf.py", *words]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""
ALL_TYPES = ["Q4_K_M", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K"]
ALL_TYPES += ["IQ4_NL", "IQ4_XS"]
BYTE_LEVEL = {"gpt2", "gpt_oss", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"}
BYTE_LEVEL |= {"muse_glimmer"}
# So that the K types' blocks of 256 divide most rows.
WIDTHS = {"gpt2": {"n_embd": 256}, "phi3": {"hidden_size": 256, "num_attention_heads": 8}}
WIDTHS["qwen3_5"] = {"hidden_size": 256, "linear_value_head_dim": 128}
FUSED = {"llama": ["--fuse-qkv"], "qwen3_5_moe": ["--fuse-gate-up-exps", "--fuse-qkv"]}


def convert(jobs):
    """Each job is a folder, a file and further flags."""
    words = [[str(a), "--outfile", str(b), "--outtype", "f32", *more] for a, b, *more in jobs]
    command = [sys.executable, "-c", CONVERT, json.dumps(words)]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def quantise(source, kind):
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    target = source.with_name(f"{source.stem}-{kind}.gguf")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)) == 0
    return target


def check_weights(folder, source, kinds, tokens):
    exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(source).tensors}
    for kind in kinds:
        path, model = source if kind == "F32" else quantise(source, kind), load_reference(folder)
        if kind != "F32":
            stored = [each for each in gguf.GGUFReader(path).tensors if each.tensor_type != 0]
            pairs = ((exact[x.name], gguf.dequantize(x.data, x.tensor_type)) for x in stored)
            replace_weights(model, pairs)
        expected = reference_logits(model, tokens)
        del model
        for options in ({"precision": "fp32"}, {"dtype": "fp32"}):
            with InferenceEngine(path, device="cpu", **options) as engine:
                error = largest_error(engine.logits(tokens), expected)
            print(f"{source.stem} {kind} {options}: {error:.1e}")
            assert error < 1e-3, (kind, options)
        if path != source:
            path.unlink()


def check_ids(folder, path):
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [token.content for token in original.get_added_tokens_decoder().values()]
    with InferenceEngine(path, device="cpu") as engine:
        for text in [tokenizer_styles.PROSE, *tokenizer_styles.random_texts(1, 2000, added)]:
            assert engine.tokenize(text) == original.encode(text).ids, repr(text)


@pytest.fixture(scope="module")
def tiny_folders(tmp_path_factory, gpt2_folder):
    root = tmp_path_factory.mktemp("converted")
    processor, tokenizer = train_sentence_piece()
    jobs = []
    for name in MODELS:
        folder = root / name
        size = 50257 if name in BYTE_LEVEL else processor.vocab_size()
        widths = WIDTHS.get(name, {"hidden_size": 256})
        if name.startswith("gemma4"):
            widths["vocab_size_per_layer_input"] = size
        tiny_model(name, vocab_size=size, **widths).save_pretrained(folder)
        if name == "gpt2":
            edit_json(folder / "config.json", n_ctx=256)
        if name in BYTE_LEVEL:
            shutil.copyfile(gpt2_folder / "tokenizer.json", folder / "tokenizer.json")
        else:
            (folder / "tokenizer.model").write_bytes(processor.serialized_model_proto())
            tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        if name not in BYTE_LEVEL:
            settings |= {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        flags = ["--no-mtp"] * name.startswith(("qwen3_5", "qwen3_next")) + FUSED.get(name, [])
        jobs.append((folder, root / f"{name}.gguf", *flags))
    convert(jobs)
    return root


@pytest.mark.parametrize("name", MODELS)
def test_tiny_models(tiny_folders, name):
    kinds = ["F32", "Q4_K_M", *["MXFP4_MOE"] * (name == "gpt_oss")]
    path = tiny_folders / f"{name}.gguf"
    check_weights(tiny_folders / name, path, kinds, random_tokens(70, 768))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5"])
def test_tiny_tokenizers(tiny_folders, name):
    check_ids(tiny_folders / name, tiny_folders / f"{name}.gguf")


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ("openai-community/gpt2", ["F32", *ALL_TYPES]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ["F32", "Q4_K_M", "Q8_0"]),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", ["Q4_K_M"]),
    ],
)
def test_real_models(tmp_path, model, kinds):
    folder, path = real_model(model), tmp_path / f"{model.partition('/')[2]}.gguf"
    if model.endswith("gpt2"):  # the converter fails on the attention masks in its file
        load_reference(folder).save_pretrained(tmp_path)
        shutil.copyfile(folder / "tokenizer.json", tmp_path / "tokenizer.json")
        folder = tmp_path
    convert([(folder, path)])
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(tokenizer_styles.PROSE).ids
    check_weights(folder, path, kinds, tokens[:64])
    check_ids(folder, path)
    if "nstruct" in model:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        replies = []
        for each in (folder, path):
            with InferenceEngine(each, device="cpu", precision="fp32") as engine:
                replies.append(engine.chat(messages, max_tokens=100, temperature=0))
        assert replies[0].token_ids == replies[1].token_ids
        assert replies[1].finish_reason == "stop"
    path.unlink()
