"""What `bench --shape` times, cut to two layers, against transformers or the CPU back end.

The widths, the precision, the engine's default options and the lengths are those of the benchmark,
so these tests run the very kernel configurations that it does.
"""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tiny_models import (
    TORCH_DTYPES,
    largest_error,
    log_softmax,
    random_model,
    random_tokens,
    reference_logits,
    rms_error,
)
from warpfuse import InferenceEngine

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 448
DECODE = {"max_tokens": 128, "temperature": 0, "ignore_eos": True, "logprobs": 20}


def llama(hidden_size, intermediate_size, rope_factor, tied, heads=32):
    return {
        "model_type": "llama",
        "stored": "bf16",
        "vocab_size": 128256,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_head": 12, "n_positions": 1024}
SHAPES = {
    "gpt2": GPT2,
    "llama-3.2-1b": llama(2048, 8192, rope_factor=32.0, tied=True),
    "llama-3.1-8b": llama(4096, 14336, rope_factor=8.0, tied=False),
    # Its head is like the 8B's, and a whole one would take longer than the layers.
    "llama-3.1-70b": llama(8192, 28672, 8.0, tied=False, heads=64) | {"vocab_size": 8192},
}
UNQUANTISED = {"gpt2": "fp16", "llama-3.2-1b": "bf16", "llama-3.1-8b": "bf16"}
QUANTISED = {
    "gpt2": ["int8"],
    "llama-3.2-1b": ["int4"],
    "llama-3.1-8b": ["int4", "int8", "fp8"],
    "llama-3.1-70b": ["int4"],
}


@contextmanager
def saved_model(shape, tmp_path_factory):
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = random_model(**SHAPES[shape])
    folder = tmp_path_factory.mktemp("shape")
    try:
        model.save_pretrained(folder)
        yield folder, model
    finally:
        shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.fixture(scope="module", params=UNQUANTISED)
def engine_and_model(request, tmp_path_factory):
    with (
        saved_model(request.param, tmp_path_factory) as (folder, model),
        InferenceEngine(folder, device="cuda", precision=UNQUANTISED[request.param]) as engine,
    ):
        yield engine, model


def logits_in(precision, model, tokens):
    """Casts the weights alone, since `model.to` would round the RoPE frequencies too."""
    stored = [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data.to(TORCH_DTYPES[precision])
    logits = reference_logits(model, tokens)
    for parameter, data in zip(model.parameters(), stored, strict=True):
        parameter.data = data
    return logits


def assert_as_close(ours, theirs, exact):
    assert rms_error(ours, exact) <= 1.25 * rms_error(theirs, exact)
    assert largest_error(ours, exact) <= 2 * largest_error(theirs, exact)


def test_prompt_and_decode_are_as_near_fp32_as_transformers(engine_and_model):
    engine, model = engine_and_model
    prompt = random_tokens(PROMPT_TOKENS, engine.info.vocab_size)
    completion = engine.complete(prompt, **DECODE)
    assert len(completion.token_ids) == DECODE["max_tokens"]

    tokens = prompt + completion.token_ids[:-1]
    exact = logits_in("fp32", model, tokens)
    theirs = logits_in(engine.info.precision, model, tokens)
    assert_as_close(engine.logits(prompt), theirs[:PROMPT_TOKENS], exact[:PROMPT_TOKENS])
    assert_as_close(engine.logits(tokens, path="decode"), theirs, exact)

    # The steps of generation itself, which report their best tokens only.
    exact, theirs = (log_softmax(logits[PROMPT_TOKENS - 1 :]) for logits in (exact, theirs))
    best_ids = np.array([list(step) for step in completion.top_logprobs])
    ours = np.array([list(step.values()) for step in completion.top_logprobs])
    assert_as_close(ours, *(np.take_along_axis(each, best_ids, 1) for each in (theirs, exact)))
    assert completion.token_ids == best_ids[:, 0].tolist()
    assert (best_ids == exact.argmax(axis=-1, keepdims=True)).any(axis=-1).all()


def assert_a_row_is_bit_identical_at_1_8_and_32_rows(engine):
    prompts = [random_tokens(PROMPT_TOKENS, engine.info.vocab_size, seed) for seed in range(32)]

    def decode(rows):
        return [(each.token_ids, each.top_logprobs) for each in engine.complete(rows, **DECODE)]

    together = decode(prompts)
    assert together[0] != together[1]
    assert decode(prompts[11:19]) == together[11:19]
    for row in (0, 13, 31):
        assert decode([prompts[row]]) == [together[row]]


def test_a_row_is_bit_identical_at_1_8_and_32_rows(engine_and_model):
    assert_a_row_is_bit_identical_at_1_8_and_32_rows(engine_and_model[0])


def assert_as_near_as_fp16_allows(ours, exact):
    """The bound of tests/backend: 32 units of roundoff, for logits that deviate by about 1."""
    assert largest_error(ours, exact) <= 32 * 2**-11


def assert_matches_the_cpu(engine, reference):
    prompt = random_tokens(PROMPT_TOKENS, engine.info.vocab_size)
    completion = engine.complete(prompt, **DECODE)
    tokens = prompt + completion.token_ids[:-1]
    exact = reference.logits(tokens)
    assert_as_near_as_fp16_allows(engine.logits(prompt), exact[:PROMPT_TOKENS])
    assert_as_near_as_fp16_allows(engine.logits(tokens, path="decode"), exact)

    best_ids = np.array([list(step) for step in completion.top_logprobs])
    ours = np.array([list(step.values()) for step in completion.top_logprobs])
    exact = log_softmax(exact[PROMPT_TOKENS - 1 :])
    assert_as_near_as_fp16_allows(ours, np.take_along_axis(exact, best_ids, 1))


@pytest.mark.parametrize("shape", QUANTISED)
def test_quantised_weights_match_the_cpu_in_fp32_and_any_batch(shape, tmp_path_factory):
    on_cpu = {"device": "cpu", "dtype": "fp32", "max_context": 1024, "max_batch": 1}
    with saved_model(shape, tmp_path_factory) as (folder, _):
        for precision in QUANTISED[shape]:
            print(precision)
            with (
                InferenceEngine(folder, device="cuda", precision=precision, dtype="fp16") as engine,
                InferenceEngine(folder, precision=precision, **on_cpu) as reference,
            ):
                assert_matches_the_cpu(engine, reference)
                assert_a_row_is_bit_identical_at_1_8_and_32_rows(engine)
