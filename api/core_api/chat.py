"""/v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from core import AsyncLLM, CompletionOutput, Logprob, RequestOutput
from core.errors import InvalidRequestError
from core_api.replies import Json, Reply, finite
from core_api.requests import GenerationRequest, either, tokenize


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[dict[str, Any]] | None, either("text or a list of parts")] = None


class ChatRequest(GenerationRequest):
    messages: list[Message]
    max_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False


async def answer_chat(llm: AsyncLLM, request: ChatRequest, model: str) -> Reply:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    for index, message in enumerate(request.messages):
        if message.content is None and message.role != "assistant":
            raise InvalidRequestError(f"messages.{index}.content is required.", "messages")
    messages = [message.model_dump() for message in request.messages]
    (prompt,) = await tokenize(
        lambda: llm.render_chat(
            messages,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            chat_template_kwargs=request.chat_template_kwargs,
        ),
        characters=sum(len(str(message.content)) for message in request.messages),
    )
    prompt["cache_salt"] = request.cache_salt

    request.check_room(len(prompt["prompt_token_ids"]), llm.max_model_len)
    logprobs = request.top_logprobs if request.logprobs else None
    params = request.sampling_params(logprobs=logprobs)
    return _Chat(llm, request, model, llm.generate(prompt, params, priority=request.priority))


class _Chat(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
    _request: ChatRequest

    def content(
        self, index: int, prompt: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Json:
        message = ({} if self._request.stream else {"role": "assistant"}) | {"content": choice.text}
        logprobs = None
        if choice.logprobs is not None:
            scored = zip(choice.token_ids, choice.logprobs, strict=True)
            logprobs = {"content": [self._position(token, position) for token, position in scored]}
        return {"delta" if self._request.stream else "message": message, "logprobs": logprobs}

    def _position(self, token: int, position: dict[int, Logprob]) -> Json:
        def entry(token: int) -> Json:
            assert self._tokenizer  # there is no chat without one
            score, data = position[token], self._tokenizer.token_bytes(token)
            return {
                "token": score.decoded_token,
                "logprob": finite(score.logprob),
                "bytes": [*data],
            }

        top = self._request.top_logprobs
        ranked = sorted(position, key=lambda i: (position[i].rank, i))[:top]
        return entry(token) | {"top_logprobs": [*map(entry, ranked)]}
