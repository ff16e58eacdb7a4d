"""`core plan`."""

import json
import math
from dataclasses import asdict, dataclass

from msgspec import structs

from core import log
from core.engine.fit import build_stages, check_fit
from core.engine.meta_model import MetaModel, open_platform
from core.errors import StartupError, printable
from core.layers import Layer
from core.loading.source import ModelSource, describe_at_hand
from core.log import size
from core.parallel.layout import Groups, ParallelLayout, Place
from core.platforms import Platform
from core.platforms.reference import ReferencePlatform
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core.settings.plan import PlanSettings

_BAR = 60


@dataclass(frozen=True)
class Device:
    """In bytes."""

    weights: int
    cache: int
    activations: int
    graphs: int
    free: int


@dataclass(frozen=True)
class Report:
    """Figures for a device are those of the fullest stage; tokens and requests are over all."""

    model: str
    device: str
    devices: int
    parameters: int
    fits: bool
    problem: str | None
    memory_bytes_per_device: int
    weight_bytes_per_device: int
    kv_bytes_per_token_per_device: int
    kv_tokens: int
    max_model_len: int
    concurrent_requests: int
    context: int
    decode_tokens_per_second_ceiling: float
    stages: list[Device]


def run(settings: PlanSettings, registry: Registry) -> int:
    log.configure("debug" if settings.log_level == "debug" else "error")
    entry = choose_platform(registry, settings.platform, settings.gpu or settings.emulate)
    source = describe_at_hand(settings, registry)
    if settings.gpu:
        platform = registry.load(entry.load).stand_in(settings, settings.gpu)
    else:
        platform = open_platform(settings, registry, Place(0, ParallelLayout.of(settings).world))
    report = _report(source, platform, registry, settings.context)
    print(json.dumps(asdict(report), indent=2) if settings.as_json else _drawn(report))
    return int(not report.fits)


def _report(source: ModelSource, platform: Platform, registry: Registry, context: int) -> Report:
    settings, memory = platform.settings, platform.memory()
    layout, stages = ParallelLayout.of(settings), build_stages(source, platform, registry)
    budgets, problem = [stage.budget(memory) for stage in stages], None
    try:
        sizes = [check_fit(stage, registry, memory) for stage in stages]
        pages, max_len = min(pages for pages, _ in sizes), min(length for _, length in sizes)
    except StartupError as error:
        pages, max_len, problem = 0, 0, str(error)

    caches, context = layout.replicas * layout.dp_ranks, min(context, max_len or context)
    layers = (m for stage in stages for m in stage.planned.model.modules() if isinstance(m, Layer))
    limits = platform.roofline(stages[0].planned.context.dtype)
    return Report(
        model=source.name,
        device=platform.describe(),
        devices=layout.world,
        parameters=_parameters(source, registry),
        fits=not problem,
        problem=problem,
        memory_bytes_per_device=memory.total,
        weight_bytes_per_device=max(budget.weights for budget in budgets),
        kv_bytes_per_token_per_device=max(b.page for b in budgets) // settings.block_size,
        kv_tokens=caches * pages * settings.block_size,
        max_model_len=max_len,
        concurrent_requests=caches
        * min(stages[0].max_seqs, pages // -(-context // settings.block_size)),
        context=context,
        decode_tokens_per_second_ceiling=limits[0] / sum(layer.work(1)[0] for layer in layers),
        stages=[
            Device(
                b.weights,
                pages * b.page,
                b.workspace - b.graphs,
                b.graphs,
                b.spare - pages * b.page,
            )
            for b in budgets
        ],
    )


def _parameters(source: ModelSource, registry: Registry) -> int:
    """Of the whole model, less any MTP layer."""
    plain = structs.replace(source, shards=None, reader=None, quantizer=None)
    platform = ReferencePlatform(EngineSettings.model_construct())
    checkpoint = MetaModel.build(plain, platform, registry, Groups()).planned.context.checkpoint
    return sum(math.prod(checkpoint.describe(name)[1]) for name in checkpoint.names())


def _drawn(r: Report) -> str:
    lines = [f"{printable(r.model)}: {r.parameters:,} parameters, on {r.devices} x {r.device}"]
    for index, stage in enumerate(r.stages):
        parts = dict(zip("#=+g.", asdict(stage).items(), strict=True))
        scale = _BAR / max(r.memory_bytes_per_device, sum(max(n, 0) for _, n in parts.values()))
        bar = "".join(mark * round(max(count, 0) * scale) for mark, (_, count) in parts.items())
        where = f"Each device{f' of stage {index}' if len(r.stages) > 1 else ''}"
        lines += ["", f"{where}, of {size(r.memory_bytes_per_device)}:", f"  [{bar:<{_BAR}}]"]
        for mark, (name, count) in parts.items():
            lines.append(f"  {mark} {name if count >= 0 else 'short by':<12}{size(abs(count)):>11}")
    lines.append("")
    if r.problem:
        return "\n".join([*lines, f"It does not fit. {printable(r.problem)}"])
    lines += [
        f"Cache: {r.kv_tokens:,} tokens, at {size(r.kv_bytes_per_token_per_device)} on a device",
        f"Requests: {r.concurrent_requests} at once with {r.context:,} tokens each; "
        f"one may have {r.max_model_len:,}",
        f"Ceiling: {r.decode_tokens_per_second_ceiling:.0f} tokens a second for one stream, "
        "from memory bandwidth alone",
    ]
    return "\n".join(lines)
