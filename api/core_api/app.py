"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import core
from core.errors import CoreError
from core_api.errors import Json, describe, retry_later
from core_api.guard import Guard
from core_api.metrics import Metrics
from core_api.protocols import GENERATING, Route, tokens
from core_api.protocols.messages import CountRequest, count_tokens
from core_api.replies import Reply, json_response
from core_api.service import Service
from core_api.settings import ServeSettings


def create_app(service: Service, settings: ServeSettings) -> FastAPI:
    # The interactive pages are off because they load their scripts from another host.
    app = FastAPI(title="Core", version=core.__version__, docs_url=None, redoc_url=None)
    metrics = Metrics(service)
    app.add_middleware(Guard, settings=settings, statuses=metrics.statuses)
    if settings.allowed_origins:  # outside the guard, since a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["Retry-After"],
        )
    for kind in (CoreError, RequestValidationError, ValidationError, HTTPException):
        app.add_exception_handler(kind, _handle)
    for path, route in GENERATING.items():
        _add_generating(app, service, path, route)
    _add_lookups(app, service)
    _add_operations(app, service, metrics)
    return app


async def _handle(request: Request, error: Exception) -> Response:
    return describe(error).response(request.scope["path"])


def _add_generating(app: FastAPI, service: Service, path: str, route: Route) -> None:
    async def generate(request: Any) -> Response:
        return Reply(await route.answer(service, request))

    generate.__annotations__["request"] = route.request
    app.post(path, name=route.answer.__name__)(generate)


def _add_lookups(app: FastAPI, service: Service) -> None:
    facts = {"created": int(time.time()), "owned_by": "core"}

    def card(name: str) -> Json:
        return {"id": name, "object": "model", **facts, "max_model_len": service.llm.max_model_len}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in service.names]})

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str) -> Response:
        return json_response(card(service.resolve(model)))

    @app.post("/v1/messages/count_tokens")
    async def count(request: CountRequest) -> Response:
        return json_response(await count_tokens(service, request))

    @app.post("/tokenize")
    async def tokenize(request: tokens.TokenizeRequest) -> Response:
        return json_response(await tokens.tokenize(service, request))

    @app.post("/detokenize")
    async def detokenize(request: tokens.DetokenizeRequest) -> Response:
        return json_response(await tokens.detokenize(service, request))


def _add_operations(app: FastAPI, service: Service, metrics: Metrics) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        service.llm.check_health()
        return Response()

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready")
    async def ready() -> Response:
        service.llm.check_health()
        if service.draining:
            raise retry_later(503, "The server is shutting down.", 5)
        if not service.llm.ready:
            raise retry_later(503, "The engine is restarting.", 5)
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": core.__version__})

    @app.get("/metrics")
    async def scrape() -> Response:
        return metrics.response()
