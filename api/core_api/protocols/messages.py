"""Requests to Anthropic's /v1/messages, and their conversion to the common chat form."""

import json
import re
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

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
)
from core_api.protocols.kv_transfer import RoutedRequest
from core_api.protocols.messages_blocks import Message, Texts, ToolDefinitions
from core_api.protocols.messages_builder import MessagesBuilder
from core_api.service import RequestOptions, Service
from core_api.tools import Tool, ToolConfig, pass_over_hosted_tools

# Claude Code sends this line first, with a new nonce each time that would spoil the cached prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")


def _not_predefined(kind: Any) -> Any:
    if kind != "custom":
        problem = f"Tools of the type {str(kind)[:100]} are not supported."
        raise InvalidRequestError(f"{problem} Send one with an input_schema and no type.", "tools")
    return kind


class ClientTool(RequestModel):
    """The definition of a tool that the client runs."""

    type: Annotated[Literal["custom"], BeforeValidator(_not_predefined)] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Items[str] = ["direct"]

    def tool(self, may_defer: bool) -> Tool:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples]))
        deferred = self.defer_loading and may_defer
        return Tool(self.name, description, self.input_schema, self.strict, deferred=deferred)


class HostedTool(RequestModel):
    """A tool that Anthropic's servers would run."""

    type: str


def _who_runs(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "hosted" if str(kind).startswith(_HOSTED_TOOLS) else "client"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_who_runs),
]


class ToolChoice(RequestModel):
    """Whether the model may, must or must not call tools."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(RequestModel):
    """Whether the model reasons before it answers."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = "summarized"


class OutputConfig(RequestModel):
    """The output's format, and the reasoning effort."""

    format: Format = Format()
    effort: Effort | None = None


class CountRequest(RequestModel):
    """The body of a count_tokens request: every field that affects the prompt."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **CHAT_ONLY_FIELDS,
        **dict.fromkeys(("container", "compaction", "thread"), ()),
        "resumption": ({"type": "disabled"},),
        "mcp_servers": ([],),
    }

    model: str | None = None
    messages: Items[Message] = Field(min_length=1)
    system: Texts = []
    tools: Items[AnyTool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        tool_config = self._tool_config()
        tools = ToolDefinitions(tool_config.tools)
        system = "\n".join(filter(None, (_BILLING_HEADER.sub("", p.text) for p in self.system)))
        messages = [{"role": "system", "content": system}] if system else []
        last_user = max((i for i, m in enumerate(self.messages) if m.role == "user"), default=0)
        shown = (m for i, m in enumerate(self.messages) if m.is_shown(user_follows=i < last_user))
        messages += [each for message in shown for each in message.to_chat(tools)]
        if not messages:
            raise InvalidRequestError("messages has no content. Send a user's turn.", "messages")
        last = messages[-1]
        return Conversation(
            messages,
            tool_config,
            self._effort(),
            self.chat_template_kwargs,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        )

    def _tool_config(self) -> ToolConfig:
        hosted = {i: t.type for i, t in enumerate(self.tools) if isinstance(t, HostedTool)}
        # Nothing would load a deferred tool if the search for it is a hosted one.
        may_defer = not any(kind.startswith("tool_search") for kind in hosted.values())
        own = (t for t in self.tools if isinstance(t, ClientTool) and "direct" in t.allowed_callers)
        tools = [each.tool(may_defer) for each in own]
        kind, parallel = self.tool_choice.type, not self.tool_choice.disable_parallel_tool_use
        pass_over_hosted_tools(hosted, has_others=bool(tools) or kind == "none")
        if kind == "auto" or kind == "none":
            return ToolConfig(tools, kind, None, parallel)
        named = self.tool_choice.name if kind == "tool" else None
        return ToolConfig(tools, "required", named, parallel)

    def _effort(self) -> str | None:
        since_answer = takewhile(lambda m: m.role != "assistant", reversed(self.messages))
        levels = (each.output_config.effort for each in since_answer)
        level = next(filter(None, levels), self.output_config.effort)
        mode = self.thinking and self.thinking.type
        if mode == "disabled":
            return "none"
        if mode:
            return level or "medium"
        return None if level == "high" else level  # "high" is Anthropic's default


class MessagesRequest(CountRequest, RoutedRequest):
    """The body of a Messages request."""

    max_tokens: int = Field(ge=1)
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
        extra_args=request.with_transfer(),
        thinking_token_budget=request.thinking.budget_tokens if request.thinking else None,
        structured_outputs=(request.output_format or request.output_config.format).constraint(
            "format"
        ),
    )
    options = RequestOptions(params, cache_salt=request.cache_salt, model=model)
    generation, new_parser = await start_chat(service, request.conversation(), options)
    shown = not request.thinking or request.thinking.display != "omitted"
    return MessagesBuilder(
        generation, request.stream, new_parser(), model, request.max_tokens, shown
    )


async def count_tokens(service: Service, request: CountRequest) -> Json:
    service.resolve_model(request.model)
    return {"input_tokens": await request.conversation().count_tokens(service)}
