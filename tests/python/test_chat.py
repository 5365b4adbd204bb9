"""The chat calls of an engine, with a real model and with scripted ones."""

import asyncio
import json
import random
import warnings
from unittest.mock import Mock

import pydantic
import pytest
import torch
import transformers

from scripted_chat import FAMILIES, save_scripted_chat
from warpfuse import Error, InferenceEngine, SamplingParams, ToolCall
from warpfuse.stream import wait_for_all

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
UNIT = {"properties": {"unit": {"enum": ["c", "f"]}}, "required": ["unit"]}
WEATHER = {"name": "weather", "parameters": UNIT | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"unit": "c"}}\n</tool_call>'
FINAL = "<|channel|>final<|message|>"


@pytest.fixture
def scripted(tmp_path):
    def load(reply, family="hermes", template=None):
        folder = save_scripted_chat(tmp_path, family, reply, template)
        return InferenceEngine(folder, device="cpu", threads=1)

    return load


def test_a_reply_is_that_of_transformers(smollm2_folder, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    with InferenceEngine(smollm2_folder, device=device, precision="fp32") as engine:
        reply = engine.chat(QUESTION, max_tokens=20)
        assert reply.token_ids == expected.tolist()
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert "".join(engine.chat_stream(QUESTION, max_tokens=20)) == reply.text
        second = engine.chat(QUESTION, max_tokens=5, n=2, seed=3)[1]
        assert (
            second.token_ids == engine.chat(QUESTION, max_tokens=5, temperature=1, seed=4).token_ids
        )


def test_a_model_that_has_no_tools_is_forced_into_one_hermes_call(quick_chat_folder):
    with InferenceEngine(quick_chat_folder, device="cpu") as engine:
        reply = engine.chat(QUESTION, tools=TOOLS, tool_choice="required")
    assert [call.arguments["unit"] in ("c", "f") for call in reply.tool_calls] == [True]


def test_a_reply_with_no_limit_runs_to_the_end_of_the_context(tmp_path):
    folder = save_scripted_chat(tmp_path, "hermes", template="Q")
    with InferenceEngine(folder, max_context=300, threads=1) as engine:
        assert len(engine.chat(QUESTION, ignore_eos=True).token_ids) == 299
        assert len(engine.complete([1], ignore_eos=True).token_ids) == 256


def test_chat_and_its_streams_agree(scripted):
    engine = scripted(f"<think>\nHm é.\n</think>\n\nSo.\n{CALL}")
    calls = [ToolCall(name="weather", arguments={"unit": "c"})]

    async def read():
        stream = engine.achat_stream(QUESTION, tools=TOOLS)
        return [event async for event in stream.events()], await stream.completion

    stream = engine.chat_stream(QUESTION, tools=TOOLS)
    for events, whole in [
        (list(stream.events(merge=True)), stream.completion),
        asyncio.run(read()),
    ]:
        assert (whole.reasoning, whole.text, whole.tool_calls) == ("Hm é.", "So.", calls)
        assert (whole.finish_reason, whole.reasoning_tokens) == ("tool_calls", 6)
        assert "".join(event.reasoning for event in events) == whole.reasoning
        assert "".join(event.text for event in events) == whole.text
        assert [x.id for event in events for x in event.tool_calls] == [whole.tool_calls[0].id]

    assert "".join(engine.chat_stream(QUESTION)) == f"So.\n{CALL}"
    cut = engine.chat(QUESTION, tools=TOOLS, max_tokens=60)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")
    assert cut.text == engine.chat(QUESTION, max_tokens=60).text
    assert engine.chat(QUESTION, tools=TOOLS, stop="</tool_call>").tool_calls == calls


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("harmony", " to=functions.weather<|channel|>commentary<|message|>{}<|call|>More"),
        ("gemma4", "<|tool_call>call:weather{}<tool_call|><|tool_response>More"),
    ],
)
def test_a_reply_ends_at_its_formats_own_token(scripted, family, reply):
    whole = scripted(reply, family).chat(QUESTION, tools=TOOLS)
    assert (whole.text, whole.finish_reason) == ("", "tool_calls")


