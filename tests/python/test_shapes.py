"""What `bench --shape` times, cut to a few layers, against transformers or the CPU back end.

The widths, the precision, the engine's default options and the lengths are those of the benchmark,
so these tests run the very kernel configurations that it does.
"""

import json
import math
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from published_layouts import (
    Quantized,
    mxfp4,
    pack_quantized,
    replace_module,
    save_quantized,
    separate_experts,
    stacked_experts,
)
from tiny_models import (
    NO_SPECIAL_TOKENS,
    TORCH_DTYPES,
    assert_as_close,
    edit_json,
    experts_of,
    largest_error,
    log_softmax,
    random_model,
    random_tokens,
    randomise,
    reference_logits,
    widen_routing_margins,
)
from warpfuse import InferenceEngine, _native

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
# For the shapes whose layers differ: after how many they repeat.
PERIODS = {
    "qwen3.5-9b": 4,
    "qwen3.5-27b": 4,
    "gemma-3-27b": 6,
    "gemma-4-31b": 6,
    "qwen3-30b-a3b": 2,  # whose layers are alike, but the second follows a mixture
    "qwen3.5-35b-a3b": 4,
    "gemma-4-26b-a4b": 6,
    "gpt-oss-20b": 2,
    "gpt-oss-120b": 2,
}
NEVER_QUANTISED = ("in_proj_a", "in_proj_b", "router.proj", "shared_expert_gate")
LONG_PROMPT_TOKENS = 2048  # which is past Gemma's window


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


def logits_in(precision, model, tokens, **options):
    """Casts the weights alone, since `model.to` would round the RoPE frequencies too."""
    stored = [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data.to(TORCH_DTYPES[precision])
    logits = reference_logits(model, tokens, **options)
    for parameter, data in zip(model.parameters(), stored, strict=True):
        parameter.data = data
    return logits


def assert_steps_are_as_near_fp32_as_transformers(engine, model, prompt):
    """Those of generation itself, which report their best tokens only. Returns the whole text."""
    completion = engine.complete(prompt, **DECODE)
    assert len(completion.token_ids) == DECODE["max_tokens"]
    tokens = prompt + completion.token_ids[:-1]
    exact, theirs = (
        log_softmax(logits_in(precision, model, tokens, logits_to_keep=DECODE["max_tokens"]))
        for precision in ("fp32", engine.info.dtype)
    )
    best_ids = np.array([list(step) for step in completion.top_logprobs])
    ours = np.array([list(step.values()) for step in completion.top_logprobs])
    assert_as_close(ours, *(np.take_along_axis(each, best_ids, 1) for each in (theirs, exact)))
    assert completion.token_ids == best_ids[:, 0].tolist()
    assert (best_ids == exact.argmax(axis=-1, keepdims=True)).any(axis=-1).all()
    return tokens


def assert_as_near_fp32_as_transformers(engine, model, every=1):
    """Compares all the logits of one row in `every`."""
    prompt = random_tokens(PROMPT_TOKENS, engine.info.vocab_size)
    tokens = assert_steps_are_as_near_fp32_as_transformers(engine, model, prompt)
    rows = torch.arange(0, len(tokens), every, device=model.device)
    exact = logits_in("fp32", model, tokens, logits_to_keep=rows)
    theirs = logits_in(engine.info.dtype, model, tokens, logits_to_keep=rows)
    ours = engine.logits(prompt)[::every]
    assert_as_close(ours, theirs[: len(ours)], exact[: len(ours)])
    assert_as_close(engine.logits(tokens, path="decode")[::every], theirs, exact)


def test_prompt_and_decode_are_as_near_fp32_as_transformers(engine_and_model):
    assert_as_near_fp32_as_transformers(*engine_and_model)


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


def replace_by_random_codes(weight, bits, group):
    """Their scales are so short that BF16 holds each weight exactly, so only activations round.

    Rows of zeros stay so. Returns the tensors to store.
    """
    rows, columns = weight.shape
    middle, shape = 2 ** (bits - 1), (rows, columns // group)
    codes = torch.randint(2 * middle, (rows, columns), dtype=torch.uint8)
    zeros = torch.randint(middle - 1, middle + 1, shape)
    significands = torch.randint(8, 16, shape) / 8 if bits == 4 else torch.ones(shape)
    scales = (significands * 2.0 ** round(-math.log2(middle * math.sqrt(columns / 2)))).bfloat16()
    scales *= weight.any(dim=1, keepdim=True)
    levels = codes.view(*shape, group).bfloat16() - zeros.bfloat16()[..., None]
    weight.copy_((levels * scales[..., None]).view(rows, columns))
    groups = torch.arange(columns) // group
    return pack_quantized(Quantized(bits, codes, scales, zeros, groups, weight))


def save_in_int4(model, folder):
    """Stores the formats that `precision="int4"` gives, and gives the model their weights."""
    config = model.config
    layers = {"bits": 4, "group": 128 if config.hidden_size >= 4096 else 64}
    head = {"bits": 8, "group": 64}
    tensors = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(NEVER_QUANTISED):
            settings = head if name == "lm_head" else layers
            replace_module(tensors, name, replace_by_random_codes(module.weight.data, **settings))
    for name, experts in experts_of(model).items():
        stored = separate_experts(experts, lambda _, each: replace_by_random_codes(each, **layers))
        replace_module(tensors, name, stored)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")

    config.save_pretrained(folder)
    groups = {
        name: {"weights": {"num_bits": each["bits"], "group_size": each["group"]}}
        for name, each in {"layers": layers, "head": head}.items()
    }
    method = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    edit_json(folder / "config.json", quantization_config=method | {"config_groups": groups})
    return "int4", layers["group"]


def save_in_mxfp4(model, folder):
    def settings_of(name):
        return {} if ".experts." in name else None

    save_quantized(model, folder, {"quant_method": "mxfp4"}, mxfp4, settings_of, stacked_experts)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()  # which is exact
    return "mxfp4", 32


@pytest.mark.parametrize("shape", PERIODS)
def test_a_period_in_4_bits_is_as_near_fp32_as_transformers_in_any_batch(shape, tmp_path):
    settings = json.loads(_native.shape_config(shape)) | {"num_hidden_layers": PERIODS[shape]}
    if settings.get("enable_moe_block"):
        settings["tie_word_embeddings"] = False  # or the head's codes would undo the margins
    config = transformers.AutoConfig.for_model(**settings | NO_SPECIAL_TOKENS)
    save = save_in_mxfp4 if config.model_type == "gpt_oss" else save_in_int4
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        held_as = save(widen_routing_margins(randomise(model)), tmp_path)
    torch.cuda.empty_cache()
    try:
        engine = InferenceEngine(tmp_path, device="cuda")
    finally:
        shutil.rmtree(tmp_path)
    with engine:
        info = engine.info
        assert (info.precision, info.group_size, info.dtype) == (*held_as, "bf16")
        assert_as_near_fp32_as_transformers(engine, model, every=7)
        long_prompt = random_tokens(LONG_PROMPT_TOKENS, info.vocab_size, seed=32)
        assert_steps_are_as_near_fp32_as_transformers(engine, model, long_prompt)
        assert_a_row_is_bit_identical_at_1_8_and_32_rows(engine)
