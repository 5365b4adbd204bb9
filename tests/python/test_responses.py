"""/v1/responses, with OpenAI's client and against its types."""

import json
import re

import openai
import pytest

from scripted_agent import ANSWER, PLACE, REPORT, RESULT, THOUGHT, WEATHER_SCHEMA, Report
from servers import MODEL, STREAMED_AND_WHOLE, checked, expect_error

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER_SCHEMA, "strict": True}]
ITEM = (
    r"output_item.added "
    r"(content_part.added (\w+_text.delta )+\w+_text.done content_part.done "
    r"|(function_call_arguments.delta )*function_call_arguments.done )"
    r"output_item.done "
)


@pytest.fixture(scope="module")
def client(agent_server):
    return agent_server.client()


def respond(client, stream, given, **options):
    """A stream's events must be in order, and add up to its last."""
    reply = client.responses.create(model=MODEL, input=given, stream=stream, **options)
    if not stream:
        return checked(reply)
    events = list(map(checked, reply))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = " ".join(event.type.removeprefix("response.") for event in events)
    assert re.fullmatch(f"created in_progress ({ITEM})*(completed|incomplete)", kinds)
    done = [event for event in events if event.type == "response.output_item.done"]
    for index, (event, item) in enumerate((event, event.item) for event in done):
        own = [x for x in events if x.type.endswith(".delta") and x.item_id == item.id]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(x.delta for x in own) == text
        assert {x.output_index for x in (event, *own)} == {index}
    broken = ("function_call", "incomplete")
    kept = [x.item for x in done if (x.item.type, x.item.status) != broken]
    assert kept == events[-1].response.output
    return events[-1].response


@STREAMED_AND_WHOLE
def test_a_tool_loop(client, stream):
    first = respond(client, stream, "Go", tools=TOOLS)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == (THOUGHT, "I will look.")
    assert (call.name, json.loads(call.arguments), first.status) == ("weather", PLACE, "completed")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    history = [{"role": "user", "content": "Go"}, *first.output, result]
    assert respond(client, stream, history, tools=TOOLS).output_text == ANSWER


def test_a_structured_answer(client):
    options = {"model": MODEL, "input": "A report", "text_format": Report}
    with client.responses.stream(**options) as events:
        streamed = events.get_final_response()
    for reply in (streamed, checked(client.responses.parse(**options))):
        assert reply.output_parsed == Report(**REPORT)


@STREAMED_AND_WHOLE
def test_usage_is_that_of_chat_completions(client, stream):
    messages = [{"role": "user", "content": "Hi"}]
    client.chat.completions.create(model=MODEL, messages=messages)
    chat = client.chat.completions.create(model=MODEL, messages=messages).usage
    usage = respond(client, stream, messages).usage
    assert (usage.input_tokens, usage.total_tokens) == (chat.prompt_tokens, chat.total_tokens)
    assert usage.input_tokens_details.cached_tokens == chat.prompt_tokens_details.cached_tokens > 0
    reasoning_tokens = chat.completion_tokens_details.reasoning_tokens
    assert usage.output_tokens_details.reasoning_tokens == reasoning_tokens > 0


@STREAMED_AND_WHOLE
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 2),
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": "none"}, 0),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS}}, 2),
        ({"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}, 1),
    ],
)
def test_the_choice_of_tools(client, stream, options, count):
    output = respond(client, stream, "twice", tools=TOOLS, **options).output
    assert len({item.call_id for item in output if item.type == "function_call"}) == count


@STREAMED_AND_WHOLE
def test_a_call_that_is_cut_short_is_no_call(client, stream):
    size = respond(client, False, "Go", tools=TOOLS).usage.output_tokens
    reply = respond(client, stream, "Go", tools=TOOLS, max_output_tokens=size - 5)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert {item.type for item in reply.output} == {"reasoning", "message"}
    assert reply.output[-1].status == "incomplete"
    assert "weather" in reply.output_text


def message(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("body", "param", "phrase"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"previous_response_id": "r", "input": None}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "stores nothing"),
        ({"background": True}, "background", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "not supported"),
        ({"input": []}, "input", "is empty"),
        ({"input": [{"role": "user"}]}, "input[0].content", "is required"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "is required"),
        ({"input": [{"type": "shell_call"}]}, "input[0].type", "not supported"),
        (message({"type": "input_image"}), "input[0].content[0].type", "only text"),
        (message({"type": "input_file"}), "input[0].content[0].type", "only text"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "is required"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_field(agent_server, body, param, phrase):
    reply = agent_server.post("responses", json={"input": "Hi"} | body)
    assert expect_error(reply, 400, phrase)["param"] == param


def test_a_fault_in_mid_stream_raises_in_the_client_and_fails_the_response(agent_server, client):
    with pytest.raises(openai.APIError, match="bans every token"):
        respond(client, True, "Hi", extra_body=agent_server.dead_end())
    body = {"input": "Hi", "stream": True} | agent_server.dead_end()
    last = json.loads(agent_server.post("responses", json=body).text.rpartition("data: ")[2])
    assert openai.types.responses.ResponseFailedEvent.model_validate(last).response.error
