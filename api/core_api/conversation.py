"""A conversation as all three chat protocols mean it, and the model's next turn in it."""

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
from core_api.errors import Json
from core_api.run import Run
from core_api.service import Order, Service
from core_api.tools import Offer

_TAIL = 400
_WORK_PER_MESSAGE = 100


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    """In OpenAI's chat form."""
    offer: Offer = field(default_factory=Offer)
    effort: str | None = None
    """Of reasoning, in OpenAI's words."""
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def size(self) -> int:
        """Roughly, in characters. Anything but plain text counts as long."""
        if self.offer.tools or self.variables:
            return 1 << 20
        plain = (m["content"] if len(m) == 2 else None for m in self.messages)
        return sum(_WORK_PER_MESSAGE + len(t) if isinstance(t, str) else 1 << 20 for t in plain)

    def render(self, llm: AsyncLLM) -> str:
        (text,) = llm.render_chat(
            self.messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self._effort_variables(llm) | self.variables,
            tools=[tool.for_template() for tool in self.offer.tools] if self.offer.active else None,
        )
        syntax = llm.reasoning_syntax
        if self.effort == "none" and syntax and syntax.phase(text[-_TAIL:]) != "closed":
            message = "This model's template cannot turn its reasoning off. Leave the option out."
            raise InvalidRequestError(message, "reasoning_effort")
        return text

    def _effort_variables(self, llm: AsyncLLM) -> Json:
        if self.effort is None:
            return {}
        thinks = self.effort != "none"
        if "reasoning_effort" not in llm.chat_template:
            if thinks and not llm.reasoning_syntax:
                message = "This model does not reason. Leave the option that asks for it out."
                raise InvalidRequestError(message, "reasoning_effort")
            if thinks and self.effort != "medium":
                message = 'This model has no levels of effort. Use "medium", or "none".'
                raise InvalidRequestError(message, "reasoning_effort")
        return {"reasoning_effort": self.effort, "enable_thinking": thinks, "thinking": thinks}


class Turn:
    """Reads one choice's output as reasoning, content and calls."""

    def __init__(self, llm: AsyncLLM, offer: Offer, syntax: ToolSyntax | None, tail: str) -> None:
        self._llm, self._syntax, self._parallel = llm, syntax, offer.parallel
        self._parser = None
        if llm.reasoning_syntax or syntax:
            schemas = {tool.name: tool.schema for tool in offer.tools}
            self._parser = OutputParser(llm.reasoning_syntax, syntax, tail, schemas)
        self.calls = 0
        self._muted = self._reasoned = False
        self._before_end = 0  # tokens, up to and including the marker that ends reasoning
        self._recent: bytes | None = b"" if llm.reasoning_syntax else None

    @property
    def reasoning_tokens(self) -> int:
        return self._before_end if self._reasoned else 0

    def call_id(self) -> str:
        assert self._syntax
        return self._syntax.call_id()

    def read(self, output: CompletionOutput) -> list[Event]:
        if not self._parser:
            return [Content(output.text)] if output.text else []
        self._count(output.token_ids)
        events = self._parser.push(output.text)
        events += self._parser.finish() if output.finish_reason else ()
        return [event for event in events if self._passes(event)]

    def _passes(self, event: Event) -> bool:
        self._reasoned |= isinstance(event, Reasoning)
        if isinstance(event, CallStart):
            self._muted = self.calls > 0 and not self._parallel
            self.calls += not self._muted
        return not (self._muted and isinstance(event, CallStart | CallArguments))

    def _count(self, tokens: list[int]) -> None:
        syntax, tokenizer = self._llm.reasoning_syntax, self._llm.tokenizer
        for token in tokens:
            if self._recent is None or not (syntax and tokenizer):
                return
            self._before_end += 1
            end = syntax.end.encode()
            recent = self._recent[-len(end) :] + tokenizer.token_bytes(token)
            self._recent = None if end in recent else recent


async def converse(
    service: Service, conversation: Conversation, order: Order
) -> tuple[Run, Callable[[], Turn]]:
    """The run, and what makes a reader for each of its choices."""
    llm, offer, tail = service.llm, conversation.offer, ""
    if not llm.tokenizer:
        raise InvalidRequestError("Chat needs a tokenizer. Start with --tokenizer.", "messages")
    if syntax := offer.syntax(llm.tool_syntax, service.settings.enable_auto_tool_choice):
        demand = offer.constrain(
            syntax, order.params.structured_outputs, llm.tokenizer.added_tokens
        )
        order = replace(
            order, params=order.params.model_copy(update={"structured_outputs": demand})
        )

    def prompts() -> list[dict[str, Any]]:
        nonlocal tail
        assert llm.tokenizer
        # The template writes whatever special tokens the model expects, BOS included.
        tokens = llm.encode(conversation.render(llm), add_special_tokens=False)
        tail = llm.tokenizer.tail(tokens)
        return [{"prompt_token_ids": tokens}]

    run = await service.start(order, 1, prompts, conversation.size)
    return run, lambda: Turn(llm, offer, syntax, tail)
