"""/v1/messages, with Anthropic's client and against its types."""

import re

import anthropic
import pytest

from scripted_agent import ANSWER, PLACE, REPORT, RESULT, THOUGHT, WEATHER_SCHEMA, Report
from servers import MODEL, STREAMED_AND_WHOLE, checked

TOOLS = [{"name": "weather", "input_schema": WEATHER_SCHEMA}]
HI = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def client(agent_server):
    return anthropic.Anthropic(base_url=agent_server.url, api_key="none", max_retries=0)


def ask(client, stream, *messages, **options):
    messages = [{"role": "user", "content": x} if isinstance(x, str) else x for x in messages]
    options = {"model": MODEL, "messages": messages, "max_tokens": 1000} | options
    if not stream:
        return checked(client.messages.parse(**options))
    with client.messages.stream(**options) as events:
        return checked(events.get_final_message())


@STREAMED_AND_WHOLE
def test_a_tool_loop(client, stream):
    first = ask(client, stream, "Go", tools=TOOLS, thinking={"type": "adaptive"})
    thought, text, call = first.content
    assert (thought.thinking, text.text) == (THOUGHT, "I will look.")
    assert thought.signature
    assert (call.name, call.input, first.stop_reason) == ("weather", PLACE, "tool_use")

    said = {"role": "assistant", "content": first.content}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask(client, stream, "Go", said, {"role": "user", "content": [result]}, tools=TOOLS)
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")


@STREAMED_AND_WHOLE
def test_a_structured_answer(client, stream):
    assert ask(client, stream, "A report", output_format=Report).parsed_output == Report(**REPORT)


def test_events_come_in_anthropics_order(client):
    messages = [{"role": "user", "content": "twice"}]
    options = {"model": MODEL, "messages": messages, "tools": TOOLS, "max_tokens": 1000}
    events = list(map(checked, client.messages.create(**options, stream=True)))
    kinds = " ".join(f"{event.type}{getattr(event, 'index', '')}" for event in events)
    blocks = (
        f"content_block_start{i} (content_block_delta{i} )+content_block_stop{i}" for i in "012"
    )
    assert re.fullmatch(f"message_start {' '.join(blocks)} message_delta message_stop", kinds)


@STREAMED_AND_WHOLE
def test_usage_leaves_the_cached_tokens_out_of_the_input(agent_server, client, stream):
    chat = agent_server.client().chat.completions.create(model=MODEL, messages=HI).usage
    usage = ask(client, stream, *HI).usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == chat.prompt_tokens
    assert usage.output_tokens == chat.completion_tokens
    assert client.messages.count_tokens(model=MODEL, messages=HI).input_tokens == chat.prompt_tokens


@STREAMED_AND_WHOLE
def test_the_reasons_for_stopping(client, stream):
    stopped = ask(client, stream, "Hi", stop_sequences=["never", " in"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " in")
    assert stopped.content[-1].text == "It is sunny"
    cut = ask(client, stream, "Hi", max_tokens=4)
    assert (cut.stop_reason, [block.type for block in cut.content]) == ("max_tokens", ["thinking"])


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"type": "any"}, 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1),
        ({"type": "tool", "name": "weather", "disable_parallel_tool_use": True}, 1),
        ({"type": "none"}, 0),
    ],
)
def test_the_choice_of_tools(client, choice, count):
    content = ask(client, False, "twice", tools=TOOLS, tool_choice=choice).content
    assert len({block.id for block in content if block.type == "tool_use"}) == count


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ({"messages": []}, "messages is empty"),
        (user(IMAGE), "messages[0].content[0].type is 'image', which is not supported"),
        (user({"type": "document"}), "only text"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "only text"),
        (user({"type": "tool_result"}), "tool_use_id is required"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"n": 2}, "n must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("route", ["messages", "messages/count_tokens"])
def test_a_bad_request_is_a_400_in_anthropics_shape(agent_server, route, body, phrase):
    reply = agent_server.post(route, json={"messages": HI} | body)
    error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    assert phrase in error.message


def test_other_mistakes_have_anthropics_types(agent_server, client):
    for call in (lambda: ask(client, False, "Hi", model="other"), client.messages.batches.list):
        with pytest.raises(anthropic.NotFoundError) as caught:
            call()
        assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.APIStatusError, match="bans every token"):
        ask(client, True, "Hi", extra_body=agent_server.dead_end())
