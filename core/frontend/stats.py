"""What an engine has done, counted as its updates arrive."""

import bisect
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from core.messages import EngineOutput, EngineRequest

# vLLM's buckets, so that quantiles can be taken over a fleet that has both.
_FIRST = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_NEXT = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_WHOLE = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960)
_BOUNDS: dict[str, Sequence[float]] = {
    "time_to_first_token_seconds": (*_FIRST, 20, 40, 80, 160, 640, 2560),
    "inter_token_latency_seconds": (*_NEXT, 20, 40, 80),
    "request_time_per_output_token_seconds": (*_NEXT, 20, 40, 80),
    "request_queue_time_seconds": (*_WHOLE, 1920, 7680),
    "request_prefill_time_seconds": (*_WHOLE, 1920, 7680),
    "request_decode_time_seconds": (*_WHOLE, 1920, 7680),
    "request_inference_time_seconds": (*_WHOLE, 1920, 7680),
    "e2e_request_latency_seconds": (*_WHOLE, 1920, 7680),
    "request_prompt_tokens": [m * 10**e for e in range(6) for m in (1, 2, 5)],
    "request_generation_tokens": [m * 10**e for e in range(6) for m in (1, 2, 5)],
}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """Up to and including each bound, and then beyond the last. Not cumulative."""
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Stats:
    """Over every replica, since the start. Each choice of each prompt counts as a request."""

    running: int = 0
    waiting: int = 0
    pages: int = 0
    held_pages: int = 0
    """Those that requests hold. A cached prefix that none holds is free."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafts: int = 0
    """Runs of drafted tokens that were checked."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    kernel_fallbacks: int = 0
    """Layers' ops whose first choice of kernel could not serve."""
    finished: Counter[str] = field(default_factory=Counter)
    """By finish reason, or "abort"."""
    histograms: dict[str, Histogram] = field(
        default_factory=lambda: {name: Histogram(bounds) for name, bounds in _BOUNDS.items()}
    )
    """By vLLM's names."""


class Stopwatch:
    """Follows one request."""

    __slots__ = ("_arrived", "_first", "_last", "_prompt_len", "_queued", "_stats", "_tokens")

    def __init__(self, stats: Stats, request: EngineRequest) -> None:
        self._stats, self._prompt_len = stats, len(request.prompt)
        self._arrived = time.monotonic()
        self._first = self._last = self._queued = 0.0
        self._tokens = 0

    def record(self, update: EngineOutput, now: float) -> None:
        stats = self._stats
        if not (update.tokens or update.finish_reason):
            return
        if self._first:
            stats.histograms["inter_token_latency_seconds"].observe(now - self._last)
        else:
            self._first, self._queued = now, min(update.queued, now - self._arrived)
            stats.histograms["time_to_first_token_seconds"].observe(now - self._arrived)
            stats.prompt_tokens += self._prompt_len
            stats.cached_tokens += update.cached_tokens
        self._last = now
        self._tokens += len(update.tokens)
        stats.generated_tokens += len(update.tokens)
        if update.drafted:
            stats.drafts += 1
            stats.drafted_tokens += update.drafted
            stats.accepted_tokens += update.accepted

    def finish(self, reason: str) -> None:
        self._stats.finished[reason] += 1
        if reason == "abort":
            return
        admitted, decoding = self._arrived + self._queued, self._last - self._first
        spans = {
            "request_queue_time_seconds": self._queued,
            "request_prefill_time_seconds": self._first - admitted,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": self._last - admitted,
            "e2e_request_latency_seconds": self._last - self._arrived,
            "request_prompt_tokens": self._prompt_len,
            "request_generation_tokens": self._tokens,
        }
        if self._tokens > 1:
            spans["request_time_per_output_token_seconds"] = decoding / (self._tokens - 1)
        for name, value in spans.items():
            self._stats.histograms[name].observe(value)
