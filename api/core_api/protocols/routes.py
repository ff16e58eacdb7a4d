"""The routes that generate nothing: models, token counts, and stored responses."""

import time
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response

from core.errors import InvalidRequestError
from core_api.errors import Json
from core_api.http_response import json_response
from core_api.protocols import tokens
from core_api.protocols.messages import CountRequest, count_tokens
from core_api.protocols.responses import ResponsesRequest, count_input_tokens
from core_api.service import Service


def add_model_routes(app: FastAPI, service: Service) -> None:
    """OpenAI and Anthropic use the same paths. Only Anthropic's clients send its version header."""
    created = int(time.time())

    def model_card(name: str, request: Request) -> Json:
        length = service.llm.max_model_len
        if "anthropic-version" not in request.headers:
            card = {"object": "model", "created": created, "owned_by": "core"}
            if adapter := service.adapters.get(name):
                card |= {"root": str(adapter.lora_path), "parent": service.names[0]}
            return {"id": name, **card, "max_model_len": length}
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC),
            "lifecycle": "active",
            "max_input_tokens": length,
            "max_tokens": length,
        }

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        names = [*service.names, *service.adapters]
        listing: Json = {"object": "list"}
        if "anthropic-version" in request.headers:
            listing = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response(listing | {"data": [model_card(name, request) for name in names]})

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str, request: Request) -> Response:
        return json_response(model_card(service.resolve_model(model), request))


def add_token_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/messages/count_tokens")
    async def count(request: CountRequest) -> Response:
        return json_response(await count_tokens(service, request))

    @app.post("/v1/responses/input_tokens")
    async def count_input(request: ResponsesRequest) -> Response:
        return json_response(await count_input_tokens(service, request))

    @app.post("/tokenize")
    async def tokenize(request: tokens.TokenizeRequest) -> Response:
        return json_response(await tokens.tokenize(service, request))

    @app.post("/detokenize")
    async def detokenize(request: tokens.DetokenizeRequest) -> Response:
        return json_response(await tokens.detokenize(service, request))


def add_store_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise InvalidRequestError("A stored response cannot be streamed again.", "stream")
        return Response(service.responses.get(response_id).body, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        service.responses.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
