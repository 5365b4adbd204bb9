"""Replies in every format, and how the tests write and parse them."""

import json
from itertools import groupby

import pytest

from scripted_chat import deepseek
from warpfuse import SamplingParams, ToolCall
from warpfuse.chat.conversation import Conversation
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


def spellings(engine):
    rules = prompt_of(engine).rules
    written = engine.detokenize(as_written(engine, [F], "Hm."), skip_special_tokens=False)
    markers = [*engine._tokenizer.added_tokens(), *rules.format.openers, *rules.format.markers]
    return [*markers, "<think>", "</think>", written, F_JSON, "\n", " ", "assistant:", "é"]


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
