"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, HTTPException, Response

import core
from core import AsyncLLM
from core_api import errors
from core_api.chat import ChatRequest, answer_chat
from core_api.completions import CompletionRequest, answer_completion
from core_api.replies import json_response


def create_app(llm: AsyncLLM, names: list[str]) -> FastAPI:
    # The interactive pages are off because they load their scripts from another host.
    app = FastAPI(title="Core", version=core.__version__, docs_url=None, redoc_url=None)
    errors.install(app)
    started = int(time.time())

    def resolve(model: str | None) -> str:
        if model and model not in names:
            raise errors.UnknownModelError(model, names)
        return model or names[0]

    def card(name: str) -> dict[str, Any]:
        facts = {"created": started, "owned_by": "core", "max_model_len": llm.max_model_len}
        return {"id": name, "object": "model", **facts}

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        llm.check_health()
        return Response()

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready")
    async def ready() -> Response:
        llm.check_health()
        if not llm.ready:
            raise HTTPException(503, "The engine is restarting.", {"Retry-After": "5"})
        return Response()

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str) -> Response:
        return json_response(card(resolve(model)))

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        return await answer_completion(llm, request, resolve(request.model))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        return await answer_chat(llm, request, resolve(request.model))

    return app
