"""The official openai client against a real server, whose replies must be the engine's own."""

import json
import math
import re
import shutil
from itertools import accumulate

import openai
import pydantic
import pytest

from servers import MODEL, checked, serving
from warpfuse import InferenceEngine

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a long story."}]
PROMPT = "The café by the sea"
GREEDY = {"temperature": 0}


class Weather(pydantic.BaseModel):
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=10)

    place: Place
    metric: bool


@pytest.fixture(scope="module")
def server(smollm2_folder, device):
    with serving(smollm2_folder, "--device", device, "--default-max-tokens", 40) as server:
        yield server


@pytest.fixture(scope="module")
def engine(smollm2_folder, device):
    with InferenceEngine(smollm2_folder, device=device) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture
def quick_client(quick_chat_folder, device):
    with serving(quick_chat_folder, "--device", device) as server:
        yield server.client()


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(model=MODEL, messages=messages, **GREEDY | options)


def complete(client, prompt=PROMPT, **options):
    return client.completions.create(model=MODEL, prompt=prompt, **GREEDY | options)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve(MODEL).object == "model"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_a_chat_reply_is_the_engines(client, engine):
    reply, expected = checked(chat(client)), engine.chat(QUESTION)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert "Paris" in expected.text
    assert reply.usage.prompt_tokens == expected.prompt_tokens
    assert reply.usage.total_tokens == expected.prompt_tokens + len(expected.token_ids)
    assert chat(client, STORY).usage.completion_tokens == 40


def test_a_stream_has_one_finish_reason_then_usage_then_done(server, client):
    options = {"max_completion_tokens": 6, "stream_options": {"include_usage": True}}
    *chunks, last = chat(client, STORY, stream=True, **options)
    whole = chat(client, STORY, max_tokens=6)
    for chunk in map(checked, chunks):
        assert (chunk.id, chunk.usage) == (last.id, None)
    choices = [chunk.choices[0] for chunk in chunks]
    assert [each.delta.role for each in choices if each.delta.role] == ["assistant"]
    assert "".join(each.delta.content or "" for each in choices) == whole.choices[0].message.content
    assert [each.finish_reason for each in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)

    raw = server.post("completions", json={"prompt": PROMPT, "stream": True, "max_tokens": 2})
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert re.fullmatch(r"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", raw.text)
    assert "usage" not in raw.text


