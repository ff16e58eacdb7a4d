"""Serves a seeded model through `LLM`, and checks its answers and that nothing stalls."""

from collections import Counter
from contextlib import nullcontext
from typing import Any

from core import LLM, RequestOutput, SamplingParams, StructuredOutputsParams
from core.cli.selftest import checkpoints
from core.cli.selftest.accuracy import Answer, Oracle
from core.cli.selftest.messages import Case, Outcome
from core.cli.selftest.session import Session
from core.testing.models import PLUGIN_FAULTS
from core.testing.oracle import scored, scoring

_SAMPLERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9, "top_k": 40, "seed": 1},
    {"min_p": 0.05, "logprobs": 5, "prompt_logprobs": 2},
    {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"allowed_token_ids": [3, 5, 8], "dry_multiplier": 1, "xtc_probability": 0.5},
    {"logit_bias": {5: 1}, "min_tokens": 2},
    {"structured_outputs": StructuredOutputsParams(regex="[a-z]{40}")},
]


def engine_settings(session: Session, case: Case) -> dict[str, Any]:
    """Small enough to share a device. The largest batch takes two steps to prefill, so that one
    prompt is split, and one step mixes prompts with decodes."""
    emulated = bool(session.options.emulate)
    limits = {
        "max_model_len": 128 if emulated else 256,
        "max_num_seqs": 4 if emulated else 256,
        "max_num_batched_tokens": 48 if emulated else 2048,
        "kv_cache_memory_bytes": (32 if emulated else 512) << 20,
    }
    return limits | session.settings(case)


def modes(session: Session) -> dict[str, bool]:
    """The ways in which this platform runs steps, each with its value of `enforce_eager`."""
    return {"graphs": False, "eager": True} if session.platform.capturer() else {"eager": True}


def logged_faults(session: Session) -> list[str]:
    """Warnings after which the answers are right, but not for the reason under test."""
    lines = session.log().splitlines()
    return [line for line in lines if any(phrase in line for phrase in PLUGIN_FAULTS)]


def check_accuracy(session: Session, case: Case) -> Outcome:
    """At each number of requests, with graphs and without."""
    if skip := checkpoints.unavailable(session, case) or _too_few_devices(session, case):
        return skip
    folder, oracle = checkpoints.served(session, case), Oracle(session, case)
    differences, faults = {}, []
    for mode, eager in modes(session).items():
        with LLM(folder, **engine_settings(session, case) | {"enforce_eager": eager}) as llm:
            for count in oracle.request_counts:
                label, prompts = f"{mode} at {count}", oracle.prompts(count)
                with session.platform.watch_stalls() or nullcontext([]) as stalls:
                    outputs = llm.generate(prompts, scoring(oracle.new_tokens), use_tqdm=False)
                differences[label], fault = oracle.compare([*map(_answer, outputs)])
                faults += [f"{label}: {each}" for each in [fault, *counted(stalls)] if each]
    faults += logged_faults(session)
    summary = (
        f"{oracle.measure} difference {max(differences.values()):.2g} (bound {oracle.bound:g}), "
        f"{' and '.join(modes(session))} at "
        f"{', '.join(map(str, oracle.request_counts))} requests"
    )
    figures = {"measure": oracle.measure, "bound": oracle.bound, "differences": differences}
    return Outcome("\n".join([summary, *faults]), "fail" if faults else "pass", figures)


def check_readiness(session: Session, case: Case) -> Outcome:
    """Every way of sampling, with drafts, while the batch shrinks through all its sizes."""
    if (watch := session.platform.watch_stalls()) is None:
        return Outcome(
            f"the {session.entry.name} platform has no compiler or device to wait for", "skip"
        )
    if skip := checkpoints.unavailable(session, case):
        return skip
    settings = engine_settings(session, case)
    count, longest = (len(_SAMPLERS), 4) if session.options.emulate else (300, 40)
    prompts = [[3 + i, 4 + i, 5 + i] * (1 + i % 13) for i in (n % 200 for n in range(count))]
    # The engine drafts less, and overlaps no steps, while any request has a grammar.
    rounds = [
        [SamplingParams(max_tokens=2 + i % longest, **kinds[i % len(kinds)]) for i in range(count)]
        for kinds in (_SAMPLERS[:1], _SAMPLERS[:-1], _SAMPLERS)
    ]
    with LLM(checkpoints.served(session, case), **settings) as llm, watch as stalls:
        for params in rounds:
            llm.generate(prompts, params, use_tqdm=False)
    if faults := [*counted(stalls), *logged_faults(session)]:
        return Outcome("\n".join(["the engine stalled after it was ready", *faults]), "fail")
    return Outcome(f"no compilation, capture or wait in {count * len(rounds)} requests")


def _too_few_devices(session: Session, case: Case) -> Outcome | None:
    needed, count = case.settings.get("tensor_parallel_size", 1), session.entry.count
    if count and not session.options.emulate and count() < needed:
        return Outcome(f"it needs {needed} devices, and {count()} is visible", "skip")
    return None


def _answer(output: RequestOutput) -> Answer:
    return Answer(output.prompt_token_ids, output.outputs[0].token_ids, scored(output))


def counted(stalls: list[str]) -> list[str]:
    return [f"{stall} ({count} times)" for stall, count in Counter(stalls).most_common(10)]