def test_logprobs_of_the_text_join_to_it_with_a_stop_string(quick_chat_folder):
    with InferenceEngine(quick_chat_folder, device="cpu") as engine:
        options = {"regex": "Paris is 東京 lovely", "stop": ["x", "vel"], "logprobs": 1}
        stream = engine.chat_stream(QUESTION, **options)
        streamed = [token for event in stream.events() for token in event.text_logprobs]
        whole = stream.completion
    assert (whole.text, whole.stop_string) == ("Paris is 東京 lo", "vel")
    assert streamed == whole.text_logprobs
    assert b"".join(token.bytes for token in streamed).decode() == whole.text
    assert [token.logprob for token in streamed] == whole.logprobs


THOUGHT = "Hm.\nSo"


@pytest.mark.parametrize(
    ("family", "start", "template"),
    [
        ("hermes", f"<think>\n{THOUGHT}\n</think>\n\n", None),
        ("hermes", f"{THOUGHT}</think>\n", "<think>"),
        ("phi4", f" <think>{THOUGHT}</think>\n\n", None),
        ("gemma4", f"<|channel>thought\n{THOUGHT}<channel|>", None),
        ("harmony", FAMILIES["harmony"].thought.replace("THOUGHT", THOUGHT) + FINAL, None),
    ],
    ids=["tokens", "opened by the prompt", "plain text", "gemma4", "harmony"],
)
def test_stop_strings_count_only_after_the_reasoning(scripted, family, start, template):
    engine = scripted(start + "Sé.\nSo more", family, template)
    options = {"stop": ["\n", "So"], "logprobs": 0}

    async def read():
        stream = engine.achat_stream(QUESTION, **options)
        return [event async for event in stream.events(merge=True)], await stream.completion

    stream = engine.chat_stream(QUESTION, **options)
    late = stream.completion
    for events, whole in [(list(stream.events()), late), asyncio.run(read())]:
        assert (whole.reasoning, whole.text, whole.stop_string) == (THOUGHT, "Sé.", "\n")
        assert (whole.token_ids, whole.finish_reason) == (engine.tokenize(start + "Sé.\n"), "stop")
        assert "".join(event.reasoning for event in events) == whole.reasoning
        assert "".join(event.text for event in events) == whole.text
        assert [token for event in events for token in event.token_ids] == whole.token_ids
        assert [token for event in events for token in event.text_logprobs] == whole.text_logprobs
    assert engine.chat(QUESTION, stop="Sé").text == ""
    assert engine.chat(QUESTION, stop="more?").text == "Sé.\nSo more"


def test_a_stop_string_may_name_the_end_of_the_reasoning(scripted):
    reply = scripted("<think>Hm.</think>So.").chat(QUESTION, stop="</think>")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "", "stop")


def test_without_reasoning_stop_strings_act_as_in_a_plain_completion(scripted):
    engine, rng = scripted(" <thab éab\nba<|turn|>ab", "phi4"), random.Random(0)
    stops = [" ", "<t", "hab é", "ab", "b\nb", "é", "abc", "<|turn|>", "baab"]
    for _ in range(30):
        options = {"stop": rng.sample(stops, 2), "min_tokens": rng.choice([0, 7, 10])}
        chat, plain = engine.chat(QUESTION, **options), engine.complete("Q", **options)
        assert chat.text == plain.text, options
        assert len(chat.token_ids) == max(len(plain.token_ids), len(" <tha"))  # no <think> by then
        assert "".join(engine.chat_stream(QUESTION, **options)) == plain.text
    with pytest.raises(ValueError, match="empty string"):
        engine.chat(QUESTION, stop="")


@pytest.fixture
def endless(quick_chat_folder):
    """It may reason, and would take minutes to fill its context."""
    template = FAMILIES["hermes"].template
    with InferenceEngine(quick_chat_folder, chat_template=template, threads=1) as engine:
        yield engine


def test_a_stop_string_frees_its_request_while_a_list_waits_for_another(endless):
    second = endless.chat_stream(QUESTION, stop="a", logit_bias={endless.tokenize("a")[0]: 100})
    first = Mock(done=False)
    first._reader.request.wait_for_end = lambda _: second._request.wait_for_end(0.01)
    _, reply = wait_for_all([first, second], max_batch=2, progress=False)
    assert (len(reply.token_ids), reply.finish_reason) == (1, "stop")
    assert second._request.completion()["finish_reason"] == "cancelled"