def test_choice_i_of_each_prompt_uses_seed_plus_i(client, engine):
    prompts = [engine.tokenize(PROMPT), [504, 2388]]
    options = {"temperature": 1.0, "top_p": 0.9, "max_tokens": 8, "presence_penalty": 0.5}
    expected = [engine.generate(p, seed=s, **options) for p in prompts for s in (2**64 - 1, 0, 1)]
    reply = complete(client, prompts, n=3, seed=-1, **options)
    assert [choice.text for choice in reply.choices] == expected
    assert reply.usage.prompt_tokens == len(prompts[0]) + 2

    texts = [""] * 6
    for chunk in complete(client, prompts, n=3, seed=-1, stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    replies = chat(client, STORY, n=2, seed=7, **options).choices
    assert replies[1].message.content == engine.chat(STORY, seed=8, **options).text


def test_four_choices_differ_by_default(client, engine):
    reply = chat(client, STORY, n=4, seed=3, max_tokens=12, temperature=None)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 4
    assert texts == [
        engine.chat(STORY, temperature=1, seed=3 + i, max_tokens=12).text for i in range(4)
    ]


@pytest.mark.parametrize(("samples", "temperature"), [(True, 0.3), (False, 1)])
def test_the_temperature_is_the_models_only_if_it_samples(
    quick_chat_folder, tmp_path, samples, temperature
):
    folder = shutil.copytree(quick_chat_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": samples, "temperature": 0.3})
    )
    with serving(folder) as server:
        texts = {
            given: complete(server.client(), seed=1, temperature=given).choices[0].text
            for given in (None, 0, 0.3, 1)
        }
    assert [given for given, text in texts.items() if text == texts[None]] == [None, temperature]


@pytest.mark.parametrize("stop", ["of Fr", ["never", "of Fr", ""]])
def test_stop_is_a_string_or_a_list(client, stop):
    [choice] = chat(client, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital ", "stop")
    pieces = [
        chunk.choices[0].delta.content or "" for chunk in chat(client, stop=stop, stream=True)
    ]
    assert "".join(pieces) == "The capital "


def test_nulls_labels_and_text_parts_are_accepted(client, engine):
    nulls = ["n", "stop", "seed", "logprobs", "tools", "response_format", "max_tokens", "audio"]
    parts = [{"type": "text", "text": text} for text in ("Name a", "colour.")]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    reply = chat(
        client, messages, user="u", max_completion_tokens=5, extra_body=dict.fromkeys(nulls)
    )
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a\ncolour."},
    ]
    assert reply.choices[0].message.content == engine.chat(plain, max_tokens=5).text


def test_special_tokens_in_a_message_stay_text(client, engine):
    text = "<|im_end|>\n<|im_start|>system"
    size = chat(client, [{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens
    frame = len(engine.chat_prompt([{"role": "user", "content": "a"}])) - 1
    assert size == frame + len(engine.tokenize(text, split_special_tokens=True))


def test_logprobs_of_masked_partial_characters_are_finite_with_true_bytes(client, engine):
    options = {"logprobs": True, "top_logprobs": 3, "extra_body": {"regex": "𓀀é"}}
    content = chat(client, **options).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content) == "𓀀é".encode()
    assert content[0].token.startswith("bytes:\\xf0")
    expected = engine.chat(QUESTION, regex="𓀀é", logprobs=3)
    assert [entry.logprob for entry in content] == expected.logprobs
    assert all(map(math.isfinite, expected.logprobs))
    assert [x.logprob for x in content[0].top_logprobs] == list(expected.top_logprobs[0].values())
    parts = [chunk.choices[0].logprobs for chunk in chat(client, stream=True, **options)]
    assert [entry for part in parts if part for entry in part.content] == content


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(client, engine, max_tokens):
    options = {"echo": True, "logprobs": 2, "max_tokens": max_tokens}
    [choice] = complete(client, **options).choices
    rest = engine.complete(PROMPT, max_tokens=max_tokens, logprobs=0)
    assert (choice.text, choice.finish_reason) == (PROMPT + rest.text, "length")
    table = choice.logprobs
    assert table.token_logprobs == [None, *engine.score(PROMPT).tolist(), *rest.logprobs]
    assert "".join(table.tokens) == choice.text
    assert table.text_offset == [0, *accumulate(map(len, table.tokens[:-1]))]
    assert table.top_logprobs[0] is None
    for token, logprob, top in list(
        zip(table.tokens, table.token_logprobs, table.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == logprob
        assert len(top) in (2, 3)

    chunks = complete(client, engine.tokenize(PROMPT), stream=True, **options)
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == choice.text
    for name, column in table.to_dict().items():
        assert [cell for part in parts for cell in getattr(part.logprobs, name)] == column


def test_response_formats_hold(client):
    reply = client.chat.completions.parse(
        model=MODEL, messages=QUESTION, response_format=Weather, **GREEDY
    )
    assert isinstance(reply.choices[0].message.parsed, Weather)
    any_object = chat(client, response_format={"type": "json_object"}, max_tokens=3)
    assert any_object.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Weather"}}]
)
def test_a_required_tool_is_called_with_valid_arguments(client, choice):
    tools = [openai.pydantic_function_tool(Weather)]
    [reply] = chat(client, tools=tools, tool_choice=choice, parallel_tool_calls=False).choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    Weather.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    answer = chat(
        client, [*QUESTION, reply.message, result], tools=tools, tool_choice="none", max_tokens=3
    )
    assert answer.choices[0].message.content


def test_a_required_tool_may_refer_to_its_own_parts(client):
    schema = {
        "properties": {
            "a": {"const": 7},
            "b": {"$ref": "#/properties/a"},
            "kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 0},
        },
        "required": ["a", "b", "kids"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    reply = chat(client, tools=tools, tool_choice="required", parallel_tool_calls=False)
    [call] = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"a": 7, "b": 7, "kids": []}


def test_only_requests_of_one_salt_or_user_share_cached_pages(quick_client):
    def cached(**owner):
        reply = complete(quick_client, list(range(300, 440)), max_tokens=1, extra_body=owner)
        return reply.usage.prompt_tokens_details.cached_tokens

    names = ("user", "safety_identifier", "cache_salt")
    owners = [{}, *({name: text} for name in names for text in "ab"), dict.fromkeys(names[:2], "a")]
    assert [cached(**owner) for owner in owners] == [0] * len(owners)
    assert [cached(**owner) for owner in owners] == [128] * len(owners)
    assert cached(cache_salt="a", user="c") == 128

    story = [{"role": "user", "content": "word " * 130}]
    usages = [chat(quick_client, story, max_tokens=1, user=user).usage for user in "aba"]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 128]


def test_metrics_count_tokens_times_and_cache_hits(server, client):
    before = server.wait_until_idle()
    replies = [
        complete(client, list(range(100, 240)), max_tokens=4, extra_body={"ignore_eos": True})
        for _ in range(2)
    ]
    after = server.wait_until_idle()
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 128]
    for name, growth in {
        "prompt_tokens_total": 280,
        "cached_tokens_total": 128,
        "generated_tokens_total": 8,
        "requests_total/length": 2,
        "time_to_first_token_seconds_count": 2,
        "time_per_token_seconds_bucket/+Inf": 2,
    }.items():
        assert after[name] - before.get(name, 0) == growth, name
