"""The FastAPI app and its routes."""

import sys
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import core
from core.errors import CoreError
from core_api.access_log import ID_HEADERS, AccessLogMiddleware
from core_api.errors import ApiError, as_api_error, retry_later
from core_api.http_response import GenerationResponse, json_response
from core_api.lora import add_lora_routes
from core_api.metrics import Metrics
from core_api.middleware import AccessMiddleware
from core_api.page.files import PageFilesMiddleware
from core_api.page.routes import add_page_routes
from core_api.protocols import MODEL_ROUTES, Route
from core_api.protocols.routes import add_model_routes, add_store_routes, add_token_routes
from core_api.rollout_routes import add_rollout_routes
from core_api.service import Service
from core_api.settings import ServeSettings

if TYPE_CHECKING:
    from core_api.tracing import Tracer


def create_app(
    service: Service,
    settings: ServeSettings,
    max_requests: int = sys.maxsize,
    tracer: "Tracer | None" = None,
) -> FastAPI:
    # The interactive pages are off because they load their scripts from another host.
    app = FastAPI(title="Core", version=core.__version__, docs_url=None, redoc_url=None)
    metrics = Metrics(service)
    app.add_middleware(
        AccessMiddleware,
        service=service,
        settings=settings,
        max_requests=max_requests,
        statuses=metrics.statuses,
    )
    # What is added later runs earlier. Neither the page's files nor a preflight need an API key.
    if settings.ui:
        app.add_middleware(PageFilesMiddleware)
        add_page_routes(app, service)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["Retry-After", *ID_HEADERS],
        )
    app.add_middleware(AccessLogMiddleware, log_successes=settings.access_log, tracer=tracer)
    for kind in (CoreError, RequestValidationError, ValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    for status in (404, 405):
        app.add_exception_handler(status, _no_route_response)
    for path, route in MODEL_ROUTES.items():
        _add_generation_route(app, service, path, route)
    add_model_routes(app, service)
    add_token_routes(app, service)
    add_lora_routes(app, service, settings)
    add_store_routes(app, service)
    _add_operations_routes(app, service, metrics)
    if settings.server_dev_mode:
        add_rollout_routes(app, service)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope["path"])


async def _no_route_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = f"{request.method} {request.scope['path'][:200]}"
    message = f"There is no route {asked}. /openapi.json lists those that this server has."
    failure = ApiError(error.status_code, message, headers=error.headers)
    return await _error_response(request, failure)


def _add_generation_route(app: FastAPI, service: Service, path: str, route: Route) -> None:
    async def generate(request: Any) -> Response:
        return GenerationResponse(await route.handler(service, request))

    generate.__annotations__["request"] = route.request
    app.post(path, name=route.handler.__name__)(generate)


def _add_operations_routes(app: FastAPI, service: Service, metrics: Metrics) -> None:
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
        if not service.llm.ready and service.llm.is_sleeping():
            raise retry_later(503, "The engine is asleep.", 5)
        if not service.llm.ready:
            raise retry_later(503, "The engine is recovering from a failure.", 5)
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": core.__version__})

    @app.get("/metrics")
    async def scrape() -> Response:
        return metrics.response()
