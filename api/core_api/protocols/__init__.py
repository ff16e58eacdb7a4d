"""The HTTP protocols: for each, a request model, a handler and a response builder."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import BaseModel

from core_api.http_response import ResponseBuilder
from core_api.protocols.chat import answer_chat
from core_api.protocols.chat_request import ChatRequest
from core_api.protocols.completions import CompletionRequest, answer_completion
from core_api.protocols.messages import MessagesRequest, answer_messages
from core_api.protocols.responses import ResponsesRequest, answer_responses
from core_api.service import Service


class Route(NamedTuple):
    """A generation endpoint: its request model, and the handler that starts generating."""

    request: type[BaseModel]
    handler: Callable[[Service, Any], Awaitable[ResponseBuilder]]


GENERATION_ROUTES = {
    "/v1/chat/completions": Route(ChatRequest, answer_chat),
    "/v1/completions": Route(CompletionRequest, answer_completion),
    "/v1/messages": Route(MessagesRequest, answer_messages),
    "/v1/responses": Route(ResponsesRequest, answer_responses),
}
