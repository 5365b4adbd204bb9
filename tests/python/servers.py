"""Runs `warpfuse serve` on a free port of the loopback address."""

import asyncio
import http.client
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urljoin

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

MODEL = "test/model"
COMMAND = [sys.executable, "-m", "warpfuse", "serve"]
MAIN = "import sys, warpfuse.cli\nsys.exit(warpfuse.cli.main())"
LONG = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True}
STREAMED_AND_WHOLE = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
# httpx would otherwise load the certificates for every request, which takes 50 ms.
HTTP_OPTIONS = {"timeout": 120, "verify": httpx.create_ssl_context()}


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None
    opening: str = ""  # its log, up to its address
    # Once it has ended: the later lines that are of a request, and the others.
    requests: tuple[str, ...] = ()
    log: str = ""

    def client(self, kind=openai.OpenAI, api_key="none"):
        return kind(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=120)

    def post(self, route, **options):
        return httpx.post(urljoin(f"{self.url}/v1/", route), **HTTP_OPTIONS, **options)

    def dead_end(self):
        """Fields with which a request starts, and then has no token that it may write."""
        [token] = self.post("/tokenize", json={"content": "a"}).json()["tokens"]
        return {"regex": "a", "logit_bias": {str(token): -1e30}}

    def metrics(self):
        reply = httpx.get(f"{self.url}/metrics", **HTTP_OPTIONS)
        families = text_string_to_metric_families(reply.text)
        return {
            "/".join([sample.name.removeprefix("warpfuse_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_until(self, holds):
        deadline = time.monotonic() + 60
        while not holds(metrics := self.metrics()):
            assert time.monotonic() < deadline, metrics
            time.sleep(0.01)
        return metrics

    def wait_for(self, **wanted):
        return self.wait_until(lambda metrics: wanted.items() <= metrics.items())

    def wait_until_idle(self):
        """A request whose client has left may be counted only later."""
        return self.wait_for(requests_running=0, requests_waiting=0, kv_cache_tokens_used=0)


@contextmanager
def serving(folder, *flags, prelude=None):
    """Also checks that the server logs no traceback. It first runs the Python code `prelude`."""
    command = [sys.executable, "-c", f"{prelude}\n{MAIN}", "serve"] if prelude else COMMAND
    command = [*command, folder, "--port", "0", "--model-name", MODEL, *map(str, flags)]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as reader,
    ):
        try:
            log = ""
            while not (address := re.search(r"at (http://127\.0\.0\.1:\d+)/v1", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            lines = reader.submit(process.stderr.readlines)
            yield (server := Server(address[1], process, log))
        finally:
            process.kill()
    server.requests = tuple(line for line in lines.result() if " status=" in line)
    server.log = "".join(line for line in lines.result() if " status=" not in line)
    assert "Traceback" not in server.log, server.log


def call_app(app, method, path, **options):
    async def call():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, path, **options)

    return asyncio.run(call())


def checked(reply):
    """The official clients themselves check no type."""
    type(reply).model_validate(reply.to_dict(warnings=False))
    return reply


def connect(server):
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60))


def begin(server, stack, route="completions", **body):
    """Sends a request, and reads nothing."""
    connection = stack.enter_context(connect(server))
    connection.request("POST", f"/v1/{route}", json.dumps(body))
    return connection


def expect_error(response, status, phrase):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert phrase in error["message"]
    return error
