"""Times a real model's kernels and steps on dummy weights. No time makes a case fail."""

import io
import json
import os
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, Self
from unittest.mock import patch

from msgspec import structs

from core import LLM, SamplingParams
from core.cli.main import main
from core.cli.selftest import checkpoints
from core.cli.selftest.messages import Case, Outcome
from core.cli.selftest.session import Session, as_variables
from core.layers import CachingLayer
from core.log import size
from core.testing.checkpoints import random_tokens

_CONTEXT, _PROMPT = 1024, 2048
_REQUESTS = (1, 32, 256)
_STEPS = (4, 36)
_HEADROOM = 4 << 30  # for activations, graphs and some cache
_PATIENCE = 10.0  # the most seconds that the roofline may predict for the prompts of one size


@dataclass(frozen=True)
class Roofline:
    """The least time that a dense model's step can take: reading its weights and its cache, or
    multiplying by its weights, whichever is longer."""

    weight_bytes: int
    """All that the model holds."""
    step_bytes: int
    """Without the embedding, of which a step reads only a few rows."""
    token_macs: int
    head_macs: int
    cache_bytes: float
    """For each token of context."""
    bytes_per_second: float
    macs_per_second: float

    @classmethod
    def of(cls, session: Session, case: Case) -> Self:
        model = session.meta_model(checkpoints.served(session, case), case)
        parts = model.planned.context.parts
        shapes = [(part.role, parts[part], part.outputs, part.inputs) for part in parts]
        inputs = next(packing.activations for role, packing, *_ in shapes if role == "linear")
        layers = (each for each in model.planned.model.modules() if isinstance(each, CachingLayer))
        return cls(
            model.planned.nbytes(),
            sum(packing.nbytes(*shape) for role, packing, *shape in shapes if role != "embedding"),
            sum(rows * columns for role, _, rows, columns in shapes if role == "linear"),
            sum(rows * columns for role, _, rows, columns in shapes if role == "head"),
            sum(layer.page_bytes for layer in layers) / model.platform.settings.block_size,
            *model.platform.roofline(inputs.element if inputs else "bfloat16"),
        )

    def seconds(self, requests: int, tokens: int, context: int) -> float:
        nbytes = self.step_bytes + requests * context * self.cache_bytes
        macs = requests * (tokens * self.token_macs + self.head_macs)
        return max(nbytes / self.bytes_per_second, macs / self.macs_per_second)


def too_large(session: Session, case: Case) -> str | None:
    """Why a timing model cannot be run here, or None. On a CPU it leaves half the memory free."""
    roofline, available = Roofline.of(session, case), session.platform.memory().available
    needed = roofline.weight_bytes + (roofline.weight_bytes if session.on_host else _HEADROOM)
    if needed > available:
        return f"{case.model} needs {size(needed)} free, and there is {size(available)}"
    if (seconds := roofline.seconds(1, _CONTEXT, 0)) > _PATIENCE:
        return f"one prompt of {case.model} would take over {seconds:.0f} s here"
    return None


def time_kernels(session: Session, case: Case) -> Outcome:
    """`core bench kernels`, at a seeded model's shapes if the real model is too large."""
    if too_large(session, case):
        narrow = next(each.name for each in session.models.values() if each.role == "formats")
        case = structs.replace(case, model=narrow)
    requests = _REQUESTS[::2] if session.options.quick else _REQUESTS
    command = ["bench", "kernels", str(checkpoints.served(session, case)), "--json"]
    command += [f"--context={_CONTEXT}", f"--prefill={_PROMPT}", "--decode", *map(str, requests)]
    variables = as_variables(session.settings(case))
    with patch.dict(os.environ, variables), redirect_stdout(io.StringIO()) as output:
        if main(command):
            return Outcome("`core bench kernels` failed", "fail")
    rows = [json.loads(line) for line in output.getvalue().splitlines()]
    sites: dict[str, list[str]] = {}
    for row in rows:
        ours, floor = row["microseconds"], row["roofline_microseconds"]
        cell = f"{row['phase']} {row['tokens']}: {ours:.1f} ({floor / ours:.0%})"
        sites.setdefault(f"{row['op']}={row['provider']} {row['spec']}", []).append(cell)
    lines = [f"{site}\n    {', '.join(cells)}" for site, cells in sites.items()]
    heading = f"{case.model}'s kernels, in microseconds (share of the roofline)"
    return Outcome("\n".join([heading, *lines]), figures={"timings": rows})


def time_model(session: Session, case: Case) -> Outcome:
    if reason := too_large(session, case):
        return Outcome(reason, "skip")
    roofline, rows = Roofline.of(session, case), []
    limits = {"max_model_len": 2 * _PROMPT, "max_num_seqs": max(_REQUESTS)}
    with LLM(checkpoints.served(session, case), **limits | session.settings(case)) as llm:
        fresh = ([random_tokens(_PROMPT, seed)] for seed in range(3))
        seconds = min(_generate(llm, prompts, 1)[0] for prompts in fresh)
        rows.append(_row("prefill", _PROMPT, seconds, roofline.seconds(1, _PROMPT, 0)))
        for count in _REQUESTS:
            affordable = roofline.seconds(count, _CONTEXT, 0) <= _PATIENCE
            if affordable and (step := decode_step(llm, count)):
                rows.append(_row("decode", count, step, roofline.seconds(count, 1, _CONTEXT)))
    heading = f"milliseconds a step on dummy weights, decoding at a context of {_CONTEXT}"
    return Outcome("\n".join([heading, *map(_line, rows)]), figures={"timings": rows})


def decode_step(
    llm: LLM, count: int, context: int = _CONTEXT, steps: tuple[int, int] = _STEPS
) -> float | None:
    """The difference between a long run and a short one, both from the prefix cache. None if the
    cache cannot hold this many requests."""
    prompts = [random_tokens(context, 1000 * count + index) for index in range(count)]
    _generate(llm, prompts, 1)
    times = []
    for tokens in steps:
        runs = [_generate(llm, prompts, tokens) for _ in range(2)]
        if not all(cached for _, cached in runs):
            return None
        times.append(min(seconds for seconds, _ in runs))
    step = (times[1] - times[0]) / (steps[1] - steps[0])
    return step if step > 0 else None


def _generate(llm: LLM, prompts: list[list[int]], tokens: int) -> tuple[float, bool]:
    """The seconds taken, and whether every prompt was found in the prefix cache."""
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    return seconds, all(output.num_cached_tokens > 0.9 * len(prompts[0]) for output in outputs)


def _row(phase: str, tokens: int, seconds: float, floor: float) -> dict[str, Any]:
    times = {"milliseconds": seconds * 1e3, "roofline_milliseconds": floor * 1e3}
    return {"phase": phase, "tokens": tokens, **times}


def _line(row: dict[str, Any]) -> str:
    ours, floor = row["milliseconds"], row["roofline_milliseconds"]
    times = f"{ours:>9.2f}   roofline {floor:>8.2f} ({floor / ours:.0%})"
    return f"{row['phase']:<8}{row['tokens']:>5} tokens {times}"
