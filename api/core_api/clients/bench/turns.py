"""The figures of the `agent` dataset: the prefix cache's hit rate and TTFT, turn by turn."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import numpy as np

from core_api.clients.bench.load_generator import RequestTrace
from core_api.clients.bench.results import Result
from core_api.clients.bench.settings import ServeBenchSettings


def summarize(
    conversations: Sequence[Sequence[RequestTrace]],
    settings: ServeBenchSettings,
    percentiles: dict[str, float],
) -> Result:
    """Each conversation has a trace for each turn, up to the first that failed."""
    turns, system_len = settings.agent_turns, settings.agent_system_len
    done = [[trace for trace in traces if not trace.failure] for traces in conversations]
    every = [trace for traces in done for trace in traces]
    # Some servers leave the count out when it is 0.
    reported = any(trace.cached_tokens is not None for trace in every)

    def hit_rate(traces: list[RequestTrace]) -> float | None:
        cached = sum(trace.cached_tokens or 0 for trace in traces)
        return cached / max(1, sum(trace.input_tokens for trace in traces)) if reported else None

    by_turn = []
    for turn in range(max(map(len, done))):
        traces = [each[turn] for each in done if turn < len(each)]
        ttfts = [1000 * (trace.first_output - trace.sent) for trace in traces]
        row = {
            "turn": turn + 1,
            "completed": len(traces),
            "mean_input_tokens": float(np.mean([trace.input_tokens for trace in traces])),
            "hit_rate": hit_rate(traces),
        }
        tails = {f"{n}_ttft_ms": float(np.percentile(ttfts, p)) for n, p in percentiles.items()}
        by_turn.append(row | tails)
    final_lengths = [each[-1].input_tokens + each[-1].output_tokens for each in done if each]
    answers = json.dumps([[trace.text for trace in traces] for traces in done])
    return {
        "num_conversations": len(conversations),
        "unsent_turns": sum(turns - len(traces) for traces in conversations),
        "hit_rate": hit_rate(every),
        "working_set_tokens": sum(final_lengths) - system_len * max(0, len(final_lengths) - 1),
        "answers_sha256": hashlib.sha256(answers.encode()).hexdigest(),
        "turns": by_turn,
    }


def notes(result: Result) -> Iterable[str]:
    if unsent := result["unsent_turns"]:
        yield f"{unsent} turns were not sent, since a failure ends its conversation."
    if result["completed"] and result["hit_rate"] is None:
        yield "The server reported no cached tokens. vLLM needs --enable-prompt-tokens-details."


def table(result: Result, percentiles: Iterable[str]) -> Iterable[str]:
    names = [*percentiles]
    titles = ["Turn", "requests", "tokens in", "hit rate", *(f"{name} TTFT" for name in names)]
    rows = [titles]
    for turn in result["turns"]:
        sizes = [turn["turn"], turn["completed"], round(turn["mean_input_tokens"])]
        ttfts = (f"{turn[f'{name}_ttft_ms']:.1f}" for name in names)
        rows.append([*sizes, _percent(turn["hit_rate"]), *ttfts])
    ttfts = (f"{result[f'{name}_ttft_ms']:.1f}" for name in names)
    mean_input = round(result["total_input_tokens"] / result["completed"])
    rows.append(["All", result["completed"], mean_input, _percent(result["hit_rate"]), *ttfts])
    for first, *rest in rows:
        yield f"{first:<4}" + "".join(f"{cell:>13}" for cell in rest)


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"
