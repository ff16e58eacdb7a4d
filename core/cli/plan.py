"""`core plan`: whether a model fits its devices, and how their memory would be used."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from msgspec import structs

from core import log
from core.engine.cache_size import common_cache_size
from core.engine.memory_fit import build_stages, check_fit
from core.engine.meta_model import MetaModel, open_platform
from core.errors import StartupError, printable
from core.frontend.assets import Assets
from core.frontend.chat import read_template
from core.layers import Layer
from core.loading.source import ModelSource, describe_without_download
from core.log import size
from core.parallel.layout import Groups, ParallelLayout, Place
from core.parallel.shared_experts import shared_instead
from core.parsers import choose_syntaxes
from core.platforms import Platform
from core.platforms.reference import ReferencePlatform
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core.settings.plan import PlanSettings
from core.step.cache_group import CacheGroup

_BAR = 60


@dataclass(frozen=True)
class Device:
    """How the memory of one stage's devices is used, in bytes."""

    weights: int
    cache: int
    activations: int
    graphs: int
    free: int


@dataclass(frozen=True)
class CacheGroupReport:
    """One cache group on a device."""

    name: str
    pages: int
    bytes: int
    bytes_per_request: int
    """What a request of the report's `context` holds."""


@dataclass(frozen=True)
class Report:
    """What `core plan` prints. Figures for a device are those of the fullest stage, and tokens and
    requests are totals over all devices."""

    model: str
    device: str
    devices: int
    parameters: int
    fits: bool
    problem: str | None
    memory_bytes_per_device: int
    weight_bytes_per_device: int
    kv_bytes_per_token_per_device: int
    """What each further token adds to a long request. Windows and states add nothing."""
    kv_tokens: int
    max_model_len: int
    concurrent_requests: int
    context: int
    decode_tokens_per_second_ceiling: float
    stages: list[Device]
    cache_bytes_per_request_per_device: int
    cache_groups: list[CacheGroupReport]
    dp_attention: bool


def run(settings: PlanSettings, registry: Registry) -> int:
    log.configure("debug" if settings.log_level == "debug" else "error")
    entry = choose_platform(registry, settings.platform, settings.gpu or settings.emulate)
    as_planned = settings.model_copy(update={"platform": entry.name})  # and not this host's own
    source = describe_without_download(as_planned, registry)
    _check_prompt_settings(source, settings, registry)
    if settings.gpu:
        platform = registry.load(entry.load).stand_in(settings, settings.gpu)
    else:
        platform = open_platform(settings, registry, Place(0, ParallelLayout.of(settings).world))
    report = _report(source, platform, registry, settings.context)
    if shared := shared_instead(settings, report.problem or ""):
        platform.settings = shared
        report = _report(source, platform, registry, settings.context)
    print(json.dumps(asdict(report), indent=2) if settings.as_json else _as_text(report))
    return int(not report.fits)


def _check_prompt_settings(source: ModelSource, settings: PlanSettings, registry: Registry) -> None:
    """Refuse the tokenizer, template, parsers and sampling defaults that a server would."""
    Assets.load(settings.model_copy(update={"load_format": "dummy"}), registry)
    # A config alone can be planned, and then has no tokenizer to check these against.
    template = read_template(settings.chat_template) if settings.chat_template else ""
    parsers = (settings.reasoning_parser, settings.tool_call_parser)
    choose_syntaxes(registry, *parsers, template, source.config)


def _report(source: ModelSource, platform: Platform, registry: Registry, context: int) -> Report:
    settings, memory = platform.settings, platform.memory()
    layout, stages = ParallelLayout.of(settings), build_stages(source, platform, registry)
    budgets, limits, problem = [stage.budget(memory) for stage in stages], stages[0].limits, None
    try:
        sizes = [check_fit(stage, registry, memory) for stage in stages]
    except StartupError as error:
        sizes, problem = [stage.uniform_cache(max_len=0) for stage in stages], str(error)
    cache = common_cache_size(sizes, settings.block_size)

    def on_fullest(pages: Mapping[CacheGroup, int]) -> int:
        return max(budget.nbytes(pages) for budget in budgets)

    caches, context = layout.replicas * layout.dp_ranks, min(context, cache.max_len or context)
    pages = cache.pages
    request = {group: limits.request_pages(group, context) for group in pages}
    concurrent = min(cache.max_seqs, *(pages[group] // request[group] for group in pages))
    # A model with only windows grows too, until a request fills its window.
    growing = [group for group in pages if group.grows] or list(pages)[:1]
    span = math.lcm(*(group.tokens_per_page(settings.block_size) for group in growing))
    per_span = {group: span // group.tokens_per_page(settings.block_size) for group in growing}
    layers = (m for stage in stages for m in stage.planned.model.modules() if isinstance(m, Layer))
    bandwidth, _ = platform.roofline(stages[0].planned.context.dtype)
    return Report(
        model=source.name,
        device=platform.describe(),
        devices=layout.world,
        parameters=_parameters(source, registry),
        fits=not problem,
        problem=problem,
        memory_bytes_per_device=memory.total,
        weight_bytes_per_device=max(budget.weights for budget in budgets),
        kv_bytes_per_token_per_device=on_fullest(per_span) // span,
        kv_tokens=caches * cache.tokens(settings.block_size),
        max_model_len=cache.max_len,
        concurrent_requests=caches * concurrent,
        context=context,
        decode_tokens_per_second_ceiling=bandwidth / sum(layer.work(1)[0] for layer in layers),
        stages=[
            Device(
                weights=budget.weights,
                cache=budget.nbytes(pages),
                activations=budget.workspace - budget.graphs,
                graphs=budget.graphs,
                free=budget.spare - budget.nbytes(pages),
            )
            for budget in budgets
        ],
        cache_bytes_per_request_per_device=on_fullest(request),
        cache_groups=[
            CacheGroupReport(
                str(group), count, on_fullest({group: count}), on_fullest({group: request[group]})
            )
            for group, count in pages.items()
        ],
        dp_attention=layout.dp_ranks > 1,
    )


def _parameters(source: ModelSource, registry: Registry) -> int:
    """The parameter count of the whole model, less any MTP layer."""
    plain = structs.replace(source, shards=None, reader=None, quantizer=None)
    platform = ReferencePlatform(EngineSettings.model_construct())
    checkpoint = MetaModel.build(plain, platform, registry, Groups()).planned.context.checkpoint
    return sum(math.prod(checkpoint.describe(name)[1]) for name in checkpoint.names())


def _as_text(r: Report) -> str:
    lines = [f"{printable(r.model)}: {r.parameters:,} parameters, on {r.devices} x {r.device}"]
    if r.dp_attention:
        lines.append("The devices share the experts, and each has its own requests: DP attention.")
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
    if not r.cache_bytes_per_request_per_device:  # an encoder, which has no decoding either
        lines.append(f"There is no cache. A request may have {r.max_model_len:,} tokens.")
        return "\n".join(lines)
    lines += [
        f"Cache: {r.kv_tokens:,} tokens, at {size(r.kv_bytes_per_token_per_device)} on a device",
        *(
            f"  {group.name:<14}{size(group.bytes):>11} in {group.pages:,} pages; "
            f"a request holds {size(group.bytes_per_request)}"
            for group in r.cache_groups
            if len(r.cache_groups) > 1
        ),
        f"Requests: {r.concurrent_requests} at once with {r.context:,} tokens each; "
        f"one may have {r.max_model_len:,}",
        f"Ceiling: {r.decode_tokens_per_second_ceiling:.0f} tokens a second for one stream, "
        "from memory bandwidth alone",
    ]
    return "\n".join(lines)
