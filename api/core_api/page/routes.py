"""The routes that the page reads. They need the API key, and are not part of the public API."""

import time

from fastapi import FastAPI, Response

import core
from core import Stats
from core_api.errors import Json
from core_api.http_response import json_response
from core_api.middleware import PAGE_STATUS_PATH
from core_api.service import Service

_COUNTS = (
    *("running", "waiting", "cache_usage", "preemptions", "restarts"),
    *("prompt_tokens", "cached_tokens", "generated_tokens", "drafted_tokens", "accepted_tokens"),
)
_LATENCIES = {"ttft": "time_to_first_token_seconds", "itl": "inter_token_latency_seconds"}


def add_page_routes(app: FastAPI, service: Service) -> None:
    llm, settings = service.llm, service.settings
    started_at, began = time.time(), time.monotonic()

    @app.get("/ui/server", include_in_schema=False)
    async def server() -> Response:
        """What changes only with a restart."""
        engine = llm.describe()
        return json_response(
            {
                **{key: engine[key] for key in ("task", "device", "max_num_seqs", "kernels")},
                "memory": [replica["memory"] for replica in engine["replicas"]],
                "version": core.__version__,
                "has_chat_template": bool(llm.chat_template),
                "takes_images": llm.takes_images,
                "reasons": llm.reasoning_syntax is not None,
                "max_model_len": llm.max_model_len,
                "max_logprobs": settings.max_logprobs,
                "max_body_bytes": settings.max_body_bytes,
            }
        )

    @app.get(PAGE_STATUS_PATH, include_in_schema=False)
    async def status() -> Response:
        """What the page asks for every second."""
        total, described = llm.stats, llm.describe()["replicas"]
        replicas = [
            _counts(stats) | {key: each[key] for key in ("state", "failure", "recent_restarts")}
            for stats, each in zip(total.replicas or [total], described, strict=True)
        ]
        return json_response(
            {
                "started_at": started_at,
                "uptime": time.monotonic() - began,
                "state": _state(service, [replica["state"] for replica in replicas]),
                "model": service.names[0],
                "adapters": [*service.adapters],
                "totals": _counts(total),
                "replicas": replicas,
            }
        )


def _counts(stats: Stats) -> Json:
    counts = {name: getattr(stats, name) for name in _COUNTS}
    for short, name in _LATENCIES.items():
        histogram = stats.histograms[name]
        counts |= {f"{short}_seconds": histogram.total, f"{short}_count": sum(histogram.counts)}
    return counts


def _state(service: Service, replica_states: list[str]) -> str:
    """The state of the whole server, which is as good as that of its best replica."""
    if service.draining:
        return "draining"
    if service.llm.is_sleeping():
        return "asleep"
    best_first = ("ready", "recomputing", "quarantine", "restarting", "unavailable", "stopped")
    return min(replica_states, key=best_first.index)
