"""Bad arguments get an error that names them, and the engine stays usable."""

import dataclasses
import os
import pickle

import numpy as np
import pytest

import warpfuse
from warpfuse import InferenceEngine, SamplingParams, _native
from warpfuse.sampling import SamplingKeywords


@pytest.fixture(scope="module")
def engine(gpt2_folder):
    with InferenceEngine(gpt2_folder, device="cpu", max_context=64) as loaded:
        yield loaded
        assert loaded.generate("one, two, three,", max_tokens=1) == " four"


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        (None, TypeError, "prompt must be a str or a sequence of token ids, not NoneType"),
        (7, TypeError, "prompt must be a str or a sequence of token ids, not int"),
        (b"bytes", TypeError, "prompt must be a str .* not bytes"),
        (bytearray(b"bytes"), TypeError, "prompt must be a str .* not bytearray"),
        (memoryview(b"bytes"), TypeError, "prompt must be a str .* not memoryview"),
        ({1, 2}, TypeError, "prompt must be a str .* not set"),
        ([1, 2.0], TypeError, r"prompt\[1\] must be an integer, not float"),
        ([True], TypeError, r"prompt\[0\] must be an integer, not bool"),
        ([1, "two"], TypeError, r"prompt\[1\] must be an integer, not str"),
        (np.ones(2), TypeError, r"prompt\[0\] must be an integer, not float"),
        (np.ones(2, bool), TypeError, r"prompt\[0\] must be an integer, not bool"),
        (["one", 2], TypeError, r"prompts\[1\] must be a str"),
        ([b"bytes"], TypeError, r"prompts\[0\] must be a str .* not bytes"),
        ([["nested"]], TypeError, r"prompts\[0\] must be one prompt"),
        ("half \ud83d", ValueError, r"prompt has a lone surrogate, U\+D83D, at index 5"),
        ([2**32], ValueError, r"prompt\[0\] is too large"),
        ([10**5000], ValueError, r"prompt\[0\] is too large"),
        ([-1], ValueError, "token id -1"),
        (["fine", [50257]], ValueError, r"prompts\[1\].*token id 50257"),
        ([13] * 65, ValueError, "65 tokens.*max_context is 64"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_prompt_is_named(engine, prompt, error, message):
    with pytest.raises(error, match=message):
        engine.generate(prompt)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temprature": 1}, TypeError, "'temprature'; did you mean temperature"),
        ({"beams": 4}, TypeError, "'beams'; use max_tokens, min_tokens"),
        ({"max_tokens": 2.0}, TypeError, "max_tokens must be an integer, not float"),
        ({"max_tokens": 2**31}, ValueError, "max_tokens is too large"),
        ({"max_tokens": -1}, ValueError, "max_tokens must be 0 or more"),
        ({"logprobs": True}, TypeError, "logprobs must be an integer, not bool"),
        ({"temperature": "0.8"}, TypeError, "temperature must be a number, not str"),
        ({"temperature": float("nan")}, ValueError, "temperature must be finite"),
        ({"temperature": 1e300}, ValueError, "temperature must be finite"),
        ({"temperature": 10**400}, ValueError, "temperature is too large"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ({"seed": -1}, ValueError, "seed is too small.*from 0"),
        ({"ignore_eos": "no"}, TypeError, "ignore_eos must be True or False"),
        ({"stop": b"."}, TypeError, "stop must be a str or a list of str, not bytes"),
        ({"stop": [".", 13]}, TypeError, r"stop\[1\] must be a str, not int"),
        ({"logit_bias": [1]}, TypeError, "logit_bias must be a mapping"),
        ({"logit_bias": {"13": 1}}, TypeError, "a key of logit_bias must be an integer"),
        ({"logit_bias": {50257: 1}}, ValueError, "logit_bias has the token id 50257"),
        ({"cache_salt": 7}, TypeError, "cache_salt must be a str, not int"),
        ({"n": 0}, ValueError, "n must be from 1 to 65536|n is 0"),
        ({"n": 10**9}, ValueError, "n must be from 1 to 65536|a stream has one result"),
        ({"params": {"seed": 1}}, TypeError, "params must be a SamplingParams"),
        ({"params": [SamplingParams()] * 2}, ValueError, "params has 2 entries for 1 prompt"),
    ],
)
def test_a_bad_sampling_option_is_named(engine, options, error, message):
    for call in (engine.generate, engine.stream, engine.astream):
        with pytest.raises(error, match=message):
            call("text", **options)


