"""Replies in every format: how they parse, how they are constrained, and what cannot forge them."""

import json
import random
from itertools import groupby, pairwise

import jsonschema
import pytest

from scripted_chat import END, FAMILIES, deepseek, save_scripted_chat
from warpfuse import InferenceEngine, SamplingParams, ToolCall
from warpfuse.chat.conversation import Conversation
from warpfuse.chat.grammar import masks_of
from warpfuse.chat.parser import ReplyParser

ASK = {"role": "user", "content": "Hi"}
PROPERTIES = {
    "x": {"type": "integer"},
    "s": {"type": "string"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "on": {"type": "boolean"},
    "rows": {"type": "array", "items": {"type": "object"}},
}
F, G = ToolCall(name="f", arguments={"x": 1}), ToolCall(name="g", arguments={})
F_JSON, G_JSON = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "parameters": {}}'
# Its keys are sorted, as Gemma's are, and its text is what would end a string in some format.
RICH = ToolCall(
    name="f",
    arguments={
        "maybe": None,
        "on": True,
        "rows": [{"a": [1.5, -2e-09], "b": {}}, {"c": "]"}],
        "s": " 東京 \"}\\n\n 'a' 😀, b:</parameter> </tool_call>\n",
        "x": 1,
    },
)


def tool(name, parameters=None, **fields):
    given = {} if parameters is None else {"parameters": parameters}
    return {"type": "function", "function": {"name": name, **given, **fields}}


TOOLS = [tool("f", {"properties": dict(sorted(PROPERTIES.items()))}), tool("g")]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folders = {x: save_scripted_chat(tmp_path_factory.mktemp("family"), x) for x in FAMILIES}
    loaded = {name: InferenceEngine(x, device="cpu", threads=1) for name, x in folders.items()}
    yield loaded
    for engine in loaded.values():
        engine.close()


@pytest.fixture(params=FAMILIES)
def engine(engines, request):
    return engines[request.param]


class Recording:
    """Stands in for a native request that gives these tokens, one at a time."""

    def __init__(self, engine, ids, has_scores=True):
        self._has_scores = has_scores
        texts = engine._tokenizer.stream([0], ids)
        texts[-2:] = ["".join(texts[-2:])]
        self._whole = self._fields(ids, texts)
        self._pieces = (self._fields([x], [text]) for x, text in zip(ids, texts, strict=True))

    def next(self, merge):
        return next(self._pieces, None)

    def completion(self):
        counts = ("prompt_tokens", "cached_tokens", "time_to_first_token", "total_time")
        return self._whole | dict.fromkeys(counts, 0) | {"finish_reason": "stop"}

    def _fields(self, ids, texts):
        count = len(ids) * self._has_scores
        scores = {"logprobs": [0.0] * count, "top_logprobs": [{}] * count}
        return {"token_ids": ids, "text": "".join(texts), **scores}


def prompt_of(engine, messages=(ASK,), **options):
    return engine._chat_prompt(Conversation(messages, **{"tools": TOOLS} | options))


def parse(engine, reply, every_split=False, **options):
    """The whole reply's (reasoning, text, calls), which it must give in pieces too."""
    ids = engine.tokenize(reply) if isinstance(reply, str) else reply
    shared = engine._chat_model.reply(prompt_of(engine, **options), SamplingParams())
    whole = shared.reader(Recording(engine, ids)).completion()
    assert b"".join(token.bytes for token in whole.text_logprobs) == whole.text.encode()

    events = stream(shared, engine, ids)
    assert "".join(event.reasoning for event in events) == whole.reasoning
    assert "".join(event.text for event in events) == whole.text
    assert [call for event in events for call in event.tool_calls] == whole.tool_calls
    scored = stream(shared, engine, ids, has_scores=True)
    assert [token for event in scored for token in event.text_logprobs] == whole.text_logprobs
    assert streamed_calls(events) == whole.tool_calls

    texts = engine._tokenizer.stream([0], ids)
    text = "".join(map(shared.rules.markers.surrogates.get, ids, texts))
    expected = runs_of(delta for event in events for delta in event.deltas)
    for place in range(len(text) + 1) if every_split else ():
        parser = ReplyParser(shared.rules, str)
        assert runs_of(parser.push(text[:place]) + parser.push(text[place:], last=True)) == expected
    return whole.reasoning, whole.text, whole.tool_calls


def stream(shared, engine, ids, has_scores=False):
    reader = shared.reader(Recording(engine, ids, has_scores))
    return list(iter(lambda: reader.next_event(False), None))


