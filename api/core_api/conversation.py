"""The chat logic that chat completions, Responses and Anthropic's Messages share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from core import AsyncLLM, CompletionOutput
from core.errors import InvalidRequestError
from core.parsers import (
    CallArguments,
    CallStart,
    Content,
    Event,
    OutputParser,
    Reasoning,
    ToolSyntax,
)
from core_api.custom_input import CustomInput
from core_api.errors import Json
from core_api.generation import OutputStream
from core_api.media import has_images, with_notes
from core_api.service import WORK_OF_IMAGES, RequestOptions, Service, offload_if_large
from core_api.tools import Tool, ToolConfig

_WORK_PER_MESSAGE = 100
_LARGE = 1 << 20


@dataclass(frozen=True)
class Conversation:
    """Everything that goes into a chat prompt, converted from any of the three protocols."""

    messages: list[Json]
    """In the format of OpenAI's chat completions."""
    tool_config: ToolConfig = field(default_factory=ToolConfig)
    effort: str | None = None
    """The reasoning effort, as one of OpenAI's levels."""
    template_kwargs: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def size(self) -> int:
        """Estimate the work of rendering, in characters. All but plain text is large."""
        if any(map(has_images, self.messages)):
            return WORK_OF_IMAGES
        if self.tool_config.tools or self.template_kwargs:
            return _LARGE
        plain = (m["content"] if len(m) == 2 else None for m in self.messages)
        return sum(_WORK_PER_MESSAGE + len(t) if isinstance(t, str) else _LARGE for t in plain)

    def render(self, llm: AsyncLLM) -> str:
        effort = {"reasoning_effort": self.effort} if self.effort else {}
        (text,) = llm.render_chat(
            self.messages if llm.takes_images else [*map(with_notes, self.messages)],
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=effort | self.template_kwargs,
            tools=[tool.for_template() for tool in self.tool_config.listed] or None,
        )
        return text

    async def count_tokens(self, service: Service) -> int:
        return await offload_if_large(
            lambda: len(service.tokenize(self.render(service.llm), False)), self.size
        )


class TurnParser:
    """Splits one choice's output into reasoning, content and tool calls.

    It adds three things to `OutputParser`: it counts reasoning tokens, it drops every call after
    the first if parallel calls are off, and it gives a custom tool's arguments as plain text.
    """

    def __init__(
        self, llm: AsyncLLM, tool_config: ToolConfig, syntax: ToolSyntax | None, tail: str
    ) -> None:
        self._llm, self._syntax, self._parallel = llm, syntax, tool_config.parallel
        self._tools = {tool.name: tool for tool in tool_config.tools}
        self._custom_input: CustomInput | None = None
        self._parser = None
        if llm.reasoning_syntax or syntax:
            schemas = {tool.name: tool.schema for tool in tool_config.tools}
            self._parser = OutputParser(llm.reasoning_syntax, syntax, tail, schemas)
        self.num_calls = 0
        self._dropping_call = self._saw_reasoning = False
        self._tokens_until_end = 0  # up to and including the marker that ends reasoning
        # The latest bytes, in which to look for that marker. None once there is none to look for.
        self._recent: bytes | None = b"" if llm.reasoning_syntax else None

    @property
    def reasoning_tokens(self) -> int:
        return self._tokens_until_end if self._saw_reasoning else 0

    def call_id(self) -> str:
        assert self._syntax
        return self._syntax.call_id()

    def tool(self, name: str) -> Tool:
        """Return the tool that the model calls by this name, even if the request has none."""
        return self._tools.get(name) or Tool(name, None, None, False)

    def parse(self, output: CompletionOutput) -> list[Event]:
        if not self._parser:
            return [Content(output.text)] if output.text else []
        self._count_reasoning_tokens(output.token_ids)
        events = self._parser.push(output.text)
        events += self._parser.finish() if output.finish_reason else ()
        events = [
            new for event in events if self._should_emit(event) for new in self._unwrap(event)
        ]
        return events + self._end_custom_input() if output.finish_reason else events

    def _unwrap(self, event: Event) -> list[Event]:
        if self._custom_input and isinstance(event, CallArguments):
            return [CallArguments(text)] if (text := self._custom_input.push(event.text)) else []
        ending = self._end_custom_input()
        if isinstance(event, CallStart) and self.tool(event.name).kind == "custom":
            self._custom_input = CustomInput()
        return [*ending, event]

    def _end_custom_input(self) -> list[Event]:
        ended, self._custom_input = self._custom_input, None
        return [CallArguments(text)] if ended and (text := ended.finish()) else []

    def _should_emit(self, event: Event) -> bool:
        self._saw_reasoning |= isinstance(event, Reasoning)
        if isinstance(event, CallStart):
            self._dropping_call = self.num_calls > 0 and not self._parallel
            self.num_calls += not self._dropping_call
        return not (self._dropping_call and isinstance(event, CallStart | CallArguments))

    def _count_reasoning_tokens(self, tokens: list[int]) -> None:
        syntax, tokenizer = self._llm.reasoning_syntax, self._llm.tokenizer
        for token in tokens:
            if self._recent is None or not (syntax and tokenizer):
                return
            self._tokens_until_end += 1
            end = syntax.end.encode()
            recent = self._recent[-len(end) :] + tokenizer.token_bytes(token)
            self._recent = None if end in recent else recent


async def start_chat(
    service: Service, conversation: Conversation, options: RequestOptions
) -> tuple[OutputStream, Callable[[], TurnParser]]:
    """Start generating the next turn. Also returns a factory that makes each choice's parser."""
    llm, tool_config, tail = service.llm, conversation.tool_config, ""
    if not llm.tokenizer:
        raise InvalidRequestError("Chat needs a tokenizer. Start with --tokenizer.", "messages")
    if syntax := tool_config.syntax(llm.tool_syntax, service.settings.enable_auto_tool_choice):
        given = (syntax, options.params.structured_outputs, llm.tokenizer.added_tokens)
        constraint = await asyncio.to_thread(
            tool_config.constrain, *given, service.check_schema_size
        )
        options = replace(
            options, params=options.params.model_copy(update={"structured_outputs": constraint})
        )

    if not llm.reasoning_syntax and options.params.thinking_token_budget is not None:
        within_any_budget = options.params.model_copy(update={"thinking_token_budget": None})
        options = replace(options, params=within_any_budget)

    def prompts() -> list[dict[str, Any]]:
        nonlocal tail
        assert llm.tokenizer
        # The template writes whatever special tokens the model expects, BOS included.
        text = conversation.render(llm)
        tokens = service.encode(text, False, options)
        tail = llm.tokenizer.tail(tokens)
        return [{"prompt": text, "prompt_token_ids": tokens}]

    generation = await service.start(options, 1, prompts, conversation.size)
    return generation, lambda: TurnParser(llm, tool_config, syntax, tail)
