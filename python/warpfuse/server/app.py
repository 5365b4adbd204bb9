"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from warpfuse.engine import InferenceEngine
from warpfuse.errors import Error
from warpfuse.server.answer import Answer
from warpfuse.server.call import Call, Json, check_model
from warpfuse.server.chat_completions import ChatCall
from warpfuse.server.completions import CompletionCall
from warpfuse.server.errors import ApiError, json_response
from warpfuse.server.fields import Fields
from warpfuse.server.guards import check_key, read_json
from warpfuse.server.metrics import CONTENT_TYPE, Metrics
from warpfuse.server.settings import ServerSettings


class Routes:
    def __init__(self, engine: InferenceEngine, settings: ServerSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._metrics = Metrics(engine)
        self._capacity = engine.info.max_batch + settings.max_queue
        self._card: Json = {
            "id": settings.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "warpfuse",
            "max_model_len": engine.info.max_context,
        }

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/chat/completions", self.chat_completions, ["POST"])
        app.add_route("/v1/models", self.models)
        app.add_route("/v1/models/{name:path}", self.model)
        app.add_route("/health", self.health)
        app.add_route("/metrics", self.metrics)
        for kind in (ApiError, Error, HTTPException):
            app.add_exception_handler(kind, self.refuse)
        return app

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionCall)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatCall)

    async def models(self, request: Request) -> Response:
        check_key(request, self._settings.api_key)
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        check_key(request, self._settings.api_key)
        check_model(request.path_params["name"], self._settings)
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        self._engine.stats()  # raises if the engine has failed
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path[:200]}"
            error = ApiError(message, status=error.status_code)
        failure = error if isinstance(error, ApiError) else ApiError(str(error), status=503)
        self._metrics.count_error(failure.status)
        return failure.response()

    async def _generate(self, request: Request, kind: type[Call]) -> Response:
        check_key(request, self._settings.api_key)
        body = await read_json(request, self._settings.max_body_bytes)
        call = kind(Fields(body), self._engine, self._settings)
        if call.choice_count > (most := min(self._settings.max_choices, self._capacity)):
            raise ApiError(f"n times the number of prompts must be at most {most}", param="n")
        return Answer(call, self._metrics, self._capacity)
