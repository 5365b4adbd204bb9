"""Ray Serve and Ray Data, on a local Ray with two CPU workers."""

import json
import os
import runpy
import socket
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from servers import MODEL, Server, expect_error
from warpfuse import InferenceEngine
from warpfuse.server import ServerSettings

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    # These keep Ray on the loopback address. Without a cluster file it would ask the clouds'
    # metadata services where it runs, even with its usage reports off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", os.fspath(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray
        from ray._private import ray_constants

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported too early"
        ray.init(
            "local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=10**8
        )
        yield ray
        ray.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class EndlessStream(threading.Thread):
    def __init__(self, server):
        super().__init__(daemon=True)
        self.url, self.replica, self.events, self.leaving = server.url, None, 0, False
        self.start()
        wait_until(lambda: self.events)

    def leave(self):
        self.leaving = True

    def run(self):
        body = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
        url = f"{self.url}/v1/completions"
        with suppress(httpx.HTTPError), httpx.stream("POST", url, json=body, timeout=120) as reply:
            self.replica = reply.headers["x-replica"]
            for _ in reply.iter_lines():
                self.events += 1
                if self.leaving:
                    return


def free_port():
    """Below those that the system and Ray hand out, so that it stays free while Ray starts."""
    for port in range(9000, 10_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    pytest.fail("no port is free")


@pytest.fixture(scope="module")
def proxy(ray):
    from ray import serve

    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    yield Server(f"http://127.0.0.1:{port}")
    serve.shutdown()


@contextmanager
def deployed(*arguments, **options):
    from ray import serve

    from warpfuse.server.ray_serve import application

    try:
        serve.run(application(*arguments, **options), name="test")
        yield
    finally:
        serve.delete("test")


def test_killing_a_replica_fails_only_its_own_requests(ray, proxy, quick_chat_folder):
    from warpfuse.server.ray_serve import application

    with pytest.raises(ValueError, match="no GPU"):
        application(quick_chat_folder)
    with InferenceEngine(quick_chat_folder, device="cpu") as engine:
        expected = engine.chat(HELLO, max_tokens=5).text
    client = proxy.client()
    options = {"device": "cpu", "max_context": 65536, "kv_cache_tokens": 2**20}
    settings = ServerSettings(model_name=MODEL)
    with (
        deployed(quick_chat_folder, replicas=2, settings=settings, **options),
        ExitStack() as exits,
    ):
        expect_error(proxy.post("completions", headers={"host": "rebind.example"}), 403, "host")
        streams = []
        while len(streams) < 4 or len({stream.replica for stream in streams}) < 2:
            streams.append(EndlessStream(proxy))
            exits.callback(streams[-1].leave)

        doomed = streams[0].replica
        [actor] = [
            x for x in ray.util.list_named_actors(all_namespaces=True) if doomed in x["name"]
        ]
        ray.kill(ray.get_actor(**actor))
        wait_until(lambda: not any(x.is_alive() for x in streams if x.replica == doomed))

        for _ in range(6):
            reply = client.chat.completions.create(
                model=MODEL, messages=HELLO, max_tokens=5, temperature=0
            )
            assert reply.choices[0].message.content == expected
        survivors = {stream: stream.events for stream in streams if stream.replica != doomed}
        wait_until(lambda: all(stream.events > count + 10 for stream, count in survivors.items()))

        exits.close()
        wait_until(lambda: not any(proxy.metrics()["kv_cache_tokens_used"] for _ in range(10)))


def test_a_deployment_takes_its_key_from_the_environment(proxy, quick_chat_folder, monkeypatch):
    monkeypatch.setenv("WARPFUSE_API_KEY", "secret")
    with deployed(quick_chat_folder, device="cpu"):
        expect_error(proxy.post("completions", json={"prompt": "a"}), 401, "API key")
        assert proxy.client(api_key="secret").models.list().data


def test_the_ray_data_example_continues_every_line(ray, quick_chat_folder, tmp_path, monkeypatch):
    prompts = ["2020-01-01", "null", "Grüße aus 東京", *(f"Line {index}" for index in range(20))]
    (tmp_path / "prompts.txt").write_text("\r\n".join(prompts), "utf-8-sig")
    paths = [quick_chat_folder, tmp_path / "prompts.txt", tmp_path / "out"]
    flags = ["--cpu", "--workers", "2", "--max-tokens", "4"]
    monkeypatch.setattr(sys, "argv", ["ray_data.py", *map(str, paths), *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_data.py"), run_name="__main__")

    lines = [
        line for file in (tmp_path / "out").iterdir() for line in file.read_bytes().splitlines()
    ]
    with InferenceEngine(quick_chat_folder, device="cpu") as engine:
        expected = dict(zip(prompts, engine.generate(prompts, max_tokens=4), strict=True))
    assert {row["prompt"]: row["text"] for row in map(json.loads, lines)} == expected
