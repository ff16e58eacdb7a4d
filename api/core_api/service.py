"""The one path by which requests of every protocol reach the engine."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from core import AsyncLLM, RequestOutput, SamplingParams
from core.errors import InvalidRequestError
from core_api.errors import ApiError, retry_later
from core_api.run import Run
from core_api.settings import ServiceSettings

T = TypeVar("T")
_INLINE_WORK = 2000  # in characters of prompt
_WORK_PER_CHOICE = 200


@dataclass(frozen=True)
class Order:
    """What to generate, apart from the prompts."""

    params: SamplingParams
    priority: int = 0
    cache_salt: str = ""
    promise: str | None = None
    """The field that named max_tokens, if a context too short for so many is an error."""


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServiceSettings, max_queue: int | None) -> None:
        self.llm, self.settings, self._max_queue = llm, settings, max_queue
        self.names = settings.served_model_name or [llm.model_name]
        self.draining = False
        self.open_choices = 0
        # Many, so that those who wait seconds on a trial hold up nobody whose grammar is known.
        self._grammar_threads = ThreadPoolExecutor(128, "core-api-grammars")

    def resolve(self, model: str | None) -> str:
        if model and model not in self.names:
            message = f"The model {model[:200]!r} is not served here. Use {', '.join(self.names)}."
            raise ApiError(404, message, "model", "model_not_found")
        return model or self.names[0]

    async def start(
        self, order: Order, count: int, prompts: Callable[[], list[dict[str, Any]]], size: int
    ) -> Run:
        """`prompts` tokenises `count` prompts, of `size` characters or tokens in all."""
        params, choices = order.params, count * order.params.n
        self._check_limits(params, choices)
        self._admit(choices)

        def accept() -> AsyncGenerator[RequestOutput, None]:
            self._check_grammar(params)
            salted = [prompt | {"cache_salt": order.cache_salt} for prompt in prompts()]
            for prompt in salted:
                self._check_room(order, len(prompt["prompt_token_ids"]))
            return self.llm.generate(salted, params, priority=order.priority)  # type: ignore[arg-type]

        try:
            if params.structured_outputs:
                outputs = await asyncio.wrap_future(self._grammar_threads.submit(accept))
            else:
                size += len(params.logit_bias or ()) + len(params.stop_token_ids)
                outputs = await aside(accept, size + _WORK_PER_CHOICE * choices)
        except BaseException:
            self._release(choices)
            raise
        return Run(outputs, count, params.n, self._release)

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """Any text, even one that is too long to be a prompt."""
        if not self.llm.tokenizer:
            raise InvalidRequestError("There is no tokenizer. Start with --tokenizer.")
        if len(text) > (limit := self.settings.max_tokenize_chars):
            message = f"The text has {len(text)} characters, and --max-tokenize-chars is {limit}."
            raise ApiError(413, message)
        return self.llm.tokenizer.encode(text, add_special_tokens)

    def _admit(self, choices: int) -> None:
        self.llm.check_health()
        if self.draining:
            raise retry_later(503, "The server is shutting down. Try another.", 1)
        if self._max_queue and self.open_choices + choices > self._max_queue:
            waiting = self.open_choices - self.llm.stats.running
            if waiting > 0 and waiting + choices > self._max_queue:
                message = f"{waiting} requests wait, and --max-queue-length is {self._max_queue}."
                raise retry_later(429, f"{message} Try again shortly.", 1)
        self.open_choices += choices

    def _release(self, choices: int) -> None:
        self.open_choices -= choices

    def _check_limits(self, params: SamplingParams, choices: int) -> None:
        longest = max(map(len, params.stop), default=0)
        self._check("n", choices, "choices (prompts times n)", "max_choices")
        self._check("stop", len(params.stop), "stop strings", "max_stops")
        self._check("stop", longest, "characters in a stop string", "max_stop_length")

    def _check_grammar(self, params: SamplingParams) -> None:
        if demand := params.structured_outputs:
            parts = (part for part in vars(demand).values() if part)
            texts = (p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts)
            size = sum(len(text.encode()) for text in texts)
            self._check("structured_outputs", size, "bytes of schema", "max_schema_bytes")

    def _check(self, param: str, amount: int, of: str, setting: str) -> None:
        if amount > (limit := getattr(self.settings, setting)):
            flag = setting.replace("_", "-")
            message = f"The request has {amount} {of}, and --{flag} is {limit}."
            raise InvalidRequestError(message, param)

    def _check_room(self, order: Order, prompt_len: int) -> None:
        wanted, context = order.params.max_tokens, self.llm.max_model_len
        if order.promise and wanted and prompt_len < context < prompt_len + wanted:
            raise InvalidRequestError(
                f"The maximum context length is {context} tokens, but the prompt has {prompt_len} "
                f"and {order.promise} is {wanted}. Shorten the prompt, or ask for at most "
                f"{context - prompt_len}.",
                order.promise,
            )


async def aside(work: Callable[[], T], size: int) -> T:
    """Long work goes to a thread, so that it stalls nobody's stream."""
    return work() if size < _INLINE_WORK else await asyncio.to_thread(work)
