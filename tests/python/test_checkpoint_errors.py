"""Checkpoints in the forms that people have them: the same logits, or an error with the cure."""

import itertools
import json
import math
import os
import shutil
import struct

import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from tiny_models import (
    edit_json,
    largest_error,
    load_reference,
    random_model,
    random_tokens,
    reference_logits,
)
from warpfuse import InferenceEngine, ModelError, _native

TOKENS = random_tokens(20, 251)
WEIGHTS = "model.safetensors"


def saved_model(folder, model_type="llama", shard_size="1GB", **settings):
    model = random_model(model_type, vocab_size=251, **settings)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def open_engine(model, device="cpu", precision="fp32"):
    return InferenceEngine(model, device=device, precision=precision, max_context=64)


def logits_of(model, device="cpu", precision="fp32"):
    with open_engine(model, device, precision) as engine:
        return engine.logits(TOKENS)


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(edit(tensors), folder / WEIGHTS, metadata={"format": "pt"})


def test_a_tied_head_may_be_stored_under_either_name_or_both(tmp_path, device):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    expected = logits_of(saved_model(tmp_path, tie_word_embeddings=True), device)

    edit_tensors(tmp_path, lambda tensors: tensors | {head: tensors[embedding].clone()})
    assert np.array_equal(logits_of(tmp_path, device), expected)

    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != embedding})
    assert np.array_equal(logits_of(tmp_path, device), expected)


def test_a_stored_head_that_differs_outranks_the_tie_as_in_transformers(tmp_path):
    edit_json(saved_model(tmp_path) / "config.json", tie_word_embeddings=True)
    expected = reference_logits(load_reference(tmp_path), TOKENS)
    assert largest_error(logits_of(tmp_path), expected) <= 1e-3


def test_gpt2_names_may_lack_their_prefix_and_come_with_masks(tmp_path):
    expected = logits_of(saved_model(tmp_path, "gpt2"))
    masks = {
        "h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool).tril(),
        "h.1.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril(),
        "h.1.attn.masked_bias": torch.tensor(-1e4),
    }
    edit_tensors(
        tmp_path,
        lambda tensors: masks | {k.removeprefix("transformer."): v for k, v in tensors.items()},
    )
    assert np.array_equal(logits_of(tmp_path), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stored", ["fp32", "bf16"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_tensors_may_start_at_an_odd_address(tmp_path, device, model_type, stored, precision):
    expected = logits_of(saved_model(tmp_path, model_type, stored=stored), device, precision)
    contents = (tmp_path / WEIGHTS).read_bytes()
    (size,) = struct.unpack_from("<Q", contents)
    assert size % 8 == 0
    padded = struct.pack("<Q", size + 1) + contents[8 : 8 + size] + b" " + contents[8 + size :]
    (tmp_path / WEIGHTS).write_bytes(padded)
    assert np.array_equal(logits_of(tmp_path, device, precision), expected)


def test_tensors_of_mixed_types_keep_their_values(tmp_path, device):
    def mix(tensors):
        dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.bfloat16]
        return {name: tensors[name].to(dtypes[i % 4]) for i, name in enumerate(sorted(tensors))}

    edit_tensors(saved_model(tmp_path, "qwen2"), mix)
    expected = reference_logits(load_reference(tmp_path), TOKENS)
    assert largest_error(logits_of(tmp_path, device), expected) <= 1e-3


def test_the_weights_are_those_that_transformers_loads(tmp_path):
    folder = saved_model(tmp_path / "model", shard_size="300KB")
    single = saved_model(tmp_path / "single")

    def add_weights(name, factor):
        scale_tensors(single, {"down_proj": factor})
        shutil.copy(single / WEIGHTS, folder / name)

    def logits():
        expected = reference_logits(load_reference(folder), TOKENS)
        assert largest_error(logits_of(folder), expected) <= 1e-3
        return expected

    add_weights("consolidated.safetensors", 2)
    of_shards = logits()
    add_weights(WEIGHTS, -1)
    of_single_file = logits()
    edit_json(folder / "config.json", transformers_weights="consolidated.safetensors")
    for one, other in itertools.combinations([of_shards, of_single_file, logits()], 2):
        assert largest_error(one, other) > 0.1


