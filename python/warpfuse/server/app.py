"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.server.admission import Admission
from warpfuse.server.answer import Answer
from warpfuse.server.errors import ApiError
from warpfuse.server.exchange import Exchange, json_response
from warpfuse.server.guards import check_host, check_key, read_body
from warpfuse.server.limits import check_model
from warpfuse.server.metrics import CONTENT_TYPE, Metrics
from warpfuse.server.protocols import POST_ROUTES, read_request
from warpfuse.server.settings import ServerSettings
from warpfuse.server.validation import Json, decode

_Route = Callable[[Request, Exchange], Awaitable[Response]]

_PROBES = ("/health", "/metrics")  # they need no key, and are logged only if they fail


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
        for path in POST_ROUTES:
            app.add_route(path, self._guarded("POST", path, partial(self.post, path)), ["POST"])
        for path, route in (
            ("/v1/models", self.models),
            ("/v1/models/{name:path}", self.model),
            ("/health", self.health),
            ("/metrics", self.metrics),
        ):
            app.add_route(path, self._guarded("GET", path, route), ["GET"])
        app.add_exception_handler(HTTPException, self.no_route)
        if origins := self._settings.allow_origin:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )
        return app

    async def post(self, path: str, request: Request, exchange: Exchange) -> Response:
        body = await read_body(request, self._settings)
        return Answer(
            lambda: read_request(path, decode(body), self._engine, self._settings),
            len(body),
            self._admission,
            exchange,
        )

    async def models(self, request: Request, _: Exchange) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request, _: Exchange) -> Response:
        check_model(request.path_params["name"], self._settings)
        return json_response(self._card)

    async def health(self, request: Request, _: Exchange) -> Response:
        self._engine.stats()  # raises if the engine has failed
        return json_response({"status": "ok"})

    async def metrics(self, request: Request, _: Exchange) -> Response:
        return Response(self._metrics.text(self._admission.in_flight()), media_type=CONTENT_TYPE)

    async def no_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        exchange = Exchange(request, "(no route)", self._metrics)
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        response = exchange.refuse(ApiError(message, status=error.status_code))
        exchange.log()
        return response

    def _guarded(
        self, method: str, path: str, route: _Route
    ) -> Callable[[Request], Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            exchange = Exchange(request, f"{method} {path}", self._metrics)
            try:
                check_host(request, self._settings)
                if path not in _PROBES:
                    check_key(request, self._settings.api_key)
                response = await route(request, exchange)
                if path in _PROBES or isinstance(response, Answer):  # which logs when it ends
                    return response
            except (ApiError, Error) as error:
                response = exchange.refuse(error)
            exchange.status = response.status_code
            exchange.log()
            return response

        return guarded
