"""Counters and latency histograms, updated as the engine's outputs arrive."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields

from core.messages import EngineOutput, EngineRequest

# These are vLLM's buckets, so that quantiles can be taken over a mix of both servers.
_TTFT_BUCKETS = (
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
)
_ITL_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_LATENCY_BUCKETS = (
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
)
_BUCKETS: dict[str, Sequence[float]] = {
    "time_to_first_token_seconds": (*_TTFT_BUCKETS, 20, 40, 80, 160, 640, 2560),
    "inter_token_latency_seconds": (*_ITL_BUCKETS, 20, 40, 80),
    "request_time_per_output_token_seconds": (*_ITL_BUCKETS, 20, 40, 80),
    "request_queue_time_seconds": (*_LATENCY_BUCKETS, 1920, 7680),
    "request_prefill_time_seconds": (*_LATENCY_BUCKETS, 1920, 7680),
    "request_decode_time_seconds": (*_LATENCY_BUCKETS, 1920, 7680),
    "request_inference_time_seconds": (*_LATENCY_BUCKETS, 1920, 7680),
    "e2e_request_latency_seconds": (*_LATENCY_BUCKETS, 1920, 7680),
    "request_prompt_tokens": [m * 10**e for e in range(6) for m in (1, 2, 5)],
    "request_generation_tokens": [m * 10**e for e in range(6) for m in (1, 2, 5)],
}


class Histogram:
    """A histogram with fixed bucket bounds, as Prometheus has them."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """The count in each bucket, not cumulative. The last is for values above every bound."""
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Stats:
    """The engine's counters and gauges, summed over every replica since the start.

    Each choice of each prompt counts as a request.
    """

    running: int = 0
    waiting: int = 0
    pages: int = 0
    """The size of the first cache group, which for most models is the only one."""
    held_pages: int = 0
    """How many of those pages requests hold. A cached prefix that no request uses counts as
    free."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafts: int = 0
    """How many times a sequence of draft tokens was verified."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    kernel_fallbacks: int = 0
    """How many of the layers' ops could not use their preferred kernel."""
    finished: Counter[str] = field(default_factory=Counter)
    """How many requests ended with each finish reason, or with "abort"."""
    histograms: dict[str, Histogram] = field(
        default_factory=lambda: {name: Histogram(bounds) for name, bounds in _BUCKETS.items()}
    )
    """Keyed by vLLM's metric names, without the `vllm:` prefix."""
    pages_by_group: dict[str, int] = field(default_factory=dict)
    """The size of each cache group, under names such as "full", "window-128" and "state"."""
    held_pages_by_group: dict[str, int] = field(default_factory=dict)
    ready: bool = False
    """Whether a new request would be served now."""
    replicas: list["Stats"] = field(default_factory=list, repr=False, compare=False)
    """The same figures for each replica, if there are several."""
    connectors: dict[str, int] = field(default_factory=dict)
    """What the KV connectors report, by name, since the engine last started."""
    running_loras: list[str] = field(default_factory=list)
    """The names of the running requests' LoRA adapters."""
    waiting_loras: list[str] = field(default_factory=list)
    """The names of the waiting requests' LoRA adapters."""
    sleep_state: str = "awake"
    """Whether memory is released: "awake", "weights_offloaded" or "discard_all", as in vLLM."""

    @property
    def cache_usage(self) -> float:
        """The share of its pages that requests hold in the fullest cache group, from 0 to 1.

        The state group counts only if there is no other. It has a slot for every request that may
        run, so it never causes a preemption.
        """
        usage = {
            group: self.held_pages_by_group.get(group, 0) / pages
            for group, pages in self.pages_by_group.items()
        }
        state_usage = usage.pop("state", 0.0)
        return max(usage.values(), default=state_usage)


def sum_replicas(total: Stats) -> None:
    """Set the figures of `total` from those of its replicas."""
    parts = total.replicas
    for name in (each.name for each in fields(Stats) if each.type is int):
        setattr(total, name, sum(getattr(part, name) for part in parts))
    total.kernel_fallbacks = parts[0].kernel_fallbacks  # they all have the same kernels
    total.ready = any(part.ready for part in parts)
    total.finished = sum((part.finished for part in parts), Counter[str]())
    total.pages_by_group = sum_by_group(part.pages_by_group for part in parts)
    total.held_pages_by_group = sum_by_group(part.held_pages_by_group for part in parts)
    total.connectors = sum_by_group(part.connectors for part in parts)
    total.running_loras = sorted({name for part in parts for name in part.running_loras})
    total.waiting_loras = sorted({name for part in parts for name in part.waiting_loras})
    for name, histogram in total.histograms.items():
        own = [part.histograms[name] for part in parts]
        histogram.counts = [*map(sum, zip(*(each.counts for each in own), strict=True))]
        histogram.total = sum(each.total for each in own)


def sum_by_group(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)


class RequestTimer:
    """Records one request's token counts and latencies in its replica's `Stats`."""

    __slots__ = (
        "_arrived_at",
        "_first_token_at",
        "_last_token_at",
        "_num_tokens",
        "_prompt_len",
        "_queue_seconds",
        "_stats",
    )

    def __init__(self, stats: Stats, request: EngineRequest, arrived_at: float) -> None:
        self._stats, self._prompt_len = stats, len(request.prompt)
        self._arrived_at = arrived_at
        self._first_token_at = self._last_token_at = self._queue_seconds = 0.0
        self._num_tokens = 0

    def record(self, output: EngineOutput, now: float, stats: Stats) -> None:
        self._stats = stats  # it may have moved from another replica
        if not (output.tokens or output.finish_reason):
            return
        if self._first_token_at:
            stats.histograms["inter_token_latency_seconds"].observe(now - self._last_token_at)
        else:
            self._first_token_at = now
            self._queue_seconds = min(output.queue_time, now - self._arrived_at)
            stats.histograms["time_to_first_token_seconds"].observe(now - self._arrived_at)
            stats.prompt_tokens += self._prompt_len
            stats.cached_tokens += output.cached_tokens
        self._last_token_at = now
        self._num_tokens += len(output.tokens)
        stats.generated_tokens += len(output.tokens)
        if output.drafted:
            stats.drafts += 1
            stats.drafted_tokens += output.drafted
            stats.accepted_tokens += output.accepted

    def finish(self, reason: str) -> None:
        self._stats.finished[reason] += 1
        if reason == "abort":
            return
        admitted = self._arrived_at + self._queue_seconds
        decoding = self._last_token_at - self._first_token_at
        observations = {
            "request_queue_time_seconds": self._queue_seconds,
            "request_prefill_time_seconds": self._first_token_at - admitted,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": self._last_token_at - admitted,
            "e2e_request_latency_seconds": self._last_token_at - self._arrived_at,
            "request_prompt_tokens": self._prompt_len,
            "request_generation_tokens": self._num_tokens,
        }
        if self._num_tokens > 1:
            observations["request_time_per_output_token_seconds"] = decoding / (
                self._num_tokens - 1
            )
        for name, value in observations.items():
            self._stats.histograms[name].observe(value)
