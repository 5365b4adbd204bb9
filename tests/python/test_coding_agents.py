"""Requests as Codex CLI and Claude Code send them: their prompts, and their use of the cache."""

import json
import re

import pytest

from servers import MODEL, call_app, expect_error
from warpfuse import InferenceEngine
from warpfuse.server import ServerSettings, answer, create_app
from warpfuse.server.protocols import read_request

SETTINGS = {"model_name": MODEL}
RULES = "You are a coding agent. " * 60
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
SHELL = {"name": "shell", "description": "Runs a command."}
ARGUMENTS = {"command": "ls"}

# What both agents' second requests mean.
TOOLS = [{"type": "function", "function": SHELL | {"parameters": SCHEMA, "strict": False}}]
CALLS = [
    {"id": name, "type": "function", "function": {"name": "shell", "arguments": ARGUMENTS}}
    for name in ("call_a", "call_b")
]
MESSAGES = [
    {"role": "system", "content": RULES},
    {"role": "user", "content": "Context\nList the files."},
    {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_a", "content": "a.py"},
    {"role": "tool", "tool_call_id": "call_b", "content": "Error: denied"},
    {"role": "user", "content": "Go on."},
    {"role": "system", "content": "A reminder."},
]


def parts(kind, *texts, **fields):
    return [{"type": kind, "text": text, **fields} for text in texts]


def codex(turn):
    call = {"type": "function_call", "name": "shell", "arguments": json.dumps(ARGUMENTS)}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "tool_search"}]},
        {
            "type": "message",
            "role": "user",
            "content": parts("input_text", "Context", "List the files."),
        },
        {
            "type": "reasoning",
            "summary": [],
            "content": parts("reasoning_text", "Hm."),
            "encrypted_content": None,
        },
        {"type": "message", "role": "assistant", "content": parts("output_text", "Looking.")},
        call | {"call_id": "call_a"},
        call | {"call_id": "call_b"},
        {"type": "function_call_output", "call_id": "call_a", "output": "a.py"},
        {
            "type": "function_call_output",
            "call_id": "call_b",
            "output": parts("input_text", "Error: denied"),
        },
        {"type": "agent_message", "author": "/root", "content": parts("input_text", "Go on.")},
        {"type": "message", "role": "developer", "content": parts("input_text", "A reminder.")},
    ]
    return {
        "model": MODEL,
        "instructions": RULES,
        "input": items if turn else items[:2],
        "tools": [
            {"type": "function", **SHELL, "strict": False, "parameters": SCHEMA},
            {"type": "web_search", "external_web_access": False},
            {"type": "namespace", "name": "agents", "description": "", "tools": []},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-thread",
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def claude_code(turn):
    cached = {"cache_control": {"type": "ephemeral"}}
    use = {"type": "tool_use", "name": "shell", "input": ARGUMENTS}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"}
    said = [thought, *parts("text", "Looking."), use | {"id": "call_a"}, use | {"id": "call_b"}]
    results = [
        {"type": "tool_result", "tool_use_id": "call_a", "content": parts("text", "a.py")},
        {"type": "tool_result", "tool_use_id": "call_b", "content": "denied", "is_error": True},
    ]
    messages = [
        {"role": "user", "content": parts("text", "Context", "List the files.")},
        {"role": "assistant", "content": said},
        {"role": "user", "content": results + parts("text", "Go on.", **cached)},
        {"role": "system", "content": "A reminder."},
    ]
    billing = f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"
    return {
        "model": MODEL,
        "system": parts("text", billing) + parts("text", RULES, **cached),
        "messages": messages if turn else messages[:1],
        "tools": [
            SHELL | {"input_schema": SCHEMA, "strict": False},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "metadata": {"user_id": '{"device_id": "1", "session_id": "2"}'},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stream": True,
    }


AGENTS = pytest.mark.parametrize(
    ("path", "request_of"), [("/v1/responses", codex), ("/v1/messages", claude_code)]
)


@pytest.fixture(scope="module")
def engine(quick_chat_folder):
    """Its replies do not end, so the cache is what stops them."""
    with InferenceEngine(quick_chat_folder, device="cpu", kv_cache_tokens=768) as engine:
        yield engine


@pytest.fixture(scope="module")
def app(engine):
    return create_app(engine, ServerSettings(**SETTINGS))


@pytest.fixture(scope="module")
def verbatim(quick_chat_folder):
    """Gives what the template gets for a request."""
    names = "messages, tools, enable_thinking | default(none), reasoning_effort | default(none)"
    template = f"{{{{ [{names}, verbosity | default(none)] | tojson }}}}"
    with InferenceEngine(quick_chat_folder, device="cpu", chat_template=template) as engine:

        def prompt(path, body):
            [rendered] = read_request(path, body, engine, ServerSettings(**SETTINGS)).prompts
            return json.loads(engine.detokenize(rendered.token_ids))

        yield prompt


@AGENTS
def test_the_prompt_is_that_of_the_same_chat(verbatim, path, request_of):
    chat = {"messages": MESSAGES, "tools": TOOLS, "reasoning_effort": "high"}
    assert verbatim(path, request_of(1)) == verbatim("/v1/chat/completions", chat)


@pytest.mark.parametrize(
    ("path", "fields", "variables"),
    [
        ("chat/completions", {}, [None, None, None]),
        ("chat/completions", {"enable_thinking": False, "verbosity": "low"}, [False, None, "low"]),
        ("chat/completions", {"reasoning_effort": "low"}, [True, "low", None]),
        ("responses", {"reasoning": {"effort": "low"}}, [True, "low", None]),
        ("responses", {"text": {"verbosity": "high"}}, [None, None, "high"]),
        ("messages", {}, [None, None, None]),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, [True, "low", None]),
        (
            "messages",
            {"thinking": {"type": "enabled", "budget_tokens": 31999}},
            [True, "high", None],
        ),
    ],
)
def test_reasoning_and_verbosity_reach_the_template(verbatim, path, fields, variables):
    body = {"input" if path == "responses" else "messages": MESSAGES[1:2], **fields}
    assert verbatim(f"/v1/{path}", body)[2:] == variables


def test_thinking_can_be_disabled(verbatim):
    body = {"messages": MESSAGES[1:2], "thinking": {"type": "disabled"}}
    assert verbatim("/v1/messages", body)[2] is False


@AGENTS
def test_the_second_turn_hits_the_prefix_cache(app, path, request_of):
    def usage(turn):
        reply = call_app(app, "POST", f"{path}?beta=true", json=request_of(turn))
        last = json.loads(re.findall(r'data: (.*"usage":\{.*)', reply.text)[-1])
        found = last.get("response", last)["usage"]
        if path == "/v1/responses":
            return found["input_tokens"], found["input_tokens_details"]["cached_tokens"]
        return found["input_tokens"], found["cache_read_input_tokens"]

    size, cached = usage(0)
    assert (size > 384, cached) == (True, 0)
    assert usage(1)[1] == size // 128 * 128


def test_a_last_assistant_message_is_continued(engine, app):
    messages = [*MESSAGES[1:2], {"role": "assistant", "content": "They are"}]
    options = {"max_tokens": 5, "temperature": 0}
    reply = call_app(app, "POST", "/v1/messages", json={"messages": messages, **options}).json()
    expected = engine.chat(messages, continue_final_message=True, **options)
    assert reply["content"] == [{"type": "text", "text": expected.text}]
    assert reply["usage"]["input_tokens"] == expected.prompt_tokens


@pytest.mark.parametrize("words", [800, 40_000])
def test_a_long_prompt_is_refused_in_words_that_agents_know_but_can_be_counted(app, words):
    messages = [{"role": "user", "content": "word " * words}]
    for route, body in (
        ("completions", {"prompt": messages[0]["content"]}),
        ("chat/completions", {"messages": messages}),
        ("responses", {"input": messages, "stream": True}),
    ):
        reply = call_app(app, "POST", f"/v1/{route}", json=body)
        error = expect_error(reply, 400, "This model's maximum context length is 768 tokens")
        assert error["code"] == "context_length_exceeded"
    reply = call_app(app, "POST", "/v1/messages", json={"messages": messages})
    assert reply.json()["error"]["message"].startswith("prompt is too long: ")
    reply = call_app(app, "POST", "/v1/messages/count_tokens", json={"messages": messages})
    assert words < reply.json()["input_tokens"] < words + 50


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [("messages", claude_code(0), "ping"), ("responses", codex(0), "response.in_progress")],
)
def test_a_request_that_waits_is_pinged(quick_chat_folder, monkeypatch, path, body, event):
    monkeypatch.setattr(answer, "_PING_SECONDS", 0)
    ping, sent = f"event: {event}\n", []

    async def app_that_makes_room_after_two_pings(scope, receive, send):
        async def watch(message):
            sent.append(message.get("body", b"").decode())
            if "".join(sent).count(ping) > 1:
                ahead.cancel()
            await send(message)

        await create_app(engine, ServerSettings(**SETTINGS))(scope, receive, watch)

    with InferenceEngine(quick_chat_folder, device="cpu", max_batch=1) as engine:
        ahead = engine.stream([1], max_tokens=30_000, ignore_eos=True)
        body = body | {"max_tokens": 1}
        reply = call_app(app_that_makes_room_after_two_pings, "POST", f"/v1/{path}", json=body)
    assert reply.text.count(ping) > 1


def test_tokenize_and_detokenize_take_vllms_and_llama_cpps_names(engine, app):
    def post(path, **body):
        return call_app(app, "POST", path, json=body)

    text = "Grüße <|im_end|>"
    ids = engine.tokenize(text)
    reply = post("/tokenize", model=MODEL, prompt=text, return_token_strs=True).json()
    assert (reply["tokens"], reply["count"]) == (ids, len(ids))
    assert (reply["max_model_len"], reply["token_strs"][-1]) == (
        engine.info.max_context,
        "<|im_end|>",
    )
    assert post("/tokenize", content=text).json()["tokens"] == ids
    assert post("/detokenize", tokens=ids).json() == {"prompt": text, "content": text}

    chat = post("/tokenize", messages=MESSAGES, tools=TOOLS).json()["tokens"]
    assert chat == engine.chat_prompt(MESSAGES, tools=TOOLS)
    closed = post("/tokenize", messages=MESSAGES[:2], add_generation_prompt=False).json()["tokens"]
    assert engine.detokenize(closed).endswith("files.\n")

    expect_error(post("/tokenize"), 400, "one of prompt, content and messages")
    expect_error(post("/tokenize", prompt="a", model="other"), 404, "does not exist")
    expect_error(post("/tokenize", prompt="a " * 400_000), 400, "more than 262144")
    expect_error(post("/detokenize", tokens=[49152]), 400, "out of range")
    expect_error(post("/detokenize", tokens=["a"]), 400, "tokens[0] must be an integer")