def test_yarn_added_as_model_cards_say_keeps_theta_and_applies_attn_factor(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    # In YaRN's own code and in vLLM, attn_factor multiplies the usual magnitude.
    magnitude = (0.1 * math.log(4) + 1) * 0.8
    saved_model(tmp_path, rope_parameters=yarn | {"rope_theta": 1e6, "attention_factor": magnitude})
    expected = reference_logits(load_reference(tmp_path), TOKENS)
    edit_json(
        tmp_path / "config.json",
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        rope_scaling=yarn | {"attn_factor": 0.8},
    )
    assert largest_error(logits_of(tmp_path), expected) <= 1e-3


def test_weights_that_are_cut_off_while_quantize_reads_them_are_an_error(tmp_path):
    model = _native.SourceModel(saved_model(tmp_path))
    embedding = model.other_tensors()[0]
    os.truncate(tmp_path / WEIGHTS, 4096)
    with pytest.raises(ModelError, match=f"{WEIGHTS} changed or was cut off"):
        embedding.read_rows(0, embedding.shape[0], np.empty(embedding.shape, np.float32))


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(saved_model(tmp_path, shard_size="300KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=f"{shard.name} is missing.*download"):
        open_engine(tmp_path)


def test_a_weight_file_may_be_given_through_links_in_a_folder_with_an_odd_name(tmp_path):
    blobs = saved_model(tmp_path / "blobs")
    snapshot = tmp_path / "mön modèle (1)"
    snapshot.mkdir()
    (snapshot / "tuned.safetensors").symlink_to(blobs / WEIGHTS)
    expected = logits_of(blobs)
    (blobs / "config.json").rename(snapshot / "config.json")
    assert np.array_equal(logits_of(snapshot / "tuned.safetensors"), expected)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "generation_config.json"])
def test_a_damaged_file_is_named_and_loads_once_repaired(tmp_path, name):
    expected = logits_of(saved_model(tmp_path))
    path = tmp_path / name
    contents = path.read_bytes()

    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(ModelError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        open_engine(tmp_path)

    path.write_bytes(contents[: len(contents) // 2])
    with pytest.raises(ModelError, match=f"{name} is cut off.*download it again"):
        open_engine(tmp_path)

    path.write_bytes(contents)
    assert np.array_equal(logits_of(tmp_path), expected)


def test_every_end_token_of_the_generation_config_ends_the_turn(tmp_path):
    with open_engine(saved_model(tmp_path)) as engine:
        greedy = engine.complete(TOKENS, max_tokens=12).token_ids
    first, *later = dict.fromkeys(greedy)
    edit_json(tmp_path / "config.json", eos_token_id=first)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": later[2:0:-1]}))

    with open_engine(tmp_path) as engine:
        completion = engine.complete(TOKENS, max_tokens=12)
    assert completion.finish_reason == "stop"
    assert completion.token_ids == greedy[: greedy.index(later[1]) + 1]


def test_the_tokenizers_end_token_ends_the_turn_too(tmp_path):
    with open_engine(saved_model(tmp_path)) as engine:
        greedy = engine.complete(TOKENS, max_tokens=12).token_ids
    end = list(dict.fromkeys(greedy))[1]
    unused = min(set(range(251)) - set(greedy))
    vocabulary = {f"<{number}>": number for number in range(251)}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(f"{tmp_path}/tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": f"<{end}>"}))
    edit_json(tmp_path / "generation_config.json", eos_token_id=unused)

    with open_engine(tmp_path) as engine:
        assert engine.info.eos_token_ids == (unused, end)
        assert engine.complete(TOKENS, max_tokens=12).token_ids == greedy[: greedy.index(end) + 1]


def test_suppressed_tokens_are_not_generated_unless_a_request_biases_them(tmp_path):
    expected = logits_of(saved_model(tmp_path))
    best, second, third = np.argsort(-expected[-1])[:3].tolist()
    settings = {"suppress_tokens": [second, best, second, 10**6]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))

    with open_engine(tmp_path) as engine:
        assert engine.complete(TOKENS, max_tokens=1).token_ids == [third]
        assert engine.complete(TOKENS, max_tokens=1, logit_bias={second: 0}).token_ids == [second]
        np.testing.assert_array_equal(engine.logits(TOKENS), expected)


def test_an_unsupported_generation_default_refuses_only_what_it_would_change(tmp_path):
    expected = logits_of(saved_model(tmp_path))
    settings = {"typical_p": 0.9, "min_length": len(TOKENS), "eos_token_id": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))

    with open_engine(tmp_path) as engine:
        with pytest.raises(ModelError, match=r'generation_config\.json: "typical_p" is 0\.9, '):
            engine.generate(TOKENS, temperature=1)
        with pytest.raises(ModelError, match=r'"min_length" is 20, .*remove it'):
            engine.generate(TOKENS[:-1])
        assert len(engine.complete(TOKENS[:-1], max_tokens=2, ignore_eos=True).token_ids) == 2
        assert engine.complete(TOKENS, max_tokens=1).token_ids == [expected[-1].argmax()]
        np.testing.assert_array_equal(engine.logits(TOKENS), expected)


def scale_tensors(folder, factors):
    def factor(name):
        return factors.get(name.split(".")[-2], 1)

    edit_tensors(folder, lambda tensors: {k: v * factor(k) for k, v in tensors.items()})


@pytest.mark.parametrize("path", ["prefill", "decode"])
@pytest.mark.parametrize(
    "factors",
    [{"q_proj": 500, "k_proj": 500}, {"down_proj": 500, "up_proj": 500}],
    ids=["attention-scores", "residual"],
)
def test_sums_beyond_the_range_of_fp16_are_kept(tmp_path, device, factors, path):
    scale_tensors(saved_model(tmp_path), factors)
    expected = reference_logits(load_reference(tmp_path), TOKENS)
    with open_engine(tmp_path, device, "fp16") as engine:
        logits = engine.logits(TOKENS, path=path)
    # Such scores attend to one token alone, and rounding may turn a near tie in a few rows.
    assert np.median(np.abs(logits - expected).max(axis=-1)) <= 0.02


@pytest.mark.parametrize(
    ("where", "factors"),
    [
        ("cpu", {"down_proj": 1e7}),
        pytest.param("cuda", {"down_proj": 1e7}, marks=pytest.mark.gpu),
        # The CPU keeps activations in FP32, where these fit.
        pytest.param("cuda", {"gate_proj": 1000, "up_proj": 1000}, marks=pytest.mark.gpu),
    ],
    ids=["weights-cpu", "weights-cuda", "activations-cuda"],
)
def test_overflowing_fp16_is_an_error_that_names_bf16(tmp_path, where, factors):
    scale_tensors(saved_model(tmp_path), factors)
    with pytest.raises(ModelError, match="bf16"), open_engine(tmp_path, where, "fp16") as engine:
        engine.complete(TOKENS, max_tokens=2)
    with open_engine(tmp_path, where, "bf16") as engine:
        assert len(engine.complete(TOKENS, max_tokens=2).token_ids) == 2
