"""The routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.server.admission import Admission
from warpfuse.server.answer import Answer
from warpfuse.server.call import Call
from warpfuse.server.chat_completions import ChatCall, ChatRequest
from warpfuse.server.completions import CompletionCall, CompletionRequest
from warpfuse.server.errors import ApiError, as_api_error, json_response
from warpfuse.server.guards import check_host, check_key, check_model, read_body
from warpfuse.server.metrics import CONTENT_TYPE, Metrics
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json, M, parse

_Route = Callable[[Request], Awaitable[Response]]


class Routes:
    def __init__(self, engine: InferenceEngine, settings: ServerSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._metrics = Metrics(engine)
        self._admission = Admission(engine.info.max_batch + settings.max_queue)
        self._card: Json = {
            "id": settings.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "warpfuse",
            "max_model_len": engine.info.max_context,
        }

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        for method, path, route in (
            ("POST", "/v1/completions", self.completions),
            ("POST", "/v1/chat/completions", self.chat_completions),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
            ("GET", "/health", self.health),
            ("GET", "/metrics", self.metrics),
        ):
            needs_key = path not in ("/health", "/metrics")
            app.add_route(path, self._guarded(route, needs_key), [method], route.__name__)
        for kind in (ApiError, Error, HTTPException):
            app.add_exception_handler(kind, self.refuse)
        return app

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionRequest, CompletionCall)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatRequest, ChatCall)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        check_model(request.path_params["name"], self._settings)
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        self._engine.stats()  # raises if the engine has failed
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(self._metrics.text(self._admission.in_flight()), media_type=CONTENT_TYPE)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            error = ApiError(message, status=error.status_code)
        failure = as_api_error(error)
        self._metrics.count_error(failure.status)
        return failure.response()

    def _guarded(self, route: _Route, needs_key: bool) -> _Route:
        async def guarded(request: Request) -> Response:
            check_host(request, self._settings)
            if needs_key:
                check_key(request, self._settings.api_key)
            return await route(request)

        return guarded

    async def _generate(
        self,
        request: Request,
        model: type[M],
        call: Callable[[M, InferenceEngine, ServerSettings], Call],
    ) -> Response:
        body = await read_body(request, self._settings)

        def read() -> Call:
            return call(parse(model, body), self._engine, self._settings)

        return Answer(read, len(body), self._admission, self._metrics)
