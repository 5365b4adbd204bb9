"""What tools and schemas let a model write in each format of reply."""

from itertools import pairwise

import jsonschema
import pytest

from replies import (
    ASK,
    F_JSON,
    FINAL,
    FORMS,
    RICH,
    TOOLS,
    F,
    G,
    as_written,
    f,
    has_reasoning,
    parse,
    prompt_of,
    spellings,
    tool,
)
from scripted_chat import END, FAMILIES
from warpfuse import SamplingParams, ToolCall
from warpfuse.chat.grammar import masks_of


@pytest.fixture(params=FAMILIES)
def engine(format_engines, request):
    return format_engines[request.param]


def allows(engine, ids, answer=None, **options):
    """Whether the constraint lets the model write these tokens and stop."""
    prompt = prompt_of(engine, **options)
    rules = engine._chat_model.reply(prompt, SamplingParams(**answer or {})).rules
    ends = prompt.stop_tokens
    mask = masks_of(rules, engine._chat_model._constraints(tuple(rules.markers.surrogates), ends))()
    ids = engine.tokenize(ids) if isinstance(ids, str) else ids
    for before, token in pairwise([None, *ids, *engine.tokenize(END)]):
        if not (bits := mask(before)):
            return token == engine.tokenize(END)[0]
        if not bits[token // 8] >> token % 8 & 1:
            return False
    return True


def strictly(parameters):
    return [tool("f", parameters, strict=True), tool("g", strict=True)]


def test_a_constraint_allows_the_templates_own_syntax(engine):
    arguments = RICH.arguments | {"s": 'a "b"\n<c>'}
    calls = [ToolCall(name="f", arguments=arguments), G][
        : 1 if "<|call|>" in spellings(engine) else 2
    ]
    ids = as_written(engine, calls, "Hm." if has_reasoning(engine) else None)
    strict = strictly(TOOLS[0]["function"]["parameters"])
    assert allows(engine, ids, tools=strict)
    assert allows(engine, ids, tool_choice="required")
    assert allows(engine, ids, {"json_schema": {"type": "object"}}, tools=strict)
    assert parse(engine, ids, tools=strict)[2] == calls

    wrong = as_written(engine, f(x="one"))
    assert not allows(engine, wrong, tools=strict)
    assert allows(engine, wrong, tools=[TOOLS[0], strict[1]])
    assert not allows(engine, as_written(engine, [F]), tool_choice=tool("g"))
    assert not allows(engine, as_written(engine, [F, F]), tool_choice=tool("f"))


@pytest.mark.parametrize("name", FAMILIES)
def test_text_is_free_beside_strict_tools_and_bound_after_reasoning(format_engines, name):
    engine, thought = format_engines[name], FAMILIES[name].thought.replace("THOUGHT", "Hm {")
    start = thought + FINAL * (name == "harmony")
    strict, answer = strictly({}), {"json_schema": {"required": ["name"]}}
    for text in ("Hello <b>", '{"name": "Ada"}'):
        assert allows(engine, start + text, tools=strict)
        assert not allows(engine, start + text, tool_choice="required")
    for tools in (None, TOOLS):
        assert allows(engine, start + '{"name": "Ada"}', answer, tools=tools)
        assert not allows(engine, start + "Hello", answer, tools=tools)


def test_strict_tools_leave_room_for_reasoning_that_the_template_does_not_show(format_engines):
    engine, tools = format_engines["phi4"], strictly({"properties": {"x": {"const": 1}}})
    thought = "<think>functools[?</think>\n"
    assert allows(engine, f"{thought}functools[{F_JSON}]", tools=tools)
    assert not allows(engine, f"{thought}functools[{F_JSON.replace('1', '2')}]", tools=tools)


@pytest.mark.parametrize("form", [x for x in FORMS if x[3]], ids=lambda form: form[0])
def test_no_form_of_call_escapes_a_strict_schema(format_engines, form):
    engine, never = format_engines[form[0]], {"properties": {"z": {"const": 0}}, "required": ["z"]}
    tools = [tool(name, never, strict=True) for name in "fg"]
    reply = form[1].removesuffix("<|eom_id|>").removesuffix("<|call|>")
    assert not allows(engine, reply, tools=tools) or parse(engine, reply, tools=tools)[2] == []


def test_a_bare_string_cannot_end_before_its_least_length(format_engines):
    engine = format_engines["qwen_xml"]
    tools = strictly({"properties": {"s": {"type": "string", "minLength": 2}}})
    for value, is_allowed in [("<b>\n", True), ("a\n</parameter>\n<parameter=s>", False)]:
        assert allows(engine, as_written(engine, f(s=value)), tools=tools) == is_allowed


SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "ok": {"const": True}}}
SCHEMA = {
    "properties": {
        "a b": SHORT,
        "unit": {"enum": ["c", "f", "1"]},
        "count": {"type": "integer", "minimum": 3, "maximum": 20},
        "code": {"type": "string", "pattern": "^[a-c]{2}[0-9]$"},
        "day": {"type": "string", "format": "date"},
        "either": {"anyOf": [SHORT, {"enum": [1, 12]}, {"type": "null"}]},
        "maybe": SHORT | {"type": ["string", "null"]},
        "nodes": {"type": "array", "items": {"$ref": "#/$defs/node"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["count", "unit", "either"],
    "additionalProperties": False,
    "$defs": {"node": NODE | {"additionalProperties": False}},
}


def test_whatever_a_random_model_writes_under_force_is_a_valid_call(engine):
    reasoning = prompt_of(engine).rules.reasoning
    options = {"tools": [tool("f", SCHEMA)], "tool_choice": tool("f"), "n": 3, "seed": 0}
    if reasoning.is_expected:  # or it would never stop thinking
        options["logit_bias"] = {engine.tokenize(x)[0]: -20 for x in (reasoning.opening, "h")}
    for reply in engine.chat([ASK], max_tokens=1000, **options):
        assert (reply.text, reply.finish_reason, len(reply.tool_calls)) == ("", "tool_calls", 1)
        jsonschema.validate(reply.tool_calls[0].arguments, SCHEMA)


def test_a_schema_that_cannot_bind_is_refused_only_if_it_is_strict(engine):
    unique = {"properties": {"rows": {"type": "array", "uniqueItems": True}}}
    ids = as_written(engine, f(rows=[1]))
    assert allows(engine, ids, tools=[tool("f", unique)], tool_choice="required")
    with pytest.raises(ValueError, match=r"tools cannot be used.*uniqueItems"):
        engine.chat([ASK], tools=strictly(unique))