def test_a_reply_with_stop_strings_that_close_cuts_short_is_an_error(endless):
    stream = endless.chat_stream(QUESTION, stop="never", logit_bias={endless.tokenize("a")[0]: 100})
    next(stream.events())
    endless.close()
    assert stream.done
    for read in (list, lambda stream: stream.completion):
        with pytest.raises(Error, match="closed"):
            read(stream)


class Answer(pydantic.BaseModel):
    n: int = pydantic.Field(ge=7, le=7)


@pytest.mark.parametrize(
    ("options", "answer"), [({"json_schema": Answer}, '{"n": 7}'), ({"regex": " a\n"}, " a\n")]
)
def test_a_constraint_binds_after_the_reasoning(scripted, options, answer):
    engine = scripted("add {up}</think>" + answer.replace("7", "8"), template="<think>")
    reply = engine.chat(QUESTION, **options)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("add {up}", answer, "stop")


@pytest.mark.parametrize("family", ["hermes", "hermes without tokens"])
def test_with_tools_and_a_schema_the_reply_is_a_call_or_an_answer(scripted, family):
    options = {"tools": TOOLS, "json_schema": {"properties": {"a": {"type": "string"}}}}
    assert scripted(CALL, family).chat(QUESTION, **options).finish_reason == "tool_calls"
    answer = json.dumps({"a": "<tool_call>{'name': 'weather'}"})
    reply = scripted(answer, "hermes without tokens").chat(QUESTION, **options)
    assert (reply.text, reply.tool_calls) == (answer, [])


def test_a_strict_tool_binds_once_its_call_opens(scripted):
    engine = scripted("So.\n" + CALL.replace('"c"', '"k"'))
    assert engine.chat(QUESTION, tools=TOOLS).tool_calls[0].arguments == {"unit": "k"}
    reply = engine.chat(QUESTION, tools=[WEATHER | {"strict": True}])
    assert (reply.text, reply.tool_calls[0].arguments) == ("So.", {"unit": "c"})


def test_a_long_bare_string_stays_cheap_to_mask_in_a_real_vocabulary(quick_chat_folder):
    text = {"type": "string", "minLength": 1000, "maxLength": 2000}
    tools = [{"name": "f", "parameters": {"properties": {"s": text}, "required": ["s"]}}]
    template = FAMILIES["qwen_xml"]._replace(thought="").template
    with InferenceEngine(quick_chat_folder, device="cpu", chat_template=template) as engine:
        stream = engine.chat_stream(QUESTION, tools=tools, tool_choice="required", max_tokens=50)
        written = [
            x.text for event in stream.events() for x in event.deltas if x.kind == "arguments"
        ]
    assert len("".join(written)) > 50


def test_a_list_of_conversations_gives_a_list(quick_chat_folder):
    other = [{"role": "user", "content": "And of Italy?"}]
    with InferenceEngine(quick_chat_folder, device="cpu") as engine:
        params = [SamplingParams(n=2, seed=1), SamplingParams(regex="yes|no")]
        (_, second), third = engine.chat([QUESTION, other], params=params, max_tokens=3)
        assert second.text == engine.chat(QUESTION, temperature=1, seed=2, max_tokens=3).text
        assert (third.text in ("yes", "no"), third.prompt_tokens) == (
            True,
            len(engine.chat_prompt(other)),
        )
        with pytest.raises(ValueError, match="conversation 1: messages is empty"):
            engine.chat([QUESTION, []])


def test_min_tokens_and_stop_token_ids(scripted):
    engine = scripted("abc")
    assert engine.chat(QUESTION, stop_token_ids=engine.tokenize("c")).text == "ab"
    assert len(engine.chat(QUESTION, min_tokens=5, max_tokens=5).token_ids) == 5


@pytest.mark.parametrize(
    ("start", "expected"), [("A", ("", " B</think>C")), ("<think>", ("B", "C"))]
)
def test_a_continued_message_goes_on_as_what_it_was(scripted, start, expected):
    engine = scripted(" B</think>C", template="{{ messages[-1].content }}<|eot|>")
    reply = engine.chat(
        [*QUESTION, {"role": "assistant", "content": start}], continue_final_message=True
    )
    assert (reply.reasoning, reply.text) == expected


def test_generate_on_a_chat_model_points_to_chat_once(scripted):
    engine = scripted("a")
    with pytest.warns(UserWarning, match="this is a chat model"):
        engine.generate("Q")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        engine.generate("Q")
        scripted("a").generate("<|turn|>")
