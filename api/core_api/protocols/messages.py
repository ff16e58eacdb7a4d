"""Anthropic's /v1/messages: its requests."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from core import SamplingParams
from core.errors import InvalidRequestError
from core_api.conversation import Conversation, converse
from core_api.errors import Json
from core_api.protocols.fields import CHAT_OPTIONS, Body, Effort, Format, Items, Name, or_text
from core_api.protocols.messages_answer import MessageAnswer
from core_api.service import Order, Service, aside
from core_api.tools import Offer, Tool


class Text(Body):
    type: Literal["text"]
    text: str


Texts = Annotated[Items[Text], or_text("text")]


class Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False


Part = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


def _joined(parts: list[Any]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, Text))


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Part], or_text("text")]

    def plain(self) -> list[Json]:
        """In OpenAI's form, where each result of a tool is a message of its own."""
        results, calls, thoughts = [], [], ""
        for part in self.content:
            if isinstance(part, ToolResult):
                text = "Error: " * part.is_error + _joined(part.content)
                results.append({"role": "tool", "tool_call_id": part.tool_use_id, "content": text})
            elif isinstance(part, ToolUse):
                arguments = json.dumps(part.input, ensure_ascii=False)
                function = {"name": part.name, "arguments": arguments}
                calls.append({"id": part.id, "type": "function", "function": function})
            elif isinstance(part, Thinking):
                thoughts += part.thinking
        message: Json = {"role": self.role, "content": _joined(self.content)}
        message |= {"tool_calls": calls} if calls else {}
        message |= {"reasoning": thoughts, "reasoning_content": thoughts} if thoughts else {}
        return results if results and len(results) == len(self.content) else [*results, message]


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"display": ("summarized",)}

    type: Literal["enabled", "disabled", "adaptive"]


class OutputConfig(Body):
    format: Format = Format()
    effort: Effort | None = None


class CountRequest(Body):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **CHAT_OPTIONS,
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
        messages = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        messages += [each for message in self.messages for each in message.plain()]
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        kind, parallel = self.tool_choice.type, not self.tool_choice.disable_parallel_tool_use
        if kind == "auto" or kind == "none":
            offer = Offer(tools, kind, None, parallel)
        else:
            named = self.tool_choice.name if kind == "tool" else None
            offer = Offer(tools, "required", named, parallel)
        conversation = Conversation(messages, offer, self._effort(service))
        last = messages[-1]
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        return replace(
            conversation, variables=self.chat_template_kwargs, continue_final_message=prefilled
        )

    def _effort(self, service: Service) -> str | None:
        mode, level = self.thinking and self.thinking.type, self.output_config.effort
        if mode == "disabled":
            return "none"
        if level not in (None, "high"):  # which is the default here
            return level
        thinks = mode == "enabled" or (mode == "adaptive" and service.llm.reasoning_syntax)
        return "medium" if thinks else None


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=1)
    stream: bool = False
    stop_sequences: Items[Annotated[str, Field(min_length=1)]] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    output_format: Format | None = None
    cache_salt: str = ""


async def answer_messages(service: Service, request: MessagesRequest) -> MessageAnswer:
    model = service.resolve(request.model)
    if request.output_format and request.output_config.format.type != "text":
        message = "output_format and output_config.format conflict. Keep one."
        raise InvalidRequestError(message, "output_format")
    params = SamplingParams(
        **request.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}),
        stop=request.stop_sequences,
        structured_outputs=(request.output_format or request.output_config.format).demand("format"),
    )
    order = Order(params, cache_salt=request.cache_salt)
    run, new_turn = await converse(service, request.conversation(service), order)
    return MessageAnswer(run, request.stream, new_turn(), model, request.max_tokens)


async def count_tokens(service: Service, request: CountRequest) -> Json:
    service.resolve(request.model)
    chat = request.conversation(service)
    tokens = await aside(lambda: service.tokenize(chat.render(service.llm), False), chat.size)
    return {"input_tokens": len(tokens)}
