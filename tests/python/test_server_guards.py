"""What keeps web pages, oversized requests and stalled clients from harming a server."""

import json
import logging
import os
import re
import shutil
import signal
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest

from servers import LONG, MODEL, begin, call_app, connect, expect_error, serving
from warpfuse import InferenceEngine
from warpfuse.server import ServerSettings, create_app, log
from warpfuse.server.protocols import POST_ROUTES

HELLO = [{"role": "user", "content": "Hello"}]
BRIEF = {"prompt": "a", "max_tokens": 3, "temperature": 0}
TEXT = "word " * 800_000
ESCAPE = "\x1b]52;c;aGk=\x07\x9b2J"
PAGE = "http://localhost:3000"
LONG_CONTEXT = ("--device", "cpu", "--max-context", 131072)
# uvicorn takes uvloop if it is installed, which the `serve` extra does not ask for.
EVENT_LOOPS = pytest.mark.parametrize(
    "prelude",
    ["import sys; sys.modules.update(uvloop=None)", "pass"],
    ids=["plain", "fast"],
)


@pytest.fixture(scope="module")
def folder(quick_chat_folder):
    return quick_chat_folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(
        folder, *LONG_CONTEXT, "--allow-host", "Proxy.example", "--allow-origin", PAGE
    ) as server:
        yield server


def is_served(server):
    return server.post("completions", json=BRIEF).json()["usage"]["completion_tokens"] == 3


def open_socket(server, stack, sending=b""):
    client = stack.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", httpx.URL(server.url).port))
    client.sendall(sending)
    return client


def request_bytes(body):
    content = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return head % len(content) + content


def read_to_end(client):
    received = bytearray()
    with suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            received += piece
    return received


@pytest.mark.parametrize(
    "host",
    ["rebind.example", "rebind.example:80", "localhost.example", "127.0.0.1.example", "xlocalhost"],
)
def test_a_foreign_host_is_refused_on_every_route(server, host):
    headers = {"host": host, "x-forwarded-host": "localhost"}
    expect_error(server.post("completions", json=BRIEF, headers=headers), 403, "--allow-host")
    for path in ("v1/models", f"v1/models/{MODEL}", "health", "metrics"):
        expect_error(httpx.get(f"{server.url}/{path}", headers=headers), 403, "--allow-host")


@pytest.mark.parametrize(
    "host",
    ["localhost", "LOCALHOST.:80", "app.localhost", "[::1]", "[::1]:80", "proxy.example:443"],
)
def test_local_and_allowed_hosts_are_served(server, host):
    assert server.post("completions", json=BRIEF, headers={"host": host}).status_code == 200


def test_a_web_page_cannot_post_without_asking_and_is_refused_if_it_asks(server):
    origin = {"origin": "https://page.example"}
    forms = ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data")
    for kind in (*forms, "text/plain; application/json", "application/json,text/plain", ""):
        headers = origin | {"content-type": kind}
        reply = server.post("completions", content=json.dumps(BRIEF), headers=headers)
        expect_error(reply, 400, "application/json")
    asking = origin | {"access-control-request-method": "POST"}
    reply = httpx.options(f"{server.url}/v1/completions", headers=asking)
    assert reply.status_code == 400
    assert "access-control-allow-origin" not in reply.headers


def test_an_allowed_origin_may_ask_and_read_replies_and_errors(server):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    origin = {"origin": PAGE}
    for status, reply in (
        (200, httpx.options(f"{server.url}/v1/messages", headers=origin | asking)),
        (200, server.post("completions", json=BRIEF | {"stream": True}, headers=origin)),
        (400, server.post("messages", json={}, headers=origin)),
    ):
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)


def test_an_app_of_ones_own_has_the_same_guards(folder, monkeypatch):
    with InferenceEngine(folder, device="cpu") as engine:
        app = create_app(engine, ServerSettings(model_name=MODEL))
        reply = call_app(app, "GET", "/v1/models", headers={"host": "rebind.example"})
        expect_error(reply, 403, "rebind.example")
        asking = {"origin": PAGE, "access-control-request-method": "POST"}
        reply = call_app(app, "OPTIONS", "/v1/completions", headers=asking)
        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (405, False)

        monkeypatch.setenv("WARPFUSE_API_KEY", "secret")
        app = create_app(engine, ServerSettings(model_name=MODEL))
        expect_error(call_app(app, "GET", "/v1/models"), 401, "API key")
        for path in POST_ROUTES:
            error = call_app(app, "POST", path, headers={"x-api-key": "wrong"}).json()["error"]
            assert error["type"] == "authentication_error"
            for key in ({"x-api-key": "secret"}, {"authorization": "Bearer secret"}):
                assert call_app(app, "POST", path, headers=key).status_code == 400


