#!/usr/bin/env python3
"""Measures what `warpfuse serve` costs: the rate of many streams, and the time to the first token.

The same requests go to the engine in this process, and then from here to a server in another. The
model needs a tokenizer for its whole vocabulary, since a token without text sends no event.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from statistics import median
from typing import Any

from benchmarking.worker import PROMPT_TOKENS, STEPS
from warpfuse import InferenceEngine

LONE_RUNS = 30


def make_prompts(count: int, size: int) -> list[list[int]]:
    return [random.choices(range(100, 10_000), k=size) for _ in range(count)]


def time_engine(
    model: str, streams: int, size: int, runs: int, options: dict[str, Any]
) -> tuple[float, float]:
    """Tokens per second of all streams, and seconds to the first token of a lone one."""
    with InferenceEngine(model, speculate=0) as engine:
        rates, firsts = [], []
        brief: dict[str, Any] = options | {"max_tokens": 2}
        for _ in range(1 + runs):
            start = time.perf_counter()
            engine.complete(make_prompts(streams, size), progress=False, **options)
            rates.append(streams * options["max_tokens"] / (time.perf_counter() - start))
        for prompt in make_prompts(LONE_RUNS, size):
            start = time.perf_counter()
            with engine.stream(prompt, **brief) as stream:
                next(stream, None)
                firsts.append(time.perf_counter() - start)
                assert stream.completion.finish_reason == "length"
    return median(rates[1:]), median(firsts)


async def request(port: int, body: dict[str, Any]) -> float:
    """Gives the seconds to the first event. It parses nothing, so as to take little of a core."""
    content = json.dumps(body | {"stream": True}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    start = time.perf_counter()
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    await reader.readuntil(b"data: ")
    first = time.perf_counter() - start
    if b'"finish_reason":"length"' not in await reader.read():
        sys.exit("a request failed")
    writer.close()
    return first


async def time_clients(
    port: int, streams: int, size: int, runs: int, options: dict[str, Any]
) -> tuple[float, float]:
    rates = []
    for _ in range(1 + runs):
        bodies = [options | {"prompt": prompt} for prompt in make_prompts(streams, size)]
        start = time.perf_counter()
        await asyncio.gather(*(request(port, body) for body in bodies))
        rates.append(streams * options["max_tokens"] / (time.perf_counter() - start))
    lone = [options | {"prompt": each, "max_tokens": 2} for each in make_prompts(LONE_RUNS, size)]
    return median(rates[1:]), median([await request(port, body) for body in lone])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=PROMPT_TOKENS, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=STEPS, help="tokens in each reply")
    parser.add_argument("--runs", type=int, default=5, help="after one to warm up")
    arguments = parser.parse_args()
    options = {"max_tokens": arguments.tokens, "temperature": 0, "ignore_eos": True}
    load = arguments.streams, arguments.prompt, arguments.runs, options

    own_rate, own_first = time_engine(arguments.model, *load)
    flags = ["--port=0", "--speculate=0"]
    command = [sys.executable, "-m", "warpfuse", "serve", arguments.model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ports = (re.search(r":(\d+)/v1$", line) for line in server.stderr or ())
            port = next(filter(None, ports), None) or sys.exit("the server did not start")
            rate, first = asyncio.run(time_clients(int(port[1]), *load))
        finally:
            server.terminate()
    print(f"tokens/s: engine {own_rate:.0f}, server {rate:.0f} ({rate / own_rate:.0%})")
    print(f"first token, ms: engine {own_first * 1e3:.2f}, server {first * 1e3:.2f}")


if __name__ == "__main__":
    main()