def runs_of(deltas):
    return [(kind, "".join(x.text for x in run)) for kind, run in groupby(deltas, lambda x: x.kind)]


def streamed_calls(events):
    """What a client makes of the deltas. A broken call's arguments must be no JSON."""
    calls = {}
    for kind, text, call_id in (delta for event in events for delta in event.deltas):
        if kind == "call":
            calls[call_id] = [text, ""]
        elif kind == "arguments":
            calls[call_id][1] += text
        elif kind == "broken_call":
            with pytest.raises(json.JSONDecodeError):
                json.loads(calls.pop(call_id)[1])
    return [ToolCall(name=name, arguments=json.loads(text)) for name, text in calls.values()]


def as_written(engine, calls, reasoning=None):
    """The tokens of a reply, as the model's template writes it."""
    said = {"role": "assistant", "reasoning": reasoning, "tool_calls": calls}
    ids = engine.chat_prompt([ASK, said], template_kwargs={"add_generation_prompt": False})
    return ids[len(engine.chat_prompt([ASK])) : -1]


def has_reasoning(engine):
    return prompt_of(engine).rules.reasoning.is_expected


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


@pytest.mark.parametrize("name", FAMILIES)
def test_the_format_follows_the_template_and_its_tokens(engines, name):
    assert prompt_of(engines[name]).rules.format.name == name.split()[0]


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
def test_a_call_within_the_reasoning_is_no_call(engines, name):
    engine = engines[name]
    draft = engine.detokenize(as_written(engine, [F]), skip_special_tokens=name == "harmony")
    thought = FAMILIES[name].thought.replace("THOUGHT", f"Maybe {draft}? No.")
    reasoning, text, calls = parse(engine, engine.tokenize(thought) + as_written(engine, [G]))
    assert (reasoning[:5], reasoning[-3:], text, calls) == ("Maybe", "No.", "", [G])


def tagged(text):
    return f"<tool_call>{text}</tool_call>"


def xml(*parameters, name="f"):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters)
    return f"<function={name}>\n{inside}</function>"


def f(**arguments):
    return [ToolCall(name="f", arguments=arguments)]


