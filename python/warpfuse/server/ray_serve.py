"""The server as a Ray Serve deployment, with one replica on each GPU. It needs the `ray` extra."""

import os
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpfuse import _native
from warpfuse.engine import InferenceEngine
from warpfuse.server import ServerSettings, create_app

_DRAIN_SECONDS = 60
_DEFAULT_MAX_BATCH: int = _native.EngineOptions()["max_batch"]


def application(
    model: str | os.PathLike[str],
    *,
    replicas: int | None = None,
    settings: ServerSettings | None = None,
    **engine_options: Any,
) -> Any:
    """What `ray.serve.run` takes. Every node must be able to find `model`.

    By default there is a replica for each GPU of the cluster. With `device="cpu"` there is one, and
    each takes `threads` cores.
    """
    model = os.fspath(model)
    settings = settings or ServerSettings(model_name=model)
    if engine_options.setdefault("device", "cuda") == "cpu":
        resources = {"num_cpus": engine_options.setdefault("threads", 1)}
    else:
        resources = {"num_gpus": 1}
    if replicas is None:
        replicas = _count_gpus() if "num_gpus" in resources else 1

    # Beyond the app's own limit, so that a full queue is its 429 and not a wait in Ray's.
    capacity = engine_options.get("max_batch", _DEFAULT_MAX_BATCH) + settings.max_queue
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="warpfuse",
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=2 * capacity,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
    )
    return deployment.bind(model, settings, engine_options)


def _count_gpus() -> int:
    if not ray.is_initialized():
        ray.init()
    if count := int(ray.cluster_resources().get("GPU", 0)):
        return count
    raise ValueError('the cluster has no GPU; pass device="cpu", or `replicas` to wait for some')


class Replica:
    def __init__(self, model: str, settings: ServerSettings, options: dict[str, Any]) -> None:
        self._engine = InferenceEngine(model, **options)
        self._settings = replace(settings)  # with no key so far, it takes this node's variable

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._engine, self._settings)
        header = (b"x-replica", serve.get_replica_context().replica_id.unique_id.encode())

        async def signed(scope: Scope, receive: Receive, send: Send) -> None:
            async def sign(message: Message) -> None:
                if message["type"] == "http.response.start":
                    message = {**message, "headers": [*message["headers"], header]}
                await send(message)

            await app(scope, receive, sign)

        return signed

    def check_health(self) -> None:
        """Ray replaces a replica whose engine has failed."""
        self._engine.stats()