def many_patterns():
    patterns = {f"^key{index}_[a-z]+$": {"type": "integer"} for index in range(990)}
    schema = {"type": "object", "patternProperties": patterns}
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def past_call(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


SCORED_CHAT = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
OVERSIZED = {
    "text": ({"prompt": TEXT}, "more than 131072 tokens"),
    "one word": ({"prompt": "a" * 4_000_000}, "more than 131072 tokens"),
    "ids": ({"prompt": [1] * 1_000_000}, "1000000 tokens"),
    "prompts": ({"prompt": ["a"] * 9000}, "at most 64"),
    "message": ({"messages": [{"role": "user", "content": TEXT}]}, "more than 131072 tokens"),
    "responses": ({"input": TEXT}, "more than 131072 tokens"),
    "messages/count_tokens": ({"messages": HELLO, "system": TEXT}, "more than 262144 tokens"),
    "past reply": ({"messages": [{"role": "assistant", "content": TEXT}]}, "more than 131072"),
    "past thought": (
        {"messages": [{"role": "assistant", "content": f"{TEXT}</think>"}]},
        "more than",
    ),
    "special tokens": (
        {"messages": [{"role": "user", "content": "<|im_end|>" * 99_000}]},
        "more than",
    ),
    "messages": ({"messages": HELLO * 10_001}, "limit is 10000"),
    "more messages": ({"messages": HELLO * 100_000}, "limit is 50000"),
    "arrays": ({"prompt": [[]] * 1_000_000}, "1000002 objects and arrays"),
    "arguments": (past_call(json.dumps([[]] * 1_000_000)), "1000001 objects and arrays"),
    "values": (past_call(json.dumps([0] * 1_000_000)), "over 100000 JSON values"),
    "variables": ({"messages": HELLO, "chat_template_kwargs": {"a": [0] * 10**6}}, "JSON values"),
    "parts": ({"messages": [{"role": "user", "content": [{"text": ""}] * 9000}] * 20}, "is 50000"),
    "biases": (
        {"prompt": "a", "logit_bias": dict.fromkeys(range(49152), 1), "n": 64},
        "logit_bias",
    ),
    "echo": ({"prompt": [1] * 8000, "echo": True, "logprobs": 20, "n": 64}, "limit is 1048576"),
    "logprobs": (SCORED_CHAT | {"max_tokens": 1000, "n": 64}, "limit is 1048576"),
    "schema": ({"prompt": "a", "response_format": many_patterns()}, "json_schema cannot be used"),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_an_oversized_request_is_refused_while_another_is_served(server, case):
    body, phrase = OVERSIZED[case]
    route = "chat/completions" if "messages" in body else "completions"
    route = case if case in ("responses", "messages/count_tokens") else route
    with ExitStack() as stack:
        oversized = begin(server, stack, route, **body)
        assert is_served(server)
        assert server.post("completions", json=BRIEF | {"regex": "a+"}).status_code == 200
        reply = oversized.getresponse()
        assert reply.status == 400
        assert phrase in json.load(reply)["error"]["message"]


def test_large_requests_within_the_limits_are_served(server):
    options = {"max_tokens": 0, "prompt": "word " * 131_071 + "word"}
    assert server.post("completions", json=options).json()["usage"]["prompt_tokens"] == 131_072
    biases = dict.fromkeys(range(49152), -100) | {81: 0}
    reply = server.post("completions", json=BRIEF | {"logit_bias": biases}).json()
    assert reply["choices"][0]["text"] == "aaa"


def test_brackets_in_a_string_are_no_arrays(server):
    body = {"user": "\\", "prompt": '"' + "[" * 60_000, "max_tokens": 0, "echo": True}
    assert server.post("completions", json=body).json()["choices"][0]["text"] == body["prompt"]


def test_an_endless_header_is_cut_off(server):
    with ExitStack() as stack, pytest.raises(ConnectionError):
        open_socket(server, stack, b"GET /health HTTP/1.1\r\nName: " + b"a" * (32 << 20))
    assert is_served(server)


def test_reasoning_that_the_template_drops_does_not_count(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    thought = {"role": "assistant", "content": f"<think>{'word ' * 50_000}</think>Yes"}
    with InferenceEngine(folder, device="cpu", max_context=256) as engine:
        app = create_app(engine, ServerSettings(model_name=MODEL))
        body = {"messages": [*HELLO, thought, *HELLO], "max_tokens": 1}
        assert call_app(app, "POST", "/v1/chat/completions", json=body).status_code == 200


def test_a_runaway_template_is_an_error_that_blocks_nothing(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    loops = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
    (folder / "chat_template.jinja").write_text(loops)
    with serving(folder, "--device", "cpu") as server, ExitStack() as stack:
        chats = [begin(server, stack, "chat/completions", messages=HELLO) for _ in range(3)]
        assert is_served(server)
        for chat in chats:
            assert "chat template" in json.load(chat.getresponse())["error"]["message"]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


# Each event names the model, so with this a few have more bytes than the sockets' buffers hold.
BULKY_EVENTS = ("--model-name", "m" * 100_000)


def test_finished_choices_leave_the_queue_although_their_client_does_not_read(folder):
    limits = ("--max-batch", 64, "--max-queue", 0, *BULKY_EVENTS)
    with serving(folder, "--device", "cpu", *limits) as server, ExitStack() as stack:
        client = open_socket(server, stack, request_bytes(BRIEF | {"n": 64, "stream": True}))
        assert client.recv(12) == b"HTTP/1.1 200"
        assert "requests_total/length" not in server.wait_until_idle()  # it is still being sent
        assert server.post("completions", json=BRIEF | {"n": 64}).status_code == 200


@EVENT_LOOPS
def test_clients_that_stall_are_dropped_and_those_that_wait_are_not(folder, prelude):
    flags = (*LONG_CONTEXT, "--timeout-seconds", 1, "--kv-cache-tokens", 2**18, *BULKY_EVENTS)
    with serving(folder, *flags, prelude=prelude) as server, ExitStack() as stack:
        waiting = begin(server, stack, **LONG)
        idle = stack.enter_context(connect(server))
        idle.request("GET", "/health")
        idle.getresponse().read()

        request = request_bytes(BRIEF)
        silent, half_head, second_head, half_body = (
            open_socket(server, stack, sending)
            for sending in (b"", request[:30], request, request[:-1])
        )
        assert second_head.recv(12) == b"HTTP/1.1 200"
        second_head.sendall(request[:30])
        assert read_to_end(silent) == read_to_end(half_head) == b""
        assert b"choices" in read_to_end(second_head)
        assert half_body.recv(12) == b"HTTP/1.1 408"

        deaf = open_socket(server, stack, request_bytes(LONG | {"stream": True}))
        server.wait_for(requests_running=1, **{"requests_total/cancelled": 1})
        assert b"[DONE]" not in read_to_end(deaf)

        idle.request("GET", "/health")
        assert idle.getresponse().status == 200
        waiting.close()
        server.wait_until_idle()


@EVENT_LOOPS
def test_running_out_of_files_logs_one_line_and_fails_no_request(folder, prelude):
    prelude += "\nimport resource; resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))"
    with serving(folder, "--device", "cpu", prelude=prelude) as server, ExitStack() as stack:
        early = stack.enter_context(connect(server))
        early.request("POST", "/v1/completions", json.dumps(BRIEF | {"max_tokens": 300}))
        for _ in range(100):
            open_socket(server, stack)
        assert server.post("chat/completions", json={"messages": HELLO, "max_tokens": 1}).is_success
        assert json.load(early.getresponse())["usage"]["completion_tokens"] == 300
    [line] = server.log.splitlines()
    assert "Too many open files" in line


def test_an_unknown_field_is_logged_once_with_no_escape_code(folder):
    extras = {"colour": 1, ESCAPE: 1, "min_tokens": 0, "suffix": "", "stream_options": {"x": 1}}
    with serving(folder, "--device", "cpu") as server, ExitStack() as stack:
        expected = server.post("completions", json=BRIEF).json()["choices"]
        for _ in range(3):
            assert server.post("completions", json=BRIEF | extras).json()["choices"] == expected
        assert b" 400 " in read_to_end(open_socket(server, stack, ESCAPE.encode() + b"\r\n\r\n"))
    assert sorted(server.log.splitlines()) == [
        f"warpfuse: ignoring the field {name!r} in requests" for name in (ESCAPE, "colour", "x")
    ]


def test_the_log_has_the_sizes_and_a_line_for_each_request_but_no_text(folder):
    flags = ("--device", "cpu", "--max-context", 65536, "--kv-cache-tokens", 131072)
    with serving(folder, *flags) as server, ExitStack() as stack:
        server.post("completions", json=BRIEF | {"prompt": "a secret", "n": 2})
        server.post("messages", json={"messages": HELLO, "max_tokens": 1, "stream": True})
        server.post("responses", json={"input": "a", "temperature": "secret"})
        server.post("completions", json=BRIEF | server.dead_end() | {"stream": True})
        httpx.get(f"{server.url}/v1/models/secret")
        httpx.get(f"{server.url}/secret")
        leaving = begin(server, stack, **LONG, stream=True)
        assert leaving.getresponse().status == 200  # so it has started
        leaving.close()
        server.wait_for(**{"requests_total/cancelled": 1})
    assert "context has 65536 tokens, and the KV cache up to 131072" in server.opening
    tokens = (
        r"prompt_tokens={} cached_tokens=0 generated_tokens={} finish={}( first_token=[\d.]+s){}"
    )
    for line, pattern in zip(
        server.requests,
        [
            "POST /v1/completions status=200 " + tokens.format(2, 6, "length", ""),
            "POST /v1/messages status=200 " + tokens.format(31, 1, "length", ""),
            "POST /v1/responses status=400",
            "POST /tokenize status=200",
            "POST /v1/completions status=400",
            "GET /v1/models/{name:path} status=404",
            r"\(no route\) status=404",
            "POST /v1/completions status=499 " + tokens.format(1, r"\d+", "cancelled", "?"),
        ],
        strict=True,
    ):
        assert re.fullmatch(rf"warpfuse: {pattern} total=[\d.]+s\n", line)


def test_a_log_that_nobody_reads_stops_nothing():
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as screen, open(writing, "w") as stream:  # noqa: PTH123
        handler, record = log._StandardError(stream), logging.makeLogRecord({"msg": "a" * 99})
        for _ in range(20_000):
            handler.emit(record)
        kept = screen.read(1 << 21).count(b"\n")
        handler.emit(record)
        assert screen.read(200).startswith(b"warpfuse: dropped %d lines" % (20_000 - kept))


def test_invented_fields_cannot_fill_the_log(folder):
    with serving(folder, "--device", "cpu") as server:
        fields = {f"{index}{'x' * 500}": 1 for index in range(2000)}
        assert server.post("completions", json=BRIEF | fields).status_code == 200
    assert "ignoring the field" in server.log
    assert len(server.log) < 40_000


def test_the_log_of_a_bug_has_no_escape_code(folder, caplog, monkeypatch):
    def fail(text):
        raise RuntimeError(text)

    with InferenceEngine(folder, device="cpu") as engine:
        monkeypatch.setattr(engine, "tokenize", fail)
        app = create_app(engine, ServerSettings(model_name=MODEL))
        reply = call_app(app, "POST", "/v1/completions", json={"prompt": ESCAPE})
    expect_error(reply, 500, "its log has the cause")
    assert "RuntimeError" in caplog.text
    assert "52;c;aGk=" in caplog.text
    assert not set(caplog.text) & set("\x1b\x07\x9b")


def test_metrics_outlive_the_engine(folder):
    with InferenceEngine(folder, device="cpu") as engine:
        app = create_app(engine, ServerSettings(model_name=MODEL))
        call_app(app, "POST", "/v1/completions", json=BRIEF)
    assert call_app(app, "GET", "/health").status_code == 503
    metrics = call_app(app, "GET", "/metrics")
    assert metrics.status_code == 200
    assert "warpfuse_generated_tokens_total 3.0\n" in metrics.text
    assert 'warpfuse_errors_total{status="503"} 1.0\n' in metrics.text


FAILING_DEVICE = """
import signal, warpfuse
def fail(engine):
    raise warpfuse.DeviceError("the device failed")
signal.signal(signal.SIGUSR1, lambda *_: setattr(warpfuse.InferenceEngine, "stats", fail))
"""


def test_a_server_whose_engine_has_failed_exits(folder):
    with serving(folder, *LONG_CONTEXT, prelude=FAILING_DEVICE) as server, ExitStack() as stack:
        connection = begin(server, stack, **LONG)
        server.wait_for(requests_running=1)
        server.process.send_signal(signal.SIGUSR1)
        assert connection.getresponse().status == 503
        assert server.process.wait(60) == 1
    assert server.log == "warpfuse: the device failed\n"


@EVENT_LOOPS
def test_a_second_ctrl_c_cancels_the_requests_with_one_sentence(folder, prelude):
    prelude += "\nimport signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with serving(folder, *LONG_CONTEXT, prelude=prelude) as server, ExitStack() as stack:
        open_socket(server, stack, request_bytes(BRIEF)[:-1])
        idle = open_socket(server, stack)
        connection = begin(server, stack, **LONG)
        server.wait_for(requests_running=1)
        server.process.send_signal(signal.SIGINT)
        read_to_end(idle)  # the drain has begun
        server.process.send_signal(signal.SIGINT)
        assert connection.getresponse().status == 503
        assert server.process.wait(30) == 128 + signal.SIGINT
    assert server.log == "warpfuse: interrupted again, so the requests under way are cancelled\n"