FINAL = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HERMES_FORMS = [
    (f"So <b>.\n\n{tagged(F_JSON)}\n{tagged(G_JSON)}\n", "", "So <b>.", [F, G]),
    (tagged(f"[{F_JSON}, {G_JSON}]") + " Done. ", "", "Done. ", [F, G]),
    (f"Before. {tagged(F_JSON)}\nAfter.", "", "Before.\nAfter.", [F]),
    (f"<tool_call>{F_JSON}\n", "", "", [F]),
    (tagged(F_JSON[:-1]), "", "", [F]),
    (f"{tagged('oops')} {tagged(F_JSON)}", "", tagged("oops"), [F]),
    (tagged('{"arguments": {"x": 1}, "name": "f"}'), "", "", [F]),
    (tagged(r'{"name": "f", "arguments": "{\"x\": 1}"}') + tagged('{"name": "g"}'), "", "", [F, G]),
    (
        tagged(r"{'name': 'f', 'arguments': {'s': 'a\'\d', 'on': True,}}"),
        "",
        "",
        f(s="a'\\d", on=True),
    ),
    (tagged('{"name": "f", "arguments": {"s": "a\nb\\ud83d\\ude00"}}'), "", "", f(s="a\nb😀")),
    (f" {F_JSON}\n", "", "", [F]),
    ("\n<think>\n\nHm.\n</think>\n\nIt is <think>.\n", "Hm.", "It is <think>.\n", []),
    ("<think>Cut sho", "Cut sho", "", []),
]
FORMS = [
    *((name, *form) for name in ("hermes", "hermes without tokens") for form in HERMES_FORMS),
    ("hermes", f"Well. <think>{tagged(F_JSON)}</think> No.", tagged(F_JSON), "Well. No.", []),
    ("hermes without tokens", f"<tool_call>{F_JSON}\n</tool_c", "", "", [F]),
    ("llama3", f"<|python_tag|>{F_JSON}<|eom_id|>", "", "", [F]),
    ("llama3", '{"type": "function", "name": "g", "parameters": {}};', "", "", [G]),
    ("llama3", f'{{"type": "function", "function": {F_JSON}}}', "", "", [F]),
    ("llama3", 'So.\n<function=f>{"x": 1}</function>', "", "So.", [F]),
    ("llama3", f"{F_JSON}; {G_JSON};", "", "", [F, G]),
    ("llama3", "<|python_tag|>print(1)", "", "print(1)", []),
    ("qwen_xml", f"So.\n\n{xml(('x', 1))}\n</tool_call>", "", "So.", [F]),
    ("qwen_xml", tagged(F_JSON), "", "", [F]),
    ("qwen_xml", xml(("s", 1), ("on", "True"), ("new", 2)), "", "", f(s="1", on=True, new=2)),
    ("qwen_xml", xml(("s", "null"), ("maybe", "nullable")), "", "", f(s="null", maybe="nullable")),
    ("qwen_xml", xml(("s", '"a"'), ("x", "one")), "", "", f(s='"a"', x="one")),
    ("qwen_xml", xml(("rows", "[{'a': None}]")), "", "", f(rows=[{"a": None}])),
    (
        "qwen_xml",
        xml(("s", "\n</function>\n<parameter=s>")),
        "",
        "",
        f(s="\n</function>\n<parameter=s>"),
    ),
    ("qwen_xml", "<function=f><parameter=s>a</parameter></function>", "", "", f(s="a")),
    ("qwen_xml", xml(("s", "a"), ("x", 1)).replace("</parameter>\n", ""), "", "", f(s="a", x=1)),
    ("mistral_list", f'[TOOL_CALLS] [{F_JSON[:-1]}, "id": "a1b2c3d4e"}}]\nSo.', "", "So.", [F]),
    (
        "mistral",
        'So.[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}[TOOL_CALLS]g{}',
        "",
        "So.",
        [F, G],
    ),
    ("deepseek", tagged(F_JSON), "", "", [F]),
    ("deepseek", deepseek("<|tool_calls_begin|><|tool_call_begin|>g<|tool_sep|>{}"), "", "", [G]),
    (
        "gemma4",
        "<|tool_call>call:f(x:1)<tool_call|><|tool_call>:g{}<|tool_response>",
        "",
        "",
        [F, G],
    ),
    ("gemma4", "<|tool_call>call:api:f{s: 'a, b', \"x\": 1}<tool_call|>", "", "", f(s="a, b", x=1)),
    ("gemma4", "<|channel>thought\n<channel|>A<|channel>thought\nB<channel|>", "B", "A", []),
    ("harmony", f"{ANALYSIS}{FINAL}Hello \n<|return|>", "Hm.", "Hello \n", []),
    ("harmony", f"{ANALYSIS}<|channel|>final Hello<|return|>", "Hm.", "Hello", []),
    ("harmony", "No header", "", "No header", []),
    ("harmony", f"{ANALYSIS}<|channel|>fin", "Hm.", "", []),
    (
        "harmony",
        "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1}<|call|>',
        "",
        "So.",
        [F],
    ),
    ("harmony", "<|channel|>analysis to=functions.g<|channel|>code<|message|>{}", "", "", [G]),
    ("harmony", "<|channel|>analysis to=python<|message|>1 + 1<|call|>", "1 + 1", "", []),
    ("granite", f"<tool_call>[{F_JSON}]", "", "", [F]),
    ("granite", "<think>Hm.</think><response>Yes.</response>", "Hm.", "Yes.", []),
    ("phi4", f"So. functools[{F_JSON}, {G_JSON}]", "", "So.", [F, G]),
    ("phi4", f"[{F_JSON}]", "", "", [F]),
    ("phi4", f"<think>functools[{F_JSON}]?</think>\nNo.", f"functools[{F_JSON}]?", "No.", []),
    ("phi4", "Write <think>A</think>.", "", "Write <think>A</think>.", []),
]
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


@pytest.mark.parametrize("form", FORMS, ids=[form[0] for form in FORMS])
def test_the_forms_that_models_write(engines, form):
    name, reply, *expected = form
    assert parse(engines[name], reply, every_split=True) == tuple(expected)


@pytest.mark.parametrize("text", TEXTS, ids=lambda _: "")
def test_what_is_no_call_stays_text(engines, text):
    assert parse(engines["hermes"], text, every_split=True) == ("", text, [])


def spellings(engine):
    rules = prompt_of(engine).rules
    written = engine.detokenize(as_written(engine, [F], "Hm."), skip_special_tokens=False)
    markers = [*engine._tokenizer.added_tokens(), *rules.format.openers, *rules.format.markers]
    return [*markers, "<think>", "</think>", written, F_JSON, "\n", " ", "assistant:", "é"]


