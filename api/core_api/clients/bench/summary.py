"""Computes a benchmark's metrics from its traces, under vLLM's names, and formats the report."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import get_args

import numpy as np

from core.errors import printable
from core_api.clients.bench import turns
from core_api.clients.bench.load_generator import LoadPoint, RequestTrace
from core_api.clients.bench.results import Result
from core_api.clients.bench.settings import Metric, ServeBenchSettings

TITLES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}
_CAUSES_SHOWN = 5


def summarize(traces: list[RequestTrace], load: LoadPoint, settings: ServeBenchSettings) -> Result:
    """A failed request counts towards the duration, but adds no tokens and no latencies."""
    done = [trace for trace in traces if not trace.failure]
    duration = max(trace.finished for trace in traces) - min(trace.due for trace in traces)
    prompted = sum(trace.input_tokens for trace in done)
    generated = sum(trace.output_tokens for trace in done)
    cached = [trace.cached_tokens for trace in done if trace.cached_tokens is not None]
    result: Result = {
        "request_rate": load.rate if load.rate < math.inf else "inf",
        "burstiness": settings.burstiness,
        "max_concurrency": load.concurrency,
        "num_prompts": len(traces),
        "duration": duration,
        "completed": len(done),
        "failed": len(traces) - len(done),
        "failures": dict(Counter(t.failure for t in traces if t.failure).most_common()),
        "total_input_tokens": prompted,
        "total_cached_tokens": sum(cached) if cached else None,
        "total_output_tokens": generated,
        "request_throughput": len(done) / duration,
        "output_throughput": generated / duration,
        "total_token_throughput": (prompted + generated) / duration,
    }
    latencies = [_latencies(trace) for trace in done]
    if settings.goodput:
        limits = [objective.split(":") for objective in settings.goodput]
        good = sum(
            all(ms <= float(limit) for metric, limit in limits for ms in each[metric])
            for each in latencies
        )
        result["request_goodput"] = good / duration
    for metric in get_args(Metric):
        values = [ms for each in latencies for ms in each[metric]]
        figures = {"mean": np.mean(values), "std": np.std(values)} if values else {}
        for name, percentile in percentiles(settings).items() if values else ():
            figures[name] = np.percentile(values, percentile)
        for name in ("mean", "std", *percentiles(settings)):
            result[f"{name}_{metric}_ms"] = float(figures[name]) if values else None
    return result | {"notes": [*_notes(done, load, settings)]}


def summarize_conversations(
    conversations: list[list[RequestTrace]], load: LoadPoint, settings: ServeBenchSettings
) -> Result:
    result = summarize([*itertools.chain(*conversations)], load, settings)
    result |= turns.summarize(conversations, settings, percentiles(settings))
    result["notes"] += turns.notes(result)
    return result


def percentiles(settings: ServeBenchSettings) -> dict[str, float]:
    return {"median": 50} | {
        f"p{percentile:g}": percentile for percentile in sorted(settings.metric_percentiles)
    }


def _latencies(trace: RequestTrace) -> dict[str, list[float]]:
    first = trace.first_output
    later_tokens = trace.output_tokens - 1 if trace.chunk_times else 0
    seconds = {
        "ttft": [first - trace.sent],
        "tpot": [(trace.finished - first) / later_tokens] if later_tokens > 0 else [],
        "itl": [after - before for before, after in itertools.pairwise(trace.chunk_times)],
        "e2el": [trace.finished - trace.sent],
    }
    return {metric: [1000 * each for each in values] for metric, values in seconds.items()}


def _notes(
    done: list[RequestTrace], load: LoadPoint, settings: ServeBenchSettings
) -> Iterable[str]:
    """Yield a warning for each thing that makes the figures less trustworthy."""
    short = sum(trace.output_tokens < trace.wanted_tokens for trace in done)
    if short and settings.ignores_eos:
        yield f"{short} answers were shorter than asked for. The server may lack ignore_eos."
    chunks, tokens = sum(len(t.chunk_times) for t in done), sum(t.output_tokens for t in done)
    if chunks and tokens > 1.2 * chunks:
        yield f"ITL is between chunks of text, which held {tokens / chunks:.1f} tokens on average."
    late = max((trace.sent - trace.due for trace in done), default=0)
    if load.rate < math.inf and late > 0.1:
        cause = "--max-concurrency" if load.concurrency else "this client"
        yield f"Requests were held back by {cause} for up to {late:.1f} s, which no latency counts."


def describe(result: Result, load: LoadPoint, settings: ServeBenchSettings) -> str:
    heading = f"{result['completed']} of {result['num_prompts']} requests succeeded"
    lines = [f"{str(load).capitalize()}: {heading} in {result['duration']:.2f} s"]
    if result["completed"]:
        lines += _figures(result, settings)
        if "turns" in result:
            lines += turns.table(result, percentiles(settings))
    causes = [*result["failures"].items()]
    lines += [f"{count} failed: {printable(cause)}" for cause, count in causes[:_CAUSES_SHOWN]]
    if others := sum(count for _, count in causes[_CAUSES_SHOWN:]):
        lines.append(f"{others} failed for other causes, which --json lists.")
    return "\n  ".join(lines + result["notes"])


def _figures(result: Result, settings: ServeBenchSettings) -> Iterable[str]:
    cached = result["total_cached_tokens"]
    yield (
        f"Tokens: {result['total_input_tokens']} in"
        f"{'' if cached is None else f' ({cached} cached)'}, {result['total_output_tokens']} out"
    )
    yield (
        "Throughput: {request_throughput:.2f} requests/s, {total_token_throughput:.2f} total "
        "tokens/s, {output_throughput:.2f} output tokens/s"
    ).format_map(result)
    if settings.goodput:
        yield f"Goodput: {result['request_goodput']:.2f} requests/s"
    columns = ["mean", *percentiles(settings)]
    yield f"{'Milliseconds':<29}" + "".join(f"{name:>11}" for name in columns)
    for metric in settings.percentile_metrics:
        values = (result[f"{name}_{metric}_ms"] for name in columns)
        cells = ("-" if value is None else f"{value:.1f}" for value in values)
        yield f"{f'{TITLES[metric]} ({metric.upper()})':<29}" + "".join(f"{c:>11}" for c in cells)


def overview(points: dict[LoadPoint, Result], settings: ServeBenchSettings) -> str:
    """Return a table of a sweep, with a line for each point."""
    tail = [*percentiles(settings)][-1]
    columns = {"failed": "failed", "request_throughput": "requests/s"}
    columns["output_throughput"] = "output tok/s"
    for metric, name in itertools.product(("ttft", "tpot"), ("median", tail)):
        columns[f"{name}_{metric}_ms"] = f"{name} {metric.upper()}"
    width = max(len(str(load)) for load in points)
    lines = [" " * width + "".join(f"{title:>14}" for title in columns.values())]
    for load, result in points.items():
        values = (result[key] for key in columns)
        cells = (f"{v:.2f}" if isinstance(v, float) else "-" if v is None else v for v in values)
        lines.append(f"{load!s:<{width}}" + "".join(f"{cell:>14}" for cell in cells))
    return "\n".join(lines)
