"""Each protocol's requests and answers. All of them run through `Service`."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import BaseModel

from core_api.protocols.chat import ChatRequest, answer_chat
from core_api.protocols.completions import CompletionRequest, answer_completion
from core_api.protocols.messages import MessagesRequest, answer_messages
from core_api.protocols.responses import ResponsesRequest, answer_responses
from core_api.replies import Answer
from core_api.service import Service


class Route(NamedTuple):
    request: type[BaseModel]
    answer: Callable[[Service, Any], Awaitable[Answer]]


GENERATING = {
    "/v1/chat/completions": Route(ChatRequest, answer_chat),
    "/v1/completions": Route(CompletionRequest, answer_completion),
    "/v1/messages": Route(MessagesRequest, answer_messages),
    "/v1/responses": Route(ResponsesRequest, answer_responses),
}
