"""Reasoning, tools and other servers' fields in /v1/chat/completions, with OpenAI's client."""

import json

import openai
import pydantic
import pytest

from scripted_agent import ANSWER, PLACE, REPORT, RESULT, THOUGHT, Report
from servers import MODEL, STREAMED_AND_WHOLE, checked, expect_error


class Weather(pydantic.BaseModel):
    city: str


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]  # strict, as the agents' are


@pytest.fixture(scope="module")
def client(agent_server):
    return agent_server.client()


def ask(client, stream, *messages, **options):
    messages = [{"role": "user", "content": x} if isinstance(x, str) else x for x in messages]
    if not stream:
        return client.chat.completions.parse(model=MODEL, messages=messages, **options)
    options["stream_options"] = {"include_usage": True}
    with client.chat.completions.stream(model=MODEL, messages=messages, **options) as events:
        for event in events:
            if event.type == "chunk":
                checked(event.chunk)
        return events.get_final_completion()


@STREAMED_AND_WHOLE
def test_a_tool_loop(client, stream):
    reply = ask(client, stream, "Go", tools=TOOLS)
    [choice] = reply.choices
    said = choice.message
    assert (said.reasoning_content, said.reasoning) == (THOUGHT, THOUGHT)
    assert (said.content, choice.finish_reason) == ("I will look.", "tool_calls")
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 10
    [call] = said.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", PLACE)

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    [choice] = ask(client, stream, "Go", said.model_dump(), result, tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")


@STREAMED_AND_WHOLE
def test_a_structured_answer_follows_the_reasoning(client, stream):
    said = ask(client, stream, "A report", response_format=Report).choices[0].message
    assert (said.reasoning, said.parsed) == (THOUGHT, Report(**REPORT))


@STREAMED_AND_WHOLE
@pytest.mark.parametrize(("parallel", "cities"), [(True, ["Köln", "Bonn"]), (False, ["Köln"])])
def test_each_choice_has_its_own_calls(client, stream, parallel, cities):
    reply = ask(client, stream, "twice", tools=TOOLS, parallel_tool_calls=parallel, n=2)
    for choice in reply.choices:
        assert [x.function.parsed_arguments.city for x in choice.message.tool_calls] == cities
    ids = {call.id for choice in reply.choices for call in choice.message.tool_calls}
    assert len(ids) == 2 * len(cities)


def test_streamed_choices_first_appear_in_their_order(client):
    messages = [{"role": "user", "content": "Hi"}]
    chunks = client.chat.completions.create(model=MODEL, messages=messages, n=16, stream=True)
    assert [x.choices[0].index for x in chunks if x.choices[0].delta.role] == list(range(16))


def test_a_format_leaves_the_tools_callable_and_allowed_tools_narrows_them(client):
    [choice] = ask(client, False, "twice", tools=TOOLS, response_format=Report).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["weather"] * 2

    function = {"name": "clock", "parameters": {"type": "object", "additionalProperties": False}}
    clock = {"type": "function", "function": function | {"strict": True}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [clock]}}
    reply = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Go"}],
        tools=[*TOOLS, clock],
        tool_choice=allowed,
        max_tokens=60,
        seed=0,
    )
    assert "weather" not in [x.function.name for x in reply.choices[0].message.tool_calls or ()]


@STREAMED_AND_WHOLE
@pytest.mark.parametrize(("stop", "text"), [("sunny", "It is "), ("ny in K", "It is sun")])
def test_logprobs_join_to_the_text_before_a_stop_string(client, stream, stop, text):
    [choice] = ask(client, stream, "Hi", stop=stop, logprobs=True).choices
    assert choice.message.content == text
    assert "".join(entry.token for entry in choice.logprobs.content) == text

    reply = client.completions.create(
        model=MODEL, prompt="~", stop=stop, logprobs=1, max_tokens=-1, stream=stream
    )
    parts = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    tokens = [token for part in parts for token in part.logprobs.tokens]
    assert "".join(tokens) == "".join(part.text for part in parts)
    assert "".join(tokens).endswith(f"\n{text}")


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"max_tokens": -1, "verbosity": "low", "reasoning_effort": "high"}, [ANSWER]),
        ({"guided_regex": "[xy]z"}, ["xz", "yz"]),
        ({"guided_choice": ["a.b (c)", "d|e"]}, ["a.b (c)", "d|e"]),
        ({"structured_outputs": {"choice": ["+1"]}}, ["+1"]),
        ({"guided_json": {"const": 7}}, ["7"]),
        ({"guided_json": '{"const": 7}'}, ["7"]),
        ({"structured_outputs": {"json": {"const": 7}}}, ["7"]),
        ({"json_schema": {"const": 7}}, ["7"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_other_servers_fields_work(client, fields, texts):
    said = ask(client, False, "Hi", extra_body=fields, temperature=0).choices[0].message
    assert said.content.strip() in texts


def test_min_tokens_and_stop_token_ids_work(agent_server, client):
    [token] = agent_server.post("/tokenize", json={"prompt": " sunny"}).json()["tokens"]
    [choice] = ask(client, False, "Hi", extra_body={"stop_token_ids": [token]}).choices
    assert (choice.message.content, choice.finish_reason) == ("It is", "stop")

    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "seed": 0}
    counts = [
        agent_server.post("chat/completions", json=body | fields).json()["usage"][
            "completion_tokens"
        ]
        for fields in ({}, {"min_tokens": 30})
    ]
    assert counts[0] < counts[1] == 30


def test_two_constraints_are_refused(agent_server):
    body = {"prompt": "a", "regex": "a", "guided_json": {}}
    expect_error(agent_server.post("completions", json=body), 400, "give one")
