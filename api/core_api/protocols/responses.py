"""Requests to OpenAI's /v1/responses. Nothing is stored, so each carries the whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from core import SamplingParams
from core.errors import InvalidRequestError
from core_api.conversation import Conversation, start_chat
from core_api.errors import Json
from core_api.protocols.chat import Function
from core_api.protocols.fields import (
    CHAT_ONLY_FIELDS,
    Effort,
    Format,
    Items,
    RequestModel,
    either,
    text_as_part,
)
from core_api.protocols.responses_builder import ResponsesBuilder
from core_api.service import RequestOptions, Service
from core_api.tools import ToolConfig

_SAMPLING = {"temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "top_p", "tool_choice", "tools"),
}


class Text(RequestModel):
    """A text part of an input item."""

    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


Texts = Annotated[Items[Text], text_as_part("input_text")]


def _join_text(parts: list[Text]) -> str:
    return "\n".join(part.text for part in parts)


class Message(RequestModel):
    """An input item that is a message."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class Thoughts(RequestModel):
    """An input item that holds the reasoning of an earlier turn."""

    type: Literal["reasoning"]
    content: Texts = []


class Call(RequestModel):
    """An input item that holds a function call of an earlier turn."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class Result(RequestModel):
    """An input item that holds the result of a function call."""

    type: Literal["function_call_output"]
    call_id: str
    output: Texts


Item = Annotated[
    Message | Thoughts | Call | Result,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]
_AsUser = BeforeValidator(lambda v: [{"role": "user", "content": v}] if isinstance(v, str) else v)


class FunctionTool(Function):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: Literal["function"]


class TextConfig(RequestModel):
    """The format of the output's text."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"verbosity": ("medium",)}

    format: Format = Format()


class ReasoningConfig(RequestModel):
    """How much the model reasons before it answers."""

    effort: Effort | None = None


class ResponsesRequest(RequestModel):
    """The body of a Responses request."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **CHAT_ONLY_FIELDS,
        **dict.fromkeys(("conversation", "moderation", "prompt"), ()),
        **dict.fromkeys(("max_tokens", "max_tool_calls"), ()),
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    model: str | None = None
    input: Annotated[Items[Item], _AsUser, Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[FunctionTool] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | FunctionTool,
        either('"auto", "none", "required" or {"type": "function", "name": ...}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[Literal["reasoning.encrypted_content"]] = []
    metadata: dict[str, str] = {}
    stream: bool = False
    max_output_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    priority: int = 0
    cache_salt: str = ""
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        tools, choice = [each.tool() for each in self.tools], self.tool_choice
        if isinstance(choice, str):
            tool_config = ToolConfig(tools, choice, None, self.parallel_tool_calls)
        else:
            tool_config = ToolConfig(tools, "required", choice.name)
        effort = self.reasoning.effort
        return Conversation(self._messages(), tool_config, effort, self.chat_template_kwargs)

    def _messages(self) -> list[Json]:
        """Convert to OpenAI's chat format, merging a turn's reasoning, text and call items."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if isinstance(item, Result):
                text = _join_text(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
                continue
            if isinstance(item, Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _join_text(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            turn = messages[-1]
            if isinstance(item, Call):
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(call)
            elif isinstance(item, Thoughts):
                turn["reasoning"] = turn["reasoning_content"] = _join_text(item.content)
            else:
                turn["content"] += "\n" * bool(turn["content"]) + _join_text(item.content)
        return messages


async def answer_responses(service: Service, request: ResponsesRequest) -> ResponsesBuilder:
    model = service.resolve_model(request.model)
    if request.previous_response_id:
        message = "This server stores no responses. Send the earlier items in input."
        raise InvalidRequestError(message, "previous_response_id")
    params = SamplingParams(
        **request.model_dump(include=_SAMPLING),
        max_tokens=request.max_output_tokens,
        structured_outputs=request.text.format.constraint("text.format"),
    )
    echoed = {"model": model} | request.model_dump(include=_ECHOED)
    options = RequestOptions(params, request.priority, request.cache_salt, "max_output_tokens")
    generation, new_parser = await start_chat(service, request.conversation(), options)
    return ResponsesBuilder(generation, request.stream, new_parser(), echoed)
