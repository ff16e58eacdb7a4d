"""OpenAI's /v1/chat/completions."""

from core.errors import InvalidRequestError
from core_api.conversation import start_chat
from core_api.protocols.chat_builder import ChatBuilder
from core_api.protocols.chat_request import ChatRequest
from core_api.service import Service


async def answer_chat(service: Service, request: ChatRequest) -> ChatBuilder:
    model = service.resolve_model(request.model)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    options = request.options(
        logprobs=request.top_logprobs if request.logprobs else None,
        thinking_token_budget=request.thinking_budget,
    )
    generation, new_parser = await start_chat(service, request.conversation(), options)
    return ChatBuilder(service.llm, request, model, generation, new_parser)
