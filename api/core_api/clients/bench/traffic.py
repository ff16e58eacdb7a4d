"""Sends requests on a schedule, and times what comes back."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from core_api.clients.bench.datasets import Sample
from core_api.clients.bench.prompt_file import Messages
from core_api.clients.bench.settings import ServeBenchSettings
from core_api.clients.connection import Connection, RequestError
from core_api.clients.settings import Sampling

TextSample = Sample[str | Messages]


@dataclass(frozen=True)
class Load:
    """A point of a sweep."""

    rate: float = math.inf
    concurrency: int | None = None

    def __str__(self) -> str:
        parts = [f"{self.rate:g} requests/s"] if self.rate < math.inf else []
        parts += [f"{self.concurrency} at once"] if self.concurrency else []
        return ", ".join(parts) or "all at once"


@dataclass
class Trace:
    """One request. Times are in seconds, on one clock."""

    wanted_tokens: int
    due: float
    sent: float
    pieces: list[float] = field(default_factory=list)
    """When each chunk came that held some output."""
    finished: float = 0
    input_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    failure: str | None = None


def arrivals(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. Gaps are scaled to their expected sum, so a short run has the
    rate that it claims."""
    if rate == math.inf:
        return [0] * count
    chance = random.Random(seed)
    gaps = [chance.gammavariate(burstiness, 1) for _ in range(count - 1)]
    scale = len(gaps) / rate / (sum(gaps) or 1)
    return [scale * offset for offset in itertools.accumulate(gaps, initial=0.0)]


class Traffic:
    def __init__(self, connection: Connection, model: str, settings: ServeBenchSettings) -> None:
        self._connection = connection
        self._settings = settings
        self.url = connection.url + ("/chat/completions" if settings.is_chat else "/completions")
        if endpoint := settings.endpoint:
            root = settings.url.removesuffix("/v1") if "/v1/" in endpoint else settings.url
            self.url = root + endpoint
        self._fields = settings.model_dump(include=set(Sampling.model_fields))
        self._fields |= {"model": model, "ignore_eos": settings.ignores_eos or None}

    async def run(
        self, samples: Sequence[TextSample], load: Load, advance: Callable[[], None] = lambda: None
    ) -> list[Trace]:
        """Arrivals keep to their schedule however slow the server is."""
        settings, slots = self._settings, asyncio.Semaphore(load.concurrency or len(samples))
        offsets = arrivals(len(samples), load.rate, settings.burstiness, settings.seed)

        async def arrive(sample: TextSample, due: float) -> Trace:
            async with slots:
                trace = await self._send(sample, due)
            advance()
            return trace

        start, tasks = time.perf_counter(), []
        async with asyncio.TaskGroup() as group:
            for sample, offset in zip(samples, offsets, strict=True):
                await asyncio.sleep(start + offset - time.perf_counter())
                tasks.append(group.create_task(arrive(sample, start + offset)))
        return [task.result() for task in tasks]

    async def _send(self, sample: TextSample, due: float) -> Trace:
        body, usage = self._body(sample), None
        trace = Trace(sample.output_len, due, sent=time.perf_counter())
        try:
            stream = self._connection.stream(self.url, body, self._settings.request_timeout)
            async for chunk in stream:
                now, usage = time.perf_counter(), chunk.usage or usage
                for choice in chunk.choices or ():
                    if choice.has_output:  # unlike a chat's opening, which may precede the prefill
                        trace.pieces.append(now)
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
