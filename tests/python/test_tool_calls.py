"""The parser of tool calls, alone and behind `chat`."""

import asyncio
import random
from itertools import pairwise

import pytest

from scripted_model import save_scripted_model
from warpfuse import InferenceEngine, ToolCall
from warpfuse.chat.tool_calls import ToolCallParser

TOOLS = [{"type": "function", "function": {"name": "f"}}, {"name": "g"}]
F, G = ToolCall(name="f", arguments={"x": 1}), ToolCall(name="g", arguments={})
F_JSON, G_JSON = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "parameters": {}}'
TAG_INSIDE = ToolCall(name="f", arguments={"x": '"</tool_call> <tool_call>\\'})

CALLS = [
    (f"<tool_call>\n{F_JSON}\n</tool_call>", "", [F]),
    (
        f"So <b>.\n\n<tool_call>{F_JSON}</tool_call>\n<tool_call>{G_JSON}</tool_call>\n",
        "So <b>.",
        [F, G],
    ),
    (f"<tool_call>[{F_JSON}, {G_JSON}]</tool_call> Done. ", "Done. ", [F, G]),
    (f"Before. <tool_call>{F_JSON}</tool_call>\nAfter.", "Before.\nAfter.", [F]),
    (f"<tool_call>{F_JSON}\n", "", [F]),
    (
        f"<tool_call>oops</tool_call> <tool_call>{F_JSON}</tool_call>",
        "<tool_call>oops</tool_call>",
        [F],
    ),
    (
        r'<tool_call>{"name": "f", "arguments": {"x": "\"</tool_call> <tool_call>\\"}}</tool_call>',
        "",
        [TAG_INSIDE],
    ),
    (f" {G_JSON}\n", "", [G]),
    (f"{F_JSON}; {G_JSON}", "", [F, G]),
    ('{"type": "function", "name": "g", "parameters": {}}', "", [G]),
]
TEXTS = [
    "",
    " \n",
    "a < b <tool_",
    '<tool_call>{"name": "f", "argu',
    '<tool_call>{"name": "f", "arguments": 3}</tool_call> ',
    '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
    "<tool_call></tool_call>",
    "<tool_call>" + "[" * 3000 + "</tool_call>",
    '{"name": "Ada", "parameters": {}}',
    f"{G_JSON} is how you would call it",
    f"Like this: {G_JSON}",
]


@pytest.mark.parametrize(
    ("reply", "text", "calls"), CALLS + [(x, x, []) for x in TEXTS], ids=lambda _: ""
)
def test_a_reply_parses_alike_however_it_is_cut(reply, text, calls):
    rng = random.Random(0)
    places = range(1, len(reply))
    some = [sorted(rng.sample(places, min(3, len(places)))) for _ in range(30)]
    for cuts in [[], places, *some]:
        parser = ToolCallParser(TOOLS)
        parts = [parser.push(reply[a:b]) for a, b in pairwise([0, *cuts, len(reply)])]
        parts.append(parser.push("", last=True))
        assert "".join(piece for piece, _ in parts) == text
        assert [call for _, found in parts for call in found] == calls
    assert ToolCallParser(TOOLS).push(reply, last=True) == (text, calls)


def test_text_and_calls_come_out_as_soon_as_they_are_certain():
    parser = ToolCallParser(TOOLS)
    assert parser.push("Hello <tool") == ("Hello", [])
    assert parser.push("s> <tool_call>" + F_JSON) == (" <tools>", [])
    assert parser.push("</tool_call>") == ("", [F])


@pytest.mark.parametrize("case", [1, 8])
def test_chat_and_its_streams_agree(tmp_path, gpt2_folder, case):
    reply, text, calls = CALLS[case]
    messages = [{"role": "user", "content": "Go"}]

    async def read(engine):
        return [event async for event in engine.achat_stream(messages, tools=TOOLS).events()]

    with InferenceEngine(save_scripted_model(tmp_path, gpt2_folder, reply)) as engine:
        whole = engine.chat(messages, tools=TOOLS)
        assert (whole.text, whole.tool_calls, whole.finish_reason) == (text, calls, "tool_calls")
        streamed = list(engine.chat_stream(messages, tools=TOOLS).events(merge=True))
        for events in (streamed, asyncio.run(read(engine))):
            assert "".join(event.text for event in events) == text
            assert [call for event in events for call in event.tool_calls] == calls

        assert engine.chat(messages).text == reply
        cut = engine.chat(messages, tools=TOOLS, max_tokens=14)
        assert (cut.tool_calls, cut.finish_reason) == ([], "length")
        assert cut.text == engine.chat(messages, max_tokens=14).text
