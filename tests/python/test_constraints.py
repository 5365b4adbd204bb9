"""`json_schema` and `regex`, checked by jsonschema and by Python's own `re`."""

import json
import math
import re

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from processes import run_python
from tiny_models import random_model
from warpfuse import InferenceEngine, ModelError, SamplingParams

WORD = {"type": "string", "maxLength": 8}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"name": WORD, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["é", "東京", 3, None]}, "minItems": 1, "maxItems": 3},
    {
        "anyOf": [
            {"type": "number", "minimum": -9, "maximum": 9, "multipleOf": 1.5},
            {"type": "boolean"},
        ]
    },
    {
        "$defs": {"code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}},
        "type": "array",
        "prefixItems": [{"$ref": "#/$defs/code"}, WORD],
        "items": False,
        "minItems": 2,
    },
]
CHAIN = {"$ref": "#/0"} | {str(link): {"$ref": f"#/{link + 1}"} for link in range(3000)}
ASK = "Answer in JSON: "


def key_patterns(count, length):
    return {"patternProperties": {f"^{index:0{length}}$": True for index in range(count)}}


@pytest.fixture(scope="module")
def engine(smollm2_folder, device):
    with InferenceEngine(smollm2_folder, device=device, precision="int8", speculate=3) as engine:
        yield engine


def test_two_hundred_sampled_replies_obey_their_schemas(quick_chat_folder, device):
    """Random weights know no JSON, so the masks alone keep the replies valid."""
    params = [SamplingParams(json_schema=SCHEMAS[seed % 4], seed=seed) for seed in range(210)]
    with InferenceEngine(quick_chat_folder, device=device, speculate=3) as engine:
        replies = engine.complete([ASK] * 210, params=params, temperature=1.2, max_tokens=48)
    finished = [
        pair for pair in zip(replies, params, strict=True) if pair[0].finish_reason == "stop"
    ]
    assert len(finished) >= 200
    for reply, each in finished:
        jsonschema.validate(json.loads(reply.text), each.json_schema)
    assert len({reply.text for reply in replies}) > 100


@pytest.mark.parametrize(
    "regex", [r"(yes|no)", r"[0-9]{3}-[a-f]{2,4}", r"[😀-😃]é{2}", r"a/b\.c?", ""]
)
def test_each_prompt_of_a_list_matches_the_regex(engine, regex):
    for reply in engine.complete(["A", "The code is", "B"], regex=regex, temperature=1.5, seed=1):
        assert re.fullmatch(regex, reply.text)
        assert reply.finish_reason == "stop"


def test_constraints_change_no_neighbour_and_no_log_probability(engine):
    free = SamplingParams(max_tokens=12, temperature=1, seed=3, logprobs=1)
    bound = SamplingParams(json_schema=json.dumps(SCHEMAS[0]), temperature=1, seed=3, logprobs=1)
    together = engine.complete([ASK, ASK], params=[free, bound])
    for params, reply in zip((free, bound), together, strict=True):
        alone = engine.complete(ASK, params=params)
        assert (alone.token_ids, alone.logprobs) == (reply.token_ids, reply.logprobs)
    assert together[0].top_logprobs[0] == together[1].top_logprobs[0]
    assert "".join(engine.stream(ASK, params=bound)) == together[1].text


