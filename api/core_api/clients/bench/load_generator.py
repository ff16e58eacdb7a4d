"""Sends requests on a schedule, and times their responses."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from core_api.clients.bench.agent import Conversation
from core_api.clients.bench.datasets import Sample
from core_api.clients.bench.prompt_file import Messages
from core_api.clients.bench.settings import ServeBenchSettings
from core_api.clients.connection import Connection, RequestError
from core_api.clients.settings import SamplingSettings

T = TypeVar("T")
R = TypeVar("R")
TextSample = Sample[str | Messages]


@dataclass(frozen=True)
class LoadPoint:
    """One point of a sweep: a request rate, and a limit on concurrency."""

    rate: float = math.inf
    concurrency: int | None = None

    def __str__(self) -> str:
        parts = [f"{self.rate:g} requests/s"] if self.rate < math.inf else []
        parts += [f"{self.concurrency} at once"] if self.concurrency else []
        return ", ".join(parts) or "all at once"


@dataclass
class RequestTrace:
    """The timings and token counts of one request. Times are in seconds, on one clock."""

    wanted_tokens: int
    due: float
    """When the schedule called for it. A concurrency limit may make `sent` later."""
    sent: float
    chunk_times: list[float] = field(default_factory=list)
    """When each chunk that held output arrived."""
    finished: float = 0
    input_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    failure: str | None = None
    text: str = ""

    @property
    def first_output(self) -> float:
        return self.chunk_times[0] if self.chunk_times else self.finished


def arrivals(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Return arrival times in seconds. The gaps are rescaled, so even a short run has this rate."""
    if rate == math.inf:
        return [0] * count
    rng = random.Random(seed)
    gaps = [rng.gammavariate(burstiness, 1) for _ in range(count - 1)]
    scale = len(gaps) / rate / (sum(gaps) or 1)
    return [scale * offset for offset in itertools.accumulate(gaps, initial=0.0)]


class LoadGenerator:
    """Sends a benchmark's requests to one endpoint, and traces each of them."""

    def __init__(self, connection: Connection, model: str, settings: ServeBenchSettings) -> None:
        self._connection = connection
        self._settings = settings
        self.url = connection.url + ("/chat/completions" if settings.is_chat else "/completions")
        if endpoint := settings.endpoint:
            root = settings.url.removesuffix("/v1") if "/v1/" in endpoint else settings.url
            self.url = root + endpoint
        self._fields = settings.model_dump(include=set(SamplingSettings.model_fields))
        self._fields |= {"model": model, "ignore_eos": settings.ignores_eos or None}

    async def run(
        self,
        samples: Sequence[TextSample],
        load: LoadPoint,
        advance: Callable[[], None] = lambda: None,
    ) -> list[RequestTrace]:
        """Requests arrive on schedule however slow the server is, so this is an open-loop load."""
        slots = asyncio.Semaphore(load.concurrency or len(samples))

        async def arrive(sample: TextSample, due: float) -> RequestTrace:
            async with slots:
                trace = await self._send(sample, due)
            advance()
            return trace

        return await self._on_schedule(samples, load.rate, arrive)

    async def converse(
        self, conversations: Sequence[Conversation], load: LoadPoint, advance: Callable[[], None]
    ) -> list[list[RequestTrace]]:
        """Conversations begin on schedule, and each further turn waits for the answer before it.

        The limit on concurrency counts requests, so a conversation that pauses takes up none.
        """
        slots = asyncio.Semaphore(load.concurrency or len(conversations))

        async def begin(conversation: Conversation, due: float) -> list[RequestTrace]:
            traces: list[RequestTrace] = []
            for turn in conversation.turns:
                due += turn.pause
                await asyncio.sleep(due - time.perf_counter())
                sample = conversation.sample([each.text for each in traces], self._settings.is_chat)
                async with slots:
                    traces.append(await self._send(sample, due))
                advance()
                if traces[-1].failure:
                    break
                due = time.perf_counter()
            return traces

        return await self._on_schedule(conversations, load.rate, begin)

    async def _on_schedule(
        self, items: Sequence[T], rate: float, arrive: Callable[[T, float], Coroutine[Any, Any, R]]
    ) -> list[R]:
        offsets = arrivals(len(items), rate, self._settings.burstiness, self._settings.seed)
        start, tasks = time.perf_counter(), []
        async with asyncio.TaskGroup() as group:
            for item, offset in zip(items, offsets, strict=True):
                await asyncio.sleep(start + offset - time.perf_counter())
                tasks.append(group.create_task(arrive(item, start + offset)))
        return [task.result() for task in tasks]

    async def _send(self, sample: TextSample, due: float) -> RequestTrace:
        body, usage = self._body(sample), None
        trace = RequestTrace(sample.output_len, due, sent=time.perf_counter())
        try:
            stream = self._connection.stream(self.url, body, self._settings.request_timeout)
            async for chunk in stream:
                now, usage = time.perf_counter(), chunk.usage or usage
                for choice in chunk.choices or ():
                    if choice.has_output:  # a chat's role chunk may come before the prefill
                        trace.chunk_times.append(now)
                        trace.text += choice.content
                    if choice.has_output or choice.finish_reason:
                        trace.finished = now
            if not usage or usage.completion_tokens is None:
                raise RequestError(
                    "The server reported no usage, so its tokens cannot be counted. It has to "
                    "support stream_options.include_usage."
                )
        except RequestError as error:
            trace.failure, trace.finished = str(error), time.perf_counter()
            return trace
        trace.input_tokens, trace.output_tokens = usage.prompt_tokens, usage.completion_tokens
        if details := usage.prompt_tokens_details:
            trace.cached_tokens = details.cached_tokens
        return trace

    def _body(self, sample: TextSample) -> dict[str, Any]:
        prompt = sample.prompt
        if self._settings.is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        own = {"prompt" if isinstance(prompt, str) else "messages": prompt}
        return {**self._fields, **own, "max_tokens": sample.output_len, **self._settings.extra_body}
