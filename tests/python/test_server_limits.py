"""What the server refuses, and how it behaves when clients leave, crowd in or are cut short."""

import asyncio
import json
import random
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import httpx
import openai
import pytest
from fastapi import Request

from servers import LONG, MAIN, MODEL, begin, connect, expect_error, serving
from warpfuse import InferenceEngine
from warpfuse.cli import main
from warpfuse.server.admission import Admission
from warpfuse.server.answer import Answer
from warpfuse.server.exchange import Exchange
from warpfuse.server.metrics import Metrics

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(quick_chat_folder):
    return quick_chat_folder


@pytest.fixture(scope="module")
def server(folder):
    limits = ["--max-batch", 1, "--max-queue", 2, "--max-body-bytes", 1_000_000]
    with serving(folder, "--device", "cpu", "--max-context", 131072, *limits) as server:
        yield server


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages is empty"),
        ({"messages": ["Hi"]}, "messages[0] must be a JSON object"),
        ({"messages": [{"role": "<|im_end|>", "content": ""}]}, "messages[0].role must be one of"),
        ({"messages": [{"role": "user"}]}, "content is required"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid JSON"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"top_k": 10**30}, "too large"),
        ({"n": 0}, "n must be 1 or more"),
        ({"n": True}, "n must be an integer"),
        ({"n": 10**9}, "at most 3"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        ({"logit_bias": {"a": 1}}, "token ids"),
        ({"logit_bias": {"1": "x"}}, "must be a number"),
        ({"stop": ["a"] * 33}, "up to 32"),
        ({"reasoning_effort": "some"}, "reasoning_effort must be one of"),
        ({"stop_token_ids": ["a"]}, "stop_token_ids[0] must be an integer"),
        ({"max_tokens": -2}, "max_tokens must be"),
        ({"echo": True}, "echo is not supported"),
        ({"stream": 1}, "stream must be true or false"),
        ({"max_tokens": 2.0}, "max_tokens must be an integer"),
        ({"user": 7}, "user must be a string"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content[0].text is"),
        ({"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "messages[0].audio is not supported"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "schema is not supported"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name is required"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"modalities": ["audio"]}, "not supported"),
        ({"response_format": {"type": "yaml"}}, "not supported"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema is required"),
        ({"regex": "(", "stream": True}, "regex cannot be used"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_request_is_a_400(server, body, phrase):
    content = json.dumps({"messages": HELLO} | body)
    expect_error(server.post("chat/completions", content=content), 400, phrase)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "finite"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        (b"[]", "must be a JSON object"),
        (b"[" * 10_000, "recursion limit"),
        (b'{"prompt": [4294967296]}', "too large"),
        (b'{"prompt": []}', "prompt must be"),
        (b'{"prompt": [1, "a"]}', "integer"),
        (b'{"prompt": [[1], [49152]]}', "out of range"),
        (b'{"prompt": "a", "suffix": "b"}', "suffix"),
        (b'{"prompt": "a", "best_of": 2}', "best_of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_400(server, content, phrase):
    expect_error(server.post("completions", content=content), 400, phrase)
    server.wait_until_idle()


def test_a_byte_order_mark_makes_no_difference(server):
    body = '{"prompt": "é",\r\n"echo": true, "max_tokens": 0}'.encode("utf-8-sig")
    assert server.post("completions", content=body).json()["choices"][0]["text"] == "é"


def test_other_mistakes_have_openais_status_and_code(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.client().completions.create(model="gpt", prompt="a")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as caught:
        server.client().completions.create(model=MODEL, prompt=[1] * 131073)
    assert caught.value.code == "context_length_exceeded"
    expect_error(server.post("embeddings"), 404, "/v1/embeddings")
    expect_error(httpx.get(f"{server.url}/v1/completions"), 405, "GET")


def test_a_large_body_is_refused_before_it_has_all_been_sent(server):
    for header, start in (
        (("Content-Length", "2000000"), b""),
        (("Transfer-Encoding", "chunked"), b"200000\r\n" + b" " * 1_000_001),
    ):
        with connect(server) as connection:
            connection.putrequest("POST", "/v1/completions")
            connection.putheader(*header)
            connection.endheaders(start)
            assert connection.getresponse().status == 413


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("completions", {}),
        ("completions", {"prompt": [5] * 120_000}),
        ("responses", {"prompt": None, "input": "a"}),
        ("messages", {"prompt": None, "messages": HELLO}),
    ],
    ids=["decode", "prefill", "responses", "messages"],
)
def test_a_client_that_leaves_stops_its_work_wherever_it_is(server, route, fields, stream):
    before = server.wait_until_idle().get("requests_total/cancelled", 0)
    with ExitStack() as stack:
        begin(server, stack, route, **LONG | fields, stream=stream)
        assert server.wait_for(requests_running=1)["kv_cache_tokens_used"] > 0
        queued = begin(server, stack, **LONG, stream=stream)
        server.wait_for(requests_waiting=1)
        queued.close()
        server.wait_for(requests_waiting=0, requests_running=1)
    server.wait_for(**{"requests_total/cancelled": before + 2})
    assert server.wait_until_idle()["requests_total/cancelled"] == before + 2


def test_a_client_that_leaves_while_its_request_starts_is_counted(folder):
    left = threading.Event()
    admission = Admission(capacity=1)

    async def disconnect():
        return {"type": "http.disconnect"}

    async def answer(metrics):
        exchange = Exchange(Request({"type": "http", "path": "/"}), "/", metrics)
        await Answer(left.wait, 0, admission, exchange)({}, disconnect, None)
        left.set()

    with InferenceEngine(folder, device="cpu") as engine:
        asyncio.run(answer(metrics := Metrics(engine)))
        assert b'"cancelled"} 1.0\n' in metrics.text(0)
    assert admission.in_flight() == 0


def test_a_full_queue_is_a_429_until_there_is_room(server):
    with ExitStack() as stack:
        begin(server, stack, **LONG, n=3)
        server.wait_for(requests_running=1, requests_waiting=2)
        with pytest.raises(openai.RateLimitError) as caught:
            server.client().completions.create(model=MODEL, prompt="a")
        assert caught.value.response.headers["retry-after"]
        error = server.post("messages", json={"messages": HELLO}).json()
        assert (error["type"], error["error"]["type"]) == ("error", "rate_limit_error")
        assert httpx.get(f"{server.url}/health").status_code == 200
    server.wait_until_idle()
    reply = server.client().completions.create(model=MODEL, prompt="a", temperature=0)
    assert reply.usage.completion_tokens == 16


def test_64_streams_of_which_a_fifth_leave_each_get_their_solo_reply(folder, device):
    rng = random.Random(0)
    jobs = [
        {
            "messages": [{"role": "user", "content": "word " * rng.randrange(200)}],
            "max_tokens": rng.randrange(20, 60) if index % 5 else 400,
            "temperature": index % 3 / 2,
            "seed": index,
        }
        for index in range(64)
    ]
    jobs[60]["max_tokens"] = 5000  # so that one at least leaves before its end

    async def read(client, job, leaves):
        text = ""
        async with await client.chat.completions.create(model=MODEL, stream=True, **job) as stream:
            async for chunk in stream:
                text += chunk.choices[0].delta.content or ""
                if leaves and text:
                    break
        return text

    async def read_all(server):
        async with server.client(openai.AsyncOpenAI) as client:
            return await asyncio.gather(*(read(client, x, i % 5 == 0) for i, x in enumerate(jobs)))

    def ended(metrics):
        return sum(metrics.get(f"requests_total/{reason}", 0) for reason in ("cancelled", "length"))

    with serving(folder, "--device", device, "--kv-cache-tokens", 6144) as server:
        texts = asyncio.run(read_all(server))
        server.wait_until(lambda metrics: ended(metrics) >= 64)
        metrics = server.wait_until_idle()
    assert metrics["requests_total/cancelled"] + metrics["requests_total/length"] == 64
    assert not [name for name in metrics if name.startswith("errors")]
    with InferenceEngine(folder, device=device, prefix_cache=False) as engine:
        for index, (job, text) in enumerate(zip(jobs, texts, strict=True)):
            alone = ""
            for piece in engine.chat_stream(**job):
                alone += piece
                if index % 5 == 0 and len(alone) >= len(text):
                    break
            assert text == (alone if index % 5 else alone[: len(text)])


def test_the_api_key_guards_the_api_and_sigterm_drains(folder):
    with serving(folder, "--api-key", "secret", "--device", "cpu") as server:
        for key in ("secre", "secrets"):
            with pytest.raises(openai.AuthenticationError):
                server.client(api_key=key).models.list()
        expect_error(server.post("completions", json={"prompt": "a"}), 401, "API key")
        expect_error(server.post("completions", headers={b"authorization": b"\xff"}), 401, "key")

        options = {"max_tokens": 2000, "stream": True, "stream_options": {"include_usage": True}}
        stream = server.client(api_key="secret").completions.create(
            model=MODEL, prompt="a", temperature=0, extra_headers={"host": "any.example"}, **options
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 2000
        assert server.process.wait(60) == 0


def test_a_request_that_outlasts_the_drain_gets_a_503(folder):
    flags = ("--drain-seconds", 0, "--device", "cpu", "--max-context", 131072)
    with serving(folder, *flags) as server, ExitStack() as stack:
        connection = begin(server, stack, **LONG)
        server.wait_for(requests_running=1)
        server.process.send_signal(signal.SIGTERM)
        assert "shutting down" in json.load(connection.getresponse())["error"]["message"]
        assert server.process.wait(60) == 0


def test_a_fault_in_mid_stream_is_the_last_event(server):
    options = {"logit_bias": {"81": -1e30}, "extra_body": {"regex": "a"}, "stream": True}
    with pytest.raises(openai.APIError, match="bans every token"):
        list(server.client().completions.create(model=MODEL, prompt="a", **options))


def test_a_chat_without_a_limit_fits_a_small_cache_and_a_base_model_is_refused(folder, gpt2_folder):
    with serving(folder, "--kv-cache-tokens", 128) as server:
        reply = server.post("chat/completions", json={"messages": HELLO, "temperature": 0})
        assert reply.json()["usage"]["total_tokens"] == 128
    with serving(gpt2_folder) as server:
        expect_error(server.post("chat/completions", json={"messages": HELLO}), 400, "generate")


@pytest.mark.parametrize("package", ["fastapi", "prometheus_client", "uvicorn"])
def test_a_missing_package_is_named_before_the_model_loads(tmp_path, package):
    code = f"import sys; sys.modules[{package!r}] = None\n{MAIN}"
    result = subprocess.run(
        [sys.executable, "-c", code, "serve", tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith(f"warpfuse: the server needs {package}; install it")


def test_the_command_refuses_bad_flags_before_it_loads(tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, status, phrase in (
            (["--port", str(taken.getsockname()[1])], 1, "cannot listen"),
            (["--port", "70000"], 2, "port must be"),
            (["--api-key", ""], 2, "api_key is empty"),
            (["--allow-host", "a.example:80"], 2, "no scheme or port"),
            (["--allow-origin", "http://a.example/"], 2, "no last slash"),
            (["--max-queue", "-1"], 2, "max_queue must be"),
        ):
            assert main(["serve", str(tmp_path), "--port", "0", *flags]) == status, flags
            assert phrase in capfd.readouterr().err