def test_the_end_of_a_turn_is_allowed_only_once_the_text_matches(engine):
    [end] = engine.info.eos_token_ids
    for ignore_eos in (False, True):
        reply = engine.complete(ASK, regex="x[a-z]*", logit_bias={end: 100}, ignore_eos=ignore_eos)
        assert (reply.token_ids[1:], reply.text[0], reply.finish_reason) == ([end], "x", "stop")
    assert engine.complete(ASK, regex="[a-z]{500}", max_tokens=3).finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"regex": "("}, ValueError, "regex cannot be used"),
        ({"regex": r"(a)\1"}, ValueError, "regex cannot be used"),
        ({"regex": r"[^\s\S]"}, ValueError, "regex cannot be used: no text .* matches it$"),
        ({"regex": "a\x04"}, ValueError, "regex cannot be used: no text .* matches it$"),
        ({"regex": "((a{1000}){1000}){1000}"}, ValueError, "regex cannot be used"),
        ({"json_schema": key_patterns(990, 5)}, ValueError, "990 patternProperties"),
        ({"json_schema": key_patterns(50, 100)}, ValueError, "characters of patterns"),
        ({"json_schema": {"required": [*map(str, range(9000))]}}, ValueError, "9000 required"),
        ({"regex": "a?" * 50_000}, ValueError, "the limit is 4000"),
        ({"json_schema": CHAIN}, ValueError, "the limit is 1000"),
        ({"json_schema": {"$ref": "#"}}, ValueError, "json_schema cannot be used"),
        ({"json_schema": "{"}, ValueError, "json_schema cannot be used: it is not JSON"),
        ({"json_schema": {"type": "text"}}, ValueError, "json_schema cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, ValueError, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, ValueError, "json_schema cannot be used"),
        ({"json_schema": {"const": math.nan}}, ValueError, "not JSON"),
        ({"json_schema": dict}, TypeError, "json_schema must be a dict"),
        ({"json_schema": {}, "regex": "a"}, ValueError, "give one"),
        ({"regex": "7", "logit_bias": {39: -math.inf}}, ValueError, "bans every token"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(engine, options, error, message):
    with pytest.raises(error, match=message):
        engine.complete(ASK, **options)


def test_a_schema_that_no_count_refuses_is_stopped_by_its_time(engine, monkeypatch):
    monkeypatch.setattr("warpfuse._grammar.check_schema_size", lambda source: None)
    with pytest.raises(ValueError, match=r"passes the limit of 0\.5 seconds"):
        engine.complete(ASK, json_schema=key_patterns(5000, 20))
    assert engine.generate(ASK, regex="after") == "after"


@pytest.mark.parametrize("space_marker", [False, True], ids=["byte level", "space marker"])
def test_a_constraint_may_spell_any_token_and_any_form_of_text(tmp_path, space_marker):
    if space_marker:
        vocabulary = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
        merges = [("▁", "a")]
    else:
        vocabulary, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), []
    ids = {text: token for token, text in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=space_marker))
    tokenizer.normalizer = normalizers.NFC()
    if space_marker:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<think>", "<end>"])
    end = tokenizer.token_to_id("<end>")
    random_model("llama", vocab_size=300, eos_token_id=end).save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    with InferenceEngine(tmp_path, device="cpu") as engine:
        for text in ("a a<think>a", "<s>a", "a<end>a", "e\u0301 a"):
            assert engine.generate("a", regex=text) == text
            assert json.loads(engine.generate("a", json_schema={"const": text})) == text
        for reply in engine.complete("a", regex="<think>[a-z ]{2}<[a-z]{1,5}>", n=20, seed=0):
            assert re.fullmatch("<think>[a-z ]{2}<[a-z]{1,5}>", reply.text)
            assert reply.token_ids[0] == tokenizer.token_to_id("<think>")


def test_a_constraint_needs_a_tokenizer(tiny_llama_folder):
    with InferenceEngine(tiny_llama_folder) as engine, pytest.raises(ModelError, match="tokenizer"):
        engine.complete([1], regex="a")


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "engine.close()",
        # One of the engine's own threads finds it to be garbage.
        "cycle = [engine, streams]; cycle.append(cycle); del engine, streams, cycle;"
        "sweeping.set(); assert collected.wait(60); "
        "[finder] = finders; assert finder != threading.get_ident()",
    ],
    ids=["exit", "close", "collect"],
)
def test_python_survives_an_engine_that_ends_under_a_constraint(gpt2_folder, ending):
    source = f"""
import gc, sys, threading, weakref, warpfuse, warpfuse.constraints
gc.disable()
sweeping, collected, finders = threading.Event(), threading.Event(), []
plain = warpfuse.constraints._Mask.__call__
def mask(*arguments):
    if sweeping.is_set():
        gc.collect()  # returns at once if another mask's thread is at it
    return plain(*arguments)
warpfuse.constraints._Mask.__call__ = mask
engine = warpfuse.InferenceEngine(sys.argv[1], precision="int8")
weakref.finalize(engine._engine, lambda: (finders.append(threading.get_ident()), collected.set()))
streams = [engine.stream("a", regex="[a-z ]{{5000}}", max_tokens=900) for _ in range(4)]
next(streams[0])
{ending}
"""
    run_python(source, gpt2_folder)
