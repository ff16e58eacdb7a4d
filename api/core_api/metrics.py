"""The Prometheus metrics, under vLLM's names, and the periodic throughput log."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from fastapi import Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from core import Stats
from core_api.service import Service

log = logging.getLogger("core.api")

LOG_SECONDS = 10
_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_SLEEP_STATES = ("awake", "weights_offloaded", "discard_all")
_GAUGES = {
    "vllm:num_requests_running": ("running", "Requests that are running."),
    "vllm:num_requests_waiting": ("waiting", "Requests that are waiting to run."),
    "vllm:kv_cache_usage_perc": ("cache_usage", "The share held of the fullest cache group."),
    "core:kernel_fallbacks": ("kernel_fallbacks", "Ops that could not use their preferred kernel."),
    "core:engine_ready": ("ready", "1 if the replica would serve a new request now."),
}
_GAUGES_BY_GROUP = {
    "core:cache_pages": ("pages_by_group", "The pages in each cache group."),
    "core:cache_held_pages": ("held_pages_by_group", "The pages that requests hold in each group."),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "vllm:generation_tokens": ("generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Tokens looked for in the prefix cache."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache."),
    "vllm:num_preemptions": ("preemptions", "Requests preempted."),
    "vllm:spec_decode_num_drafts": ("drafts", "Draft sequences verified."),
    "vllm:spec_decode_num_draft_tokens": ("drafted_tokens", "Draft tokens verified."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens accepted."),
    "core:engine_restarts": ("restarts", "Restarts of the engine."),
}
_CONNECTOR_NAMES = {"loaded_tokens": "vllm:external_prefix_cache_hits"}


class Metrics(Collector):
    """A Prometheus collector. It reads `AsyncLLM.stats` only when it is scraped."""

    def __init__(self, service: Service) -> None:
        self.statuses = Counter[int]()
        self._service = service
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=_FORMAT)

    def collect(self) -> Iterator[Metric]:
        total, merged = self._service.llm.stats, dict[str, Metric]()
        model = {"model_name": self._service.names[0]}
        for engine, stats in enumerate(total.replicas or [total]):
            for metric in self._of_replica(stats, model | {"engine": str(engine)}):
                if (first := merged.setdefault(metric.name, metric)) is not metric:
                    first.samples += metric.samples
        yield from merged.values()
        if self._service.settings.enable_lora:
            yield _lora_info(total, self._service.settings.max_loras)
        # Responses belong to no replica, and are counted under the first.
        statuses = (({"status": str(status)}, n) for status, n in sorted(self.statuses.items()))
        help_text, labels = "Responses, except to probes.", model | {"engine": "0"}
        yield _metric(labels, "counter", "core:http_responses", help_text, *statuses)

    def _of_replica(self, stats: Stats, labels: dict[str, str]) -> Iterator[Metric]:
        settings = self._service.settings
        for kind, table in (("gauge", _GAUGES), ("counter", _COUNTERS)):
            for name, (field, help_text) in table.items():
                yield _metric(labels, kind, name, help_text, ({}, getattr(stats, field)))
        for name, (field, help_text) in _GAUGES_BY_GROUP.items():
            samples = (({"group": group}, n) for group, n in getattr(stats, field).items())
            yield _metric(labels, "gauge", name, help_text, *samples)
        for name, value in stats.connectors.items():
            kind, stem = (
                "counter" if name.endswith("_total") else "gauge",
                name.removesuffix("_total"),
            )
            full_name = _CONNECTOR_NAMES.get(stem, f"core:connector_{stem}")
            yield _metric(labels, kind, full_name, f"KV connectors: {stem}.", ({}, value))
        states = (({"sleep_state": each}, each == stats.sleep_state) for each in _SLEEP_STATES)
        yield _metric(labels, "gauge", "vllm:engine_sleep_state", "1 for the current.", *states)
        cache = {
            "block_size": str(settings.block_size),
            "num_gpu_blocks": str(stats.pages),
            "enable_prefix_caching": str(settings.enable_prefix_caching),
        }
        yield _metric(labels, "gauge", "vllm:cache_config_info", "The cache's layout.", (cache, 1))
        reasons = ("stop", "length", "abort", "error")
        ends = (({"finished_reason": each}, stats.finished[each]) for each in reasons)
        yield _metric(labels, "counter", "vllm:request_success", "Requests that ended.", *ends)

        for name, histogram in stats.histograms.items():
            help_text = f"Histogram of {name.replace('_', ' ')}."
            family = HistogramMetricFamily(f"vllm:{name}", help_text, labels=[*labels])
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = [*zip(bounds, accumulate(histogram.counts), strict=True)]
            family.add_metric([*labels.values()], buckets, histogram.total)
            yield family


def _lora_info(stats: Stats, max_loras: int) -> Metric:
    """As in vLLM, the value is a time, by which routers pick the newest of several series."""
    labels = {
        "max_lora": str(max_loras),
        "running_lora_adapters": ",".join(stats.running_loras),
        "waiting_lora_adapters": ",".join(stats.waiting_loras),
    }
    help_text = "The LoRA adapters of running and waiting requests."
    return _metric(labels, "gauge", "vllm:lora_requests_info", help_text, ({}, time.time()))


def _metric(
    labels: dict[str, str],
    kind: str,
    name: str,
    help_text: str,
    *samples: tuple[dict[str, str], float],
) -> Metric:
    metric = Metric(name, help_text, kind)
    for more_labels, value in samples:
        metric.add_sample(name + "_total" * (kind == "counter"), labels | more_labels, value)
    return metric


async def log_throughput(service: Service) -> None:
    """Log throughput, queue and cache usage at intervals, except while the server is idle."""
    before, since = (0, 0, 0), time.monotonic()
    while True:
        await asyncio.sleep(LOG_SECONDS)
        stats, now = service.llm.stats, time.monotonic()
        counts = (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens)
        prompt, cached, generated = (new - old for new, old in zip(counts, before, strict=True))
        if prompt or generated or stats.running or stats.waiting:
            log.info(
                "Tokens a second: %.0f prompt (%.0f%% cached), %.0f generated. "
                "Requests: %d running, %d waiting. KV cache: %.0f%% held.",
                *(prompt / (now - since), 100 * cached / max(prompt, 1), generated / (now - since)),
                *(stats.running, stats.waiting, 100 * stats.cache_usage),
            )
        before, since = counts, now
