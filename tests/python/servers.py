"""Runs `warpfuse serve` on a free port of the loopback address."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

MODEL = "test/model"
COMMAND = [sys.executable, "-m", "warpfuse", "serve"]


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None

    def client(self, kind=openai.OpenAI, api_key="none"):
        return kind(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=120)

    def post(self, route, **options):
        return httpx.post(f"{self.url}/v1/{route}", timeout=120, **options)

    def metrics(self):
        reply = httpx.get(f"{self.url}/metrics", timeout=120)
        families = text_string_to_metric_families(reply.text)
        return {
            "/".join([sample.name.removeprefix("warpfuse_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 60
        while not wanted.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, metrics
            time.sleep(0.01)
        return metrics

    def wait_until_idle(self):
        return self.wait_for(requests_running=0, requests_waiting=0, kv_cache_tokens_used=0)


@contextmanager
def serving(folder, *flags):
    """Also checks that the server logs no traceback."""
    command = [*COMMAND, folder, "--port", "0", "--model-name", MODEL, *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (address := re.search(r"at (http://127\.0\.0\.1:\d+)/v1", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield Server(address[1], process)
        finally:
            process.kill()
        log = process.stderr.read()
        assert "Traceback" not in log, log
