"""Requests to OpenAI's /v1/responses, and their conversion to the common chat form."""

import json
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from core import SamplingParams
from core.errors import InvalidRequestError
from core_api.conversation import Conversation, start_chat
from core_api.errors import Json
from core_api.protocols.fields import CHAT_ONLY_FIELDS, Effort, Format, Items, RequestModel, either
from core_api.protocols.kv_transfer import RoutedRequest
from core_api.protocols.responses_builder import ResponsesBuilder
from core_api.protocols.responses_items import (
    AdditionalTools,
    Item,
    Reference,
    SearchResult,
    to_chat,
)
from core_api.protocols.responses_tools import AllowedTools, AnyTool, HostedTool, NamedTool, flatten
from core_api.response_store import encode
from core_api.service import RequestOptions, Service, offload_if_large
from core_api.tools import Tool, ToolConfig, pass_over_hosted_tools

_SAMPLING = {
    *("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"),
    "thinking_token_budget",
}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "top_p", "tool_choice", "previous_response_id"),
}
_ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Item])
_AsUser = BeforeValidator(lambda v: [{"role": "user", "content": v}] if isinstance(v, str) else v)


def _without_logprobs(extra: str) -> str:
    if extra == "message.output_text.logprobs":
        raise ValueError("asks for logprobs, which only chat completions return")
    return extra


class TextConfig(RequestModel):
    """The format of the output's text."""

    format: Format = Format()


class ReasoningConfig(RequestModel):
    """How much the model reasons before it answers."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"mode": ("standard",), "experimental": ()}

    effort: Effort | None = None


class CacheOptions(RequestModel):
    """OpenAI's `prompt_cache_options`. Core caches every prefix, so only one of them matters."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"prewarm": (False,)}


class ResponsesRequest(RoutedRequest):
    """The body of a Responses request."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **CHAT_ONLY_FIELDS,
        **dict.fromkeys(("background_options", "conversation", "moderation", "prompt"), ()),
        "max_tokens": (),
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    model: str | None = None
    input: Annotated[Items[Item], _AsUser] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Items[AnyTool] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool | AllowedTools,
        either('"auto", "none", "required", or of the type function, custom or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    thinking_token_budget: int | None = None
    include: Items[Annotated[str, AfterValidator(_without_logprobs)]] = []
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: dict[str, str] = {}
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

    def conversation(self, items: list[Item]) -> Conversation:
        """`items` are those of any earlier responses, and then the request's own."""
        if not items:
            raise InvalidRequestError("input is empty. Send at least one item.", "input")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tool_config, effort = self._tool_config(items), self.reasoning.effort
        return Conversation(
            messages + to_chat(items), tool_config, effort, self.chat_template_kwargs
        )

    def echoed(self) -> Json:
        """Return the fields that the response repeats. Its `tools` are those that were offered."""
        offered = (tool for tool in self.tools if not isinstance(tool, HostedTool))
        tools = [tool.model_dump(exclude_unset=True) for tool in offered]
        return self.model_dump(include=_ECHOED) | {"tools": tools}

    def _tool_config(self, items: list[Item]) -> ToolConfig:
        tools, choice = self._tools(items), self.tool_choice
        hosted = {i: tool.type for i, tool in enumerate(self.tools) if isinstance(tool, HostedTool)}
        pass_over_hosted_tools(hosted, has_others=bool(tools) or choice == "none")
        if isinstance(choice, str):
            return ToolConfig(tools, choice, None, self.parallel_tool_calls)
        if isinstance(choice, NamedTool):
            return ToolConfig(tools, "required", choice.model_name)
        allowed = frozenset(tool.model_name for tool in choice.tools)
        return ToolConfig(tools, choice.mode, None, self.parallel_tool_calls, allowed)

    def _tools(self, items: list[Item]) -> list[Tool]:
        own = [*flatten(self.tools)]
        added: dict[str, Tool] = {}
        for item in items:
            if isinstance(item, AdditionalTools):
                added |= {tool.name: tool for tool in flatten(item.tools)}
        # A deferred tool is listed after all if the client has no search that could load it.
        if not any(tool.kind == "search" for tool in [*own, *added.values()]):
            own = [replace(tool, deferred=False) for tool in own]
            added = {name: replace(tool, deferred=False) for name, tool in added.items()}
        for item in items:
            if isinstance(item, SearchResult):
                for tool in flatten(item.tools):
                    added.setdefault(tool.name, replace(tool, deferred=True))
        names = {tool.name for tool in own}
        return own + [tool for name, tool in added.items() if name not in names]


async def _gather_items(
    service: Service, request: ResponsesRequest
) -> tuple[tuple[bytes, ...], list[Item], list[Item]]:
    """Return the stored history as JSON and as items, and the request's with no references."""
    previous, store = request.previous_response_id, service.responses
    history = store.get(previous, "previous_response_id").history if previous else ()
    stored = store.outputs([item.id for item in request.input if isinstance(item, Reference)])
    referenced = dict(zip(stored, _ITEMS.validate_python([*stored.values()]), strict=True))
    own = [referenced[item.id] if isinstance(item, Reference) else item for item in request.input]
    earlier = await offload_if_large(
        lambda: _ITEMS.validate_python([item for part in history for item in json.loads(part)]),
        sum(map(len, history)),
    )
    return history, earlier, own


async def answer_responses(service: Service, request: ResponsesRequest) -> ResponsesBuilder:
    model = service.resolve_model(request.model)
    history, earlier, own = await _gather_items(service, request)
    params = SamplingParams(
        **request.model_dump(include=_SAMPLING),
        max_tokens=request.max_output_tokens,
        extra_args=request.with_transfer(),
        structured_outputs=request.text.format.constraint("text.format"),
    )
    conversation, store = request.conversation(earlier + own), None
    if request.store and service.responses.max_bytes:
        given = await offload_if_large(
            lambda: encode([item.model_dump() for item in own]), conversation.size
        )
        store = partial(service.responses.add, history=(*history, given))
    echoed = {"model": model} | request.echoed()
    options = RequestOptions(
        params, request.priority, request.cache_salt, "max_output_tokens", model=model
    )
    generation, new_parser = await start_chat(service, conversation, options)
    return ResponsesBuilder(generation, request.stream, new_parser(), echoed, store)


async def count_input_tokens(service: Service, request: ResponsesRequest) -> Json:
    service.resolve_model(request.model)
    _, earlier, own = await _gather_items(service, request)
    count = await request.conversation(earlier + own).count_tokens(service)
    return {"object": "response.input_tokens", "input_tokens": count}
