"""GPT-2, SmolLM2 and Granite's mixture of experts against transformers."""

import copy

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from sentences import PROMPT, PROSE
from tiny_models import (
    largest_error,
    load_reference,
    log_softmax,
    reference_choices,
    reference_logits,
)
from warpfuse import InferenceEngine

PATHS = ("prefill", "decode")
SHORT = 128


class RealModel:
    def __init__(self, folder):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.folder = folder
        self.prompt = tokenizer.encode(PROMPT).ids
        self.tokens = tokenizer.encode(PROSE).ids
        self.reference = load_reference(folder)
        self.logits = reference_logits(self.reference, self.tokens)
        self.float64_logits = reference_logits(load_reference(folder, torch.float64), self.tokens)

    def divergence_of(self, logits):
        """The mean KL. Row by row, the arrays stay in the cache."""
        total = 0
        for expected, actual in zip(self.logits, logits, strict=True):
            expected, actual = log_softmax(expected), log_softmax(actual)
            total += np.exp(expected) @ (expected - actual)
        return total / len(logits)

    def engine(self, device, precision):
        return InferenceEngine(
            self.folder, device=device, precision=precision, max_context=512, kv_cache_tokens=512
        )


@pytest.fixture(scope="module")
def gpt2(gpt2_folder):
    return RealModel(gpt2_folder)


@pytest.fixture(scope="module")
def smollm2(smollm2_folder):
    return RealModel(smollm2_folder)


@pytest.fixture(params=["gpt2", "smollm2"])
def model(request):
    return request.getfixturevalue(request.param)


def test_fp32_logits_match_early_and_stay_near_float64(model, device):
    assert len(model.tokens) > 2 * SHORT
    limit = 2 * largest_error(model.logits, model.float64_logits)
    with model.engine(device, "fp32") as engine:
        for path in PATHS:
            logits = engine.logits(model.tokens, path=path)
            early = largest_error(logits[:SHORT], model.logits[:SHORT])
            overall = largest_error(logits, model.float64_logits)
            print(f"{path}: {early:.2g} from FP32, {overall:.2g} from float64 (limit {limit:.2g})")
            assert early <= 1e-3, path
            assert overall <= limit, path


def test_fp32_scores_match_on_a_short_prompt(model, device):
    tokens = model.tokens[:24]
    expected = log_softmax(model.logits[:23])[np.arange(23), tokens[1:]]
    with model.engine(device, "fp32") as engine:
        for path in PATHS:
            assert largest_error(engine.score(tokens, path=path), expected) <= 1e-3, path


def test_fp32_gives_the_same_64_greedy_tokens(model, device):
    with model.engine(device, "fp32") as engine:
        greedy = engine.complete(PROMPT, max_tokens=64, temperature=0, ignore_eos=True).token_ids
    assert len(greedy) == 64
    assert greedy == reference_choices(model.reference, model.prompt, greedy)


@pytest.mark.parametrize(
    ("model", "precision", "limit"),
    [
        ("gpt2", "fp16", 0.0003),
        ("gpt2", "int8", 0.001),
        ("gpt2", "int4", 0.07),  # 0.051 here; on WikiText-2 0.058, or 0.089 with groups of 128
        ("smollm2", "fp16", 0.0003),
        ("smollm2", "bf16", 0.001),
    ],
    indirect=["model"],
)
def test_divergence_from_fp32_is_small(model, device, precision, limit):
    with model.engine(device, precision) as engine:
        for path in PATHS:
            divergence = model.divergence_of(engine.logits(model.tokens, path=path))
            print(f"mean KL through {path}: {divergence:.2g}")
            assert divergence <= limit, path


def widened_layer_by_layer(folder):
    """For one pass in FP32, which holds only one layer in that type at a time."""
    model = load_reference(folder, torch.bfloat16)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    shared = copy.deepcopy(model.model.layers[0]).float()

    def widen(layer, _):
        for parameter, wide in zip(layer.parameters(), shared.parameters(), strict=True):
            parameter.data = wide.data.copy_(parameter.data)

    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
    return model


def test_granite_chats_and_matches_in_fp32(granite_folder, device):
    messages = [
        {"role": "system", "content": "Be helpful."},  # in place of one with today's date
        {"role": "user", "content": "Name the capital of France, and describe it at length."},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(granite_folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with InferenceEngine(
        granite_folder, device=device, precision="fp32", max_context=128
    ) as engine:
        assert engine.chat_prompt(messages) == prompt
        reply = engine.chat(messages, max_tokens=64, temperature=0)
        tokens = prompt + reply.token_ids[:-1]
        logits = engine.logits(tokens)
        decoded = engine.logits(tokens[:16], path="decode")
    assert "Paris" in reply.text
    assert len(reply.token_ids) == 64

    expected = reference_logits(widened_layer_by_layer(granite_folder), tokens)
    assert reply.token_ids == expected[len(prompt) - 1 :].argmax(axis=-1).tolist()
    errors = largest_error(logits, expected), largest_error(decoded, expected[:16])
    print("prefill: {:.2g} from FP32, decode: {:.2g}".format(*errors))
    assert all(error <= 1e-3 for error in errors)
