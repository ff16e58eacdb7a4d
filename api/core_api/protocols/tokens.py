"""vLLM's /tokenize and /detokenize."""

from typing import Any, ClassVar

from pydantic import StrictInt

from core.errors import InvalidRequestError
from core_api.errors import Json
from core_api.protocols.chat_request import Chat, Message
from core_api.protocols.fields import Items, RequestModel
from core_api.service import Service, offload_if_large


class TokenizeRequest(Chat):
    """The body of a /tokenize request: either a prompt or a chat."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"chat_template": ()}

    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestModel):
    """The body of a /detokenize request."""

    model: str | None = None
    tokens: Items[StrictInt]


async def tokenize(service: Service, request: TokenizeRequest) -> Json:
    service.resolve_model(request.model)
    llm, prompt, chat = service.llm, request.prompt, request.conversation()
    if (prompt is None) != bool(request.messages):
        raise InvalidRequestError("Send either prompt or messages.", "prompt")
    special = request.add_special_tokens

    def work() -> Json:
        text = chat.render(llm) if prompt is None else prompt
        tokens = service.tokenize(text, prompt is not None if special is None else special)
        assert llm.tokenizer
        names = [*map(llm.tokenizer.token_text, tokens)] if request.return_token_strs else None
        body = {"count": len(tokens), "max_model_len": llm.max_model_len}
        return body | {"tokens": tokens, "token_strs": names}

    return await offload_if_large(work, len(prompt or "") + chat.size)


async def detokenize(service: Service, request: DetokenizeRequest) -> Json:
    service.resolve_model(request.model)
    if not (tokenizer := service.llm.tokenizer):
        raise InvalidRequestError("There is no tokenizer. Start with --tokenizer.")
    for token in (min(request.tokens, default=0), max(request.tokens, default=0)):
        if not 0 <= token < tokenizer.size:
            message = f"tokens has the id {token}, but ids run from 0 to {tokenizer.size - 1}."
            raise InvalidRequestError(message, "tokens")
    return {
        "prompt": await offload_if_large(
            lambda: tokenizer.decode_long(request.tokens), len(request.tokens)
        )
    }
