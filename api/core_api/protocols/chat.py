"""OpenAI's /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from core import AsyncLLM, Logprob
from core.errors import InvalidRequestError
from core.parsers import CallArguments, CallStart, Content, Event, Reasoning
from core_api.conversation import Conversation, TurnParser, start_chat
from core_api.errors import Json
from core_api.generation import ChoiceDelta, OutputStream
from core_api.protocols.blocks import to_blocks
from core_api.protocols.choices import ChoicesBuilder, finite
from core_api.protocols.fields import Effort, Items, Name, RequestModel, either
from core_api.protocols.generation_request import GenerationRequest
from core_api.service import Service
from core_api.tools import Tool, ToolConfig


class Message(RequestModel):
    """One message of a chat. Extra fields, such as `tool_calls`, are passed on to the template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | Items[Json] | None, either("text or a list of parts")] = None

    def to_chat(self, index: int) -> Json:
        if self.content is None and self.role not in ("assistant", "function"):
            raise InvalidRequestError(f"messages.{index}.content is required.", "messages")
        return {"role": self.role, "content": self.content, **(self.model_extra or {})}


class Function(RequestModel):
    """The definition of a function that the model may call."""

    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(RequestModel):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: Literal["function"] = "function"
    function: Function


class Chat(RequestModel):
    """The fields that make up a chat prompt. /tokenize takes them too."""

    messages: Items[Message]
    tools: Items[FunctionTool] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | FunctionTool,
        either('"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        tools, choice = [each.function.tool() for each in self.tools], self.tool_choice
        if isinstance(choice, str):
            tool_config = ToolConfig(tools, choice, None, self.parallel_tool_calls)
        else:
            tool_config = ToolConfig(tools, "required", choice.function.name)
        return Conversation(
            [message.to_chat(index) for index, message in enumerate(self.messages)],
            tool_config,
            self.reasoning_effort,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
        )


class ChatRequest(GenerationRequest, Chat):
    """The body of a chat completion request."""

    max_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    include_reasoning: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False


async def answer_chat(service: Service, request: ChatRequest) -> ChoicesBuilder:
    model = service.resolve_model(request.model)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    options = request.options(logprobs=request.top_logprobs if request.logprobs else None)
    generation, new_parser = await start_chat(service, request.conversation(), options)
    return _ChatBuilder(service.llm, request, model, generation, new_parser)


def _tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _reasoning_fields(text: str) -> Json:
    """Reasoning is sent twice: under vLLM's field name, and under DeepSeek's."""
    return {"reasoning": text, "reasoning_content": text}


class _ChatBuilder(ChoicesBuilder):
    """Formats a generation as a chat completion, or as its stream of chunks."""

    id_prefix, object_name, chunk_object_name = (
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
    )
    first_chunk: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
    _request: ChatRequest

    def __init__(
        self,
        llm: AsyncLLM,
        request: ChatRequest,
        model: str,
        generation: OutputStream,
        new_parser: Callable[[], TurnParser],
    ) -> None:
        super().__init__(llm, request, model, generation)
        self._parsers = defaultdict[int, TurnParser](new_parser)
        self._calls_sent = defaultdict[int, int](int)

    def reasoning_tokens(self) -> int:
        return sum(parser.reasoning_tokens for parser in self._parsers.values())

    def content(self, delta: ChoiceDelta) -> list[Json]:
        parser, output = self._parsers[delta.index], delta.output
        events = parser.parse(output)
        if not self._request.include_reasoning:
            events = [event for event in events if not isinstance(event, Reasoning)]
        if self.stream:
            changes = [self._delta_fields(delta.index, event) for event in events] or [
                {"content": ""}
            ]
            parts: list[Json] = [{"delta": change, "logprobs": None} for change in changes]
        else:
            parts = [{"message": self._message(parser, events), "logprobs": None}]
        if output.logprobs is not None:
            scored = zip(output.token_ids, output.logprobs, strict=True)
            parts[-1]["logprobs"] = {"content": [self._token_logprobs(*each) for each in scored]}
        cut_short = isinstance(output.stop_reason, str)
        if output.finish_reason == "stop" and parser.num_calls and not cut_short:
            parts[-1]["finish_reason"] = "tool_calls"
        return parts

    def _delta_fields(self, index: int, event: Event) -> Json:
        match event:
            case Content(text):
                return {"content": text}
            case Reasoning(text):
                return _reasoning_fields(text)
            case CallStart(name):
                self._calls_sent[index] += 1
                call = _tool_call(self._parsers[index].call_id(), name, "")
            case CallArguments(text):
                call = {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls_sent[index] - 1, **call}]}

    def _message(self, parser: TurnParser, events: list[Event]) -> Json:
        blocks = to_blocks(parser, events)
        text = "".join(block.text for block in blocks if block.kind == "text")
        message: Json = {"role": "assistant", "content": text or (None if parser.num_calls else "")}
        if reasoning := "".join(block.text for block in blocks if block.kind == "reasoning"):
            message |= _reasoning_fields(reasoning)
        if calls := [_tool_call(b.call_id, b.name, b.text) for b in blocks if b.kind == "call"]:
            message["tool_calls"] = calls
        return message

    def _token_logprobs(self, token: int, position: dict[int, Logprob]) -> Json:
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