def test_numpy_scalars_are_numbers(engine):
    options = {"max_tokens": np.int64(1), "top_p": np.float32(1e-6), "ignore_eos": np.True_}
    assert engine.generate("one, two, three,", **options) == " four"


def test_an_empty_array_is_an_empty_prompt_and_not_an_empty_list_of_prompts(engine):
    assert engine.generate(np.array([], int), max_tokens=1) == engine.generate("", max_tokens=1)


def test_the_other_calls_check_their_arguments(engine):
    for call in (engine.stream, engine.astream, engine.logits, engine.score):
        with pytest.raises(TypeError, match="prompt must be one prompt"):
            call(["one", "two"])
    with pytest.raises(ValueError, match="path must be 'prefill' or 'decode', not 'fast'"):
        engine.score("text", path="fast")
    with pytest.raises(TypeError, match="progress must be True or False, not str"):
        engine.generate(["text"], progress="no")
    with pytest.raises(TypeError, match="text must be a str, not bytes"):
        engine.tokenize(b"text")
    with pytest.raises(TypeError, match="ids must be a sequence of token ids, not str"):
        engine.detokenize("text")
    with pytest.raises(TypeError, match="top_k must be an integer"):
        SamplingParams(top_k=0.5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": None}, TypeError, "model must be a Hugging Face id or a path"),
        ({"model": ""}, ValueError, "model must be a Hugging Face id or a path"),
        ({"model": "./no/such/folder"}, warpfuse.ModelError, "no/such/folder"),
        ({"model": os.fsdecode(b"./caf\xe9")}, warpfuse.ModelError, r"caf\\xe9"),
        ({"device": 0}, TypeError, "device must be a str, not int"),
        ({"device": "tpu"}, ValueError, 'device "tpu"'),
        ({"device": "cuda:99"}, warpfuse.DeviceError, "CUDA|cuda:99|GPU"),
        ({"precision": "fp64"}, ValueError, 'precision "fp64"'),
        ({"dtype": "fp64"}, ValueError, 'dtype "fp64"'),
        ({"prefill": "fast"}, ValueError, 'prefill "fast"'),
        ({"kv_cache_dtype": "fp64"}, ValueError, 'kv_cache_dtype "fp64"'),
        ({"max_batch": True}, TypeError, "max_batch must be an integer, not bool"),
        ({"precision": "int4", "group_size": "64"}, TypeError, "group_size must be an integer"),
        ({"precision": "int4", "group_size": 48}, ValueError, "group_size must be 32, 64 or 128"),
        ({"max_context": 1025}, ValueError, "max_context is 1025"),
        ({"threads": 0}, ValueError, "threads must be 1 or more"),
        ({"prefix_cache": 1}, TypeError, "prefix_cache must be True or False, not int"),
        ({"speculate": True}, TypeError, "speculate must be an integer, not bool"),
        ({"speculate": -1}, ValueError, "speculate must be from 0 to 31, but is -1"),
        ({"speculate": "on"}, ValueError, 'speculate must be an integer or "auto"'),
        ({"draft_model": 1}, TypeError, "draft_model must be a Hugging Face id or a path"),
        ({"speculate": 32}, ValueError, "speculate must be from 0 to 31, but is 32"),
        ({"colour": "red"}, TypeError, "colour"),
    ],
)
def test_a_bad_engine_option_is_named(gpt2_folder, options, error, message):
    with pytest.raises(error, match=message):
        InferenceEngine(**{"model": gpt2_folder, **options})


@pytest.mark.parametrize("kind", [warpfuse.ModelError, warpfuse.DeviceError])
def test_errors_share_a_base_and_cross_processes(kind):
    copy = pickle.loads(pickle.dumps(kind("why")))
    assert isinstance(copy, warpfuse.Error)
    assert (type(copy), str(copy)) == (kind, "why")


def test_the_lists_of_sampling_options_agree():
    fields = {field.name: field.type for field in dataclasses.fields(SamplingParams)}
    assert SamplingKeywords.__annotations__ | {"n": int | None} == fields
    native = {option.name for option in _native.SamplingParams.options}
    assert native == set(fields) - {"json_schema", "regex"}


def test_the_engines_keywords_are_its_table_of_options():
    native = _native.EngineOptions()
    defaults = {option.name: native[option.name] for option in native.options}
    assert defaults["speculate"] is None
    defaults["speculate"] = "auto"
    pythons_own = {"revision": None, "local_files_only": False, "chat_template": None}
    assert InferenceEngine.__init__.__kwdefaults__ == defaults | pythons_own
