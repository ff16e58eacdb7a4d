"""Exports an OpenTelemetry span for each request, with vLLM's span and attribute names."""

import os
import time
from importlib import import_module
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from core.errors import StartupError
from core_api.request_record import RequestRecord

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}


class Tracer:
    """Sends spans in batches from a thread, so a slow or absent collector delays no request."""

    def __init__(self, endpoint: str) -> None:
        protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "grpc")
        if protocol not in _EXPORTERS:
            raise StartupError(
                f"The OTLP protocol is {protocol!r}. Set {_PROTOCOL_VARIABLES[0]} to "
                f"{' or '.join(_EXPORTERS)}."
            )
        module = import_module(
            f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
        )
        if endpoint.startswith("grpc://"):  # as vLLM's examples write it; the exporter means TLS
            endpoint = endpoint.replace("grpc", "http", 1)
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "core")})
        self._provider = TracerProvider(resource=resource)  # it flushes at exit
        self._provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("core")

    def export(self, record: RequestRecord, headers: dict[bytes, bytes]) -> None:
        """Record the span of a request that has just ended, in the trace that its headers name."""
        carrier = {name.decode("latin-1"): text.decode("latin-1") for name, text in headers.items()}
        seconds = time.monotonic() - record.began
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(carrier),
            SpanKind.SERVER,
            {
                name: value
                for name, value in _attributes(record, seconds).items()
                if value is not None
            },
            start_time=time.time_ns() - int(seconds * 1e9),
        )
        if record.error and record.error.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()


def _attributes(record: RequestRecord, seconds: float) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "http.request.method": record.method,
        "url.path": record.path,
        "http.response.status_code": record.status,
        "gen_ai.request.id": record.id,
        "gen_ai.latency.e2e": seconds,
    }
    for name in ("max_tokens", "n", "temperature", "top_p") if record.params else ():
        attributes[f"gen_ai.request.{name}"] = getattr(record.params, name)
    if generation := record.generation:
        first = generation.first_output_at
        attributes |= {
            "gen_ai.usage.prompt_tokens": generation.prompt_tokens,
            "gen_ai.usage.completion_tokens": generation.generated,
            "gen_ai.usage.cache_read.input_tokens": generation.cached_tokens,
            "gen_ai.latency.time_to_first_token": first and first - record.began,
        }
    return attributes
