"""The HTTP protocols: for each, a request model, a handler and a response builder."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import BaseModel

from core_api.http_response import BodyBuilder
from core_api.protocols.chat import answer_chat
from core_api.protocols.chat_request import ChatRequest
from core_api.protocols.completions import CompletionRequest, answer_completion
from core_api.protocols.messages import MessagesRequest, answer_messages
from core_api.protocols.pooling import (
    answer_classify,
    answer_embeddings,
    answer_rerank,
    answer_score,
)
from core_api.protocols.pooling_requests import (
    ClassifyRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
)
from core_api.protocols.responses import ResponsesRequest, answer_responses
from core_api.service import Service


class Route(NamedTuple):
    """An endpoint that runs the model: its request model, and the handler that admits it."""

    request: type[BaseModel]
    handler: Callable[[Service, Any], Awaitable[BodyBuilder]]


GENERATION_ROUTES = {
    "/v1/chat/completions": Route(ChatRequest, answer_chat),
    "/v1/completions": Route(CompletionRequest, answer_completion),
    "/v1/messages": Route(MessagesRequest, answer_messages),
    "/v1/responses": Route(ResponsesRequest, answer_responses),
}
POOLING_ROUTES = {
    "/v1/embeddings": Route(EmbeddingRequest, answer_embeddings),
    "/classify": Route(ClassifyRequest, answer_classify),
    **dict.fromkeys(("/score", "/v1/score"), Route(ScoreRequest, answer_score)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Route(RerankRequest, answer_rerank)),
}
MODEL_ROUTES = GENERATION_ROUTES | POOLING_ROUTES
