"""How a reply in each format parses, whole and in pieces."""

import random

import pytest

from replies import (
    F_JSON,
    FORMS,
    G_JSON,
    RICH,
    F,
    G,
    Recording,
    as_written,
    has_reasoning,
    parse,
    prompt_of,
    spellings,
    stream,
    tagged,
    tool,
)
from scripted_chat import FAMILIES
from warpfuse import SamplingParams, ToolCall

TEXTS = [
    " \n",
    "a < b <tool_ functools[0] <function=",
    '<tool_call>{"name": "f", "argu',
    tagged('{"name": "f", "arguments": 3}') + " ",
    tagged('{"name": "f", "arguments": {"x": NaN}}'),
    tagged('{"name": "f", "arguments": {"x": 1e999}}'),
    tagged('{"name": "f", "arguments": {"s": "\\ud800"}}'),
    tagged('{"name": "f", "arguments": {"x": ' + "[" * 102 + "]" * 102 + "}}"),
    '{"name": "Ada", "parameters": {}}',
    '{"name": "f", "description": "F", "parameters": {}}',
    f"{G_JSON} is how you would call it",
    f"Like this: {G_JSON}",
    f"[{F_JSON}, {G_JSON}] is how you would call both",
]


@pytest.fixture(params=FAMILIES)
def engine(format_engines, request):
    return format_engines[request.param]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_format_follows_the_template_and_its_tokens(format_engines, name):
    assert prompt_of(format_engines[name]).rules.format.name == name.split()[0]


def test_a_reply_sent_back_through_the_template_parses_the_same(engine):
    thought = "Hm,\nso." if has_reasoning(engine) else None
    ids = as_written(engine, [RICH, G], thought)
    reasoning, text, calls = parse(engine, ids, every_split=True)
    assert (reasoning, text, calls) == (thought or "", "", [RICH, G])
    assert as_written(engine, calls, reasoning) == ids


def test_arguments_stream_as_they_are_written(engine):
    ids = as_written(engine, [ToolCall(name="f", arguments={"s": "abc" * 9})])
    shared = engine._chat_model.reply(prompt_of(engine), SamplingParams())
    events = [
        x for x in stream(shared, engine, ids) if engine.detokenize(x.token_ids) in ("a", "b", "c")
    ]
    pieces = [delta.text for x in events for delta in x.deltas if delta.kind == "arguments"]
    assert "".join(pieces).endswith("abc" * 9)


def test_a_reply_cut_short_anywhere_has_the_whole_call_or_none(engine):
    call = ToolCall(name="f", arguments={"s": "abcd", "x": 12})
    ids = as_written(engine, [call])
    shared = engine._chat_model.reply(prompt_of(engine), SamplingParams())
    for size in range(1, len(ids)):
        whole = shared.reader(Recording(engine, ids[:size])).completion()
        assert whole.tool_calls in ([], [call])
        assert whole.tool_calls or "ab" in whole.text or "ab" not in engine.detokenize(ids[:size])
    assert parse(engine, ids[: ids.index(*engine.tokenize("2"))])[2] == []


def test_a_call_to_a_tool_that_was_not_offered_is_text(engine):
    wipe = ToolCall(name="wipe", arguments={"disk": 0})
    _, text, calls = parse(engine, as_written(engine, [wipe]))
    assert ("wipe" in text, "disk" in text, calls) == (True, True, [])
    only_g = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("g")]}}
    for choice in ("none", only_g):
        assert parse(engine, as_written(engine, [F]), tool_choice=choice)[2] == []


def test_without_parallel_calls_there_is_one(engine):
    assert parse(engine, as_written(engine, [F, G]), parallel_tool_calls=False) == ("", "", [F])


@pytest.mark.parametrize("name", [x for x, family in FAMILIES.items() if family.thought])
def test_a_call_within_the_reasoning_is_no_call(format_engines, name):
    engine = format_engines[name]
    draft = engine.detokenize(as_written(engine, [F]), skip_special_tokens=name == "harmony")
    thought = FAMILIES[name].thought.replace("THOUGHT", f"Maybe {draft}? No.")
    reasoning, text, calls = parse(engine, engine.tokenize(thought) + as_written(engine, [G]))
    assert (reasoning[:5], reasoning[-3:], text, calls) == ("Maybe", "No.", "", [G])


@pytest.mark.parametrize("form", FORMS, ids=[form[0] for form in FORMS])
def test_the_forms_that_models_write(format_engines, form):
    name, reply, *expected = form
    assert parse(format_engines[name], reply, every_split=True) == tuple(expected)


@pytest.mark.parametrize("text", TEXTS, ids=lambda _: "")
def test_what_is_no_call_stays_text(format_engines, text):
    assert parse(format_engines["hermes"], text, every_split=True) == ("", text, [])


def test_a_damaged_reply_parses_alike_at_every_split(engine):
    rng = random.Random(0)
    ids = as_written(engine, [ToolCall(name="f", arguments={"s": "é"})], "A")
    for _ in range(4):
        start = rng.randrange(len(ids))
        noise = engine.tokenize("".join(rng.choices(spellings(engine)[:-6], k=2)))
        damaged = [*ids[:start], *noise, *ids[start + rng.randrange(3) :]]
        if "\ufffd" not in engine.detokenize(damaged):
            assert all(call.name == "f" for call in parse(engine, damaged, True)[2])
