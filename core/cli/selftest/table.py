"""The table of cases. To add a check, write its function and yield a `Case` for it here. To add a
model or a weight format, declare it in its plugin."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import msgspec

from core.cli.selftest.messages import Case, Outcome, Plan, Stage
from core.cli.selftest.session import Session
from core.log import size
from core.platforms import host_memory, usable_cores

_CHECKS = {
    "kernels": (Stage.KERNELS, "kernels:try_kernels"),
    "serve": (Stage.SERVING, "serving:check_accuracy"),
    "embed": (Stage.SERVING, "embeddings:check_vectors"),
    "ready": (Stage.SERVING, "serving:check_readiness"),
    "http": (Stage.SERVING, "server:check_http"),
    "time-kernels": (Stage.TIMING, "timing:time_kernels"),
    "time-model": (Stage.TIMING, "timing:time_model"),
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "fp32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},  # on a CPU, this has kernels of its own
    "drafts": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    "lora": {"enable_lora": True},
    "two-ranks": {"tensor_parallel_size": 2},
}
"""Engine settings, by the last part of a case's name. Any other name there is a weight format's."""
_BYTES_PER_JOB = 4 << 30  # a worker and its trial process, each with torch and a GPU context


def _case(kind: str, model: str, variant: str = "default") -> Case:
    weight_format = "" if variant in _VARIANTS else variant
    name = f"{kind}/{model}/{variant}"
    return Case(name, *_CHECKS[kind], model, weight_format, _VARIANTS.get(variant, {}))


def cases(session: Session) -> Iterator[Case]:
    quick, emulated = session.options.quick, bool(session.options.emulate)
    reduced = quick and emulated
    formats = [] if reduced else list(session.formats)
    names = {
        role: [model.name for model in session.models.values() if model.role == role]
        for role in ("formats", "family", "embedding", "timing")
    }
    for path in session.declared[1]:
        yield Case(f"plugin/{path}", Stage.KERNELS, "table:report_unloadable")

    for model in names["formats"]:
        served = ["default"] if reduced else ["default", "fp32", *formats, "two-ranks"]
        tried = [*served, "bf16", "drafts", *([] if emulated else ["lora"])]
        yield from (_case("kernels", model, each) for each in tried)
        yield from (_case("serve", model, each) for each in served)
        yield _case("ready", model, "drafts")
        over_http = ["default"] if quick or emulated else ["default", *formats]
        yield from (_case("http", model, each) for each in over_http)

    if quick and not emulated:
        yield Case("kernels/other-families", Stage.SERVING, "kernels:try_the_rest")
    variants = ["default"] if emulated else ["default", "fp32"]
    for role, check in () if quick else (("family", "serve"), ("embedding", "embed")):
        for model, kind, variant in product(names[role], ("kernels", check), variants):
            yield _case(kind, model, variant)

    # An emulator's speed says nothing about its GPU's.
    for model in [] if emulated else names["timing"]:
        at_load = [name for name in formats if not session.formats[name].convert]
        for variant in ["default"] if quick else ["default", *at_load]:
            yield from (_case(k, model, variant) for k in ("kernels", "time-kernels", "time-model"))


def plan(session: Session, case: Case) -> Outcome:
    platform, memory = session.platform, session.platform.memory()
    # A CPU's own kernels use every core, so there more jobs only overlap the start-ups.
    cores_per_job = 4 if session.on_host and not session.options.emulate else 1
    by_memory = min(memory.available, host_memory()[1]) // _BYTES_PER_JOB
    jobs = max(1, min(usable_cores() // cores_per_job, by_memory, 16))
    if not session.models:
        return Outcome(f"No plugin declares a model to test.{session.registry.faults()}", "fail")
    kernels = [kernel.name for kernel in session.kernels]
    listed = [each for each in cases(session) if kernels or "kernels/" not in each.name]
    figures = msgspec.to_builtins(Plan(listed, jobs, kernels, session.on_host))
    free = f"{size(memory.available)} of {size(memory.total)} free"
    return Outcome(f"{platform.name}: {platform.describe()}, {free}", figures=figures)


def report_unloadable(session: Session, case: Case) -> Outcome:
    return Outcome(session.declared[1][case.name.removeprefix("plugin/")], "fail")
