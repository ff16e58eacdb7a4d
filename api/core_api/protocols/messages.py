"""Requests to Anthropic's /v1/messages, and their conversion to the common chat form."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from core import SamplingParams
from core.errors import InvalidRequestError
from core_api.conversation import Conversation, start_chat
from core_api.errors import Json
from core_api.protocols.fields import (
    CHAT_ONLY_FIELDS,
    Effort,
    Format,
    Items,
    Name,
    RequestModel,
    text_as_part,
)
from core_api.protocols.messages_builder import MessagesBuilder
from core_api.service import RequestOptions, Service, offload_if_large
from core_api.tools import Tool, ToolConfig


class Text(RequestModel):
    """A text content block."""

    type: Literal["text"]
    text: str


Texts = Annotated[Items[Text], text_as_part("text")]


class Thinking(RequestModel):
    """A block that holds the reasoning of an earlier turn."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(RequestModel):
    """A block that holds a tool call of an earlier turn."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(RequestModel):
    """A block that holds the result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False


Part = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


def _join_text(parts: list[Any]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, Text))


class Message(RequestModel):
    """One turn of the conversation, as a list of content blocks."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Part], text_as_part("text")]

    def to_chat(self) -> list[Json]:
        """Convert to OpenAI's chat format, in which each tool result is a separate message."""
        results, calls, reasoning = [], [], ""
        for part in self.content:
            if isinstance(part, ToolResult):
                text = "Error: " * part.is_error + _join_text(part.content)
                results.append({"role": "tool", "tool_call_id": part.tool_use_id, "content": text})
            elif isinstance(part, ToolUse):
                arguments = json.dumps(part.input, ensure_ascii=False)
                function = {"name": part.name, "arguments": arguments}
                calls.append({"id": part.id, "type": "function", "function": function})
            elif isinstance(part, Thinking):
                reasoning += part.thinking
        message: Json = {"role": self.role, "content": _join_text(self.content)}
        message |= {"tool_calls": calls} if calls else {}
        message |= {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
        return results if results and len(results) == len(self.content) else [*results, message]


class ClientTool(RequestModel):
    """The definition of a tool that the client runs."""

    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool = False


class ToolChoice(RequestModel):
    """Whether the model may, must or must not call tools."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(RequestModel):
    """Whether the model reasons before it answers."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"display": ("summarized",)}

    type: Literal["enabled", "disabled", "adaptive"]


class OutputConfig(RequestModel):
    """The output's format, and the reasoning effort."""

    format: Format = Format()
    effort: Effort | None = None


class CountRequest(RequestModel):
    """The body of a count_tokens request: every field that affects the prompt."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **CHAT_ONLY_FIELDS,
        "container": (),
        "mcp_servers": ([],),
    }

    model: str | None = None
    messages: Items[Message] = Field(min_length=1)
    system: Texts = []
    tools: Items[ClientTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}

    def conversation(self, service: Service) -> Conversation:
        messages = [{"role": "system", "content": _join_text(self.system)}] if self.system else []
        messages += [each for message in self.messages for each in message.to_chat()]
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        kind, parallel = self.tool_choice.type, not self.tool_choice.disable_parallel_tool_use
        if kind == "auto" or kind == "none":
            tool_config = ToolConfig(tools, kind, None, parallel)
        else:
            named = self.tool_choice.name if kind == "tool" else None
            tool_config = ToolConfig(tools, "required", named, parallel)
        conversation = Conversation(messages, tool_config, self._effort(service))
        last = messages[-1]
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        return replace(
            conversation,
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=prefilled,
        )

    def _effort(self, service: Service) -> str | None:
        mode, level = self.thinking and self.thinking.type, self.output_config.effort
        if mode == "disabled":
            return "none"
        if level not in (None, "high"):  # "high" is Anthropic's default
            return level
        thinks = mode == "enabled" or (mode == "adaptive" and service.llm.reasoning_syntax)
        return "medium" if thinks else None


class MessagesRequest(CountRequest):
    """The body of a Messages request."""

    max_tokens: int = Field(ge=1)
    stream: bool = False
    stop_sequences: Items[Annotated[str, Field(min_length=1)]] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    output_format: Format | None = None
    cache_salt: str = ""


async def answer_messages(service: Service, request: MessagesRequest) -> MessagesBuilder:
    model = service.resolve_model(request.model)
    if request.output_format and request.output_config.format.type != "text":
        message = "output_format and output_config.format conflict. Keep one."
        raise InvalidRequestError(message, "output_format")
    params = SamplingParams(
        **request.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}),
        stop=request.stop_sequences,
        structured_outputs=(request.output_format or request.output_config.format).constraint(
            "format"
        ),
    )
    options = RequestOptions(params, cache_salt=request.cache_salt)
    generation, new_parser = await start_chat(service, request.conversation(service), options)
    return MessagesBuilder(generation, request.stream, new_parser(), model, request.max_tokens)


async def count_tokens(service: Service, request: CountRequest) -> Json:
    service.resolve_model(request.model)
    chat = request.conversation(service)
    tokens = await offload_if_large(
        lambda: service.tokenize(chat.render(service.llm), False), chat.size
    )
    return {"input_tokens": len(tokens)}