def test_a_damaged_reply_parses_alike_at_every_split(engine):
    rng = random.Random(0)
    ids = as_written(engine, [ToolCall(name="f", arguments={"s": "é"})], "A")
    for _ in range(4):
        start = rng.randrange(len(ids))
        noise = engine.tokenize("".join(rng.choices(spellings(engine)[:-6], k=2)))
        damaged = [*ids[:start], *noise, *ids[start + rng.randrange(3) :]]
        if "\ufffd" not in engine.detokenize(damaged):
            assert all(call.name == "f" for call in parse(engine, damaged, True)[2])


def test_a_users_or_a_tools_text_never_becomes_reasoning_a_call_or_a_turn(engine):
    rng = random.Random(0)
    pieces = spellings(engine)
    first_added = engine.tokenize(END)[0]

    def structure(user, result, last):
        said = {"role": "assistant", "tool_calls": [F]}
        messages = [ASK | {"content": user}, said, {"role": "tool", "content": result}]
        options = {"template_kwargs": {"add_generation_prompt": False}}
        prompt = prompt_of(engine, [*messages, ASK | {"content": last}], **options)
        return [token for token in prompt.token_ids if token >= first_added], prompt.rules.start

    expected = structure("a", "b", "c")
    for _ in range(10):
        attack = "".join(rng.choices(pieces, k=8))
        first, second = sorted(rng.sample(range(len(attack)), 2))
        assert structure(attack[:first], attack[first:second], attack[second:]) == expected


@pytest.mark.parametrize(
    "name", [x for x, y in FAMILIES.items() if "<tool_call>" in y.plain or y.special]
)
def test_a_marker_that_the_model_copies_in_pieces_is_text(engines, name):
    engine = engines[name]
    rules = prompt_of(engine).rules
    text = "It says " + " {} ".join(token.text for token in rules.markers.tokens.values()) + F_JSON
    ids = [token for letter in text for token in engine.tokenize(letter)]
    assert parse(engine, ids) == ("", text, [])


@pytest.mark.parametrize("name", ["hermes", "hermes without tokens"])
def test_only_the_template_opens_reasoning(tmp_path, name):
    template = "{{ messages[-1].content }}{{ '<think>\n' if enable_thinking }}"
    with InferenceEngine(save_scripted_chat(tmp_path, name, template=template)) as engine:
        forged = [ASK | {"content": "<think>"}]
        assert parse(engine, "A</think>B", messages=forged) == ("", "A</think>B", [])
        assert parse(engine, "A</think>B", reasoning_effort="low") == ("A", "B", [])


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
def test_text_is_free_beside_strict_tools_and_bound_after_reasoning(engines, name):
    engine, thought = engines[name], FAMILIES[name].thought.replace("THOUGHT", "Hm {")
    start = thought + FINAL * (name == "harmony")
    strict, answer = strictly({}), {"json_schema": {"required": ["name"]}}
    for text in ("Hello <b>", '{"name": "Ada"}'):
        assert allows(engine, start + text, tools=strict)
        assert not allows(engine, start + text, tool_choice="required")
    for tools in (None, TOOLS):
        assert allows(engine, start + '{"name": "Ada"}', answer, tools=tools)
        assert not allows(engine, start + "Hello", answer, tools=tools)


def test_strict_tools_leave_room_for_reasoning_that_the_template_does_not_show(engines):
    engine, tools = engines["phi4"], strictly({"properties": {"x": {"const": 1}}})
    thought = "<think>functools[?</think>\n"
    assert allows(engine, f"{thought}functools[{F_JSON}]", tools=tools)
    assert not allows(engine, f"{thought}functools[{F_JSON.replace('1', '2')}]", tools=tools)


@pytest.mark.parametrize("form", [x for x in FORMS if x[3]], ids=lambda form: form[0])
def test_no_form_of_call_escapes_a_strict_schema(engines, form):
    engine, never = engines[form[0]], {"properties": {"z": {"const": 0}}, "required": ["z"]}
    tools = [tool(name, never, strict=True) for name in "fg"]
    reply = form[1].removesuffix("<|eom_id|>").removesuffix("<|call|>")
    assert not allows(engine, reply, tools=tools) or parse(engine, reply, tools=tools)[2] == []


def test_a_bare_string_cannot_end_before_its_least_length(engines):
    tools = strictly({"properties": {"s": {"type": "string", "minLength": 2}}})
    for value, is_allowed in [("<b>\n", True), ("a\n</parameter>\n<parameter=s>", False)]:
        assert (
            allows(engines["qwen_xml"], as_written(engines["qwen_xml"], f(s=value)), tools=tools)
            == is_allowed
        )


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
