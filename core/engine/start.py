"""From settings to a warm engine. Whatever can be refused is refused before weights load."""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Self

from core.cache.manager import CacheManager
from core.cache.sizing import Budget, size_cache
from core.engine.engine import Engine
from core.executor.executor import SCORING_ROWS, Executor
from core.executor.runner import Runner
from core.executor.sampler import SamplingSites
from core.kernels.selection import Choice, choose_kernels
from core.layers import CachingLayer
from core.loading.model import PlannedModel
from core.loading.source import ModelSource
from core.log import size
from core.ops import LinearSpec
from core.platforms import Platform
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.scheduler.scheduler import Scheduler
from core.settings import EngineSettings
from core.speculation.drafter import Drafter
from core.speculation.mtp import MTPDrafter
from core.speculation.ngram import NgramDrafter
from core.speculation.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    """A model without weights, on its platform, with a kernel chosen for every site."""

    platform: Platform
    planned: PlannedModel
    sampling: SamplingSites
    drafter: Drafter | None
    choices: list[Choice]

    @classmethod
    def draw(cls, settings: EngineSettings, source: ModelSource, registry: Registry) -> Self:
        platform = resolve_name(choose_platform(registry, settings.platform).load)(settings)
        log.info("Platform %s: %s", platform.name, platform.describe())
        planned = PlannedModel.build(source, platform, registry)
        sampling = SamplingSites.plan(planned.context, source.config["vocab_size"])
        drafter = _drafter(settings, planned)
        sites = list(planned.context.sites.values())
        return cls(platform, planned, sampling, drafter, choose_kernels(sites, registry, platform))


def _drafter(settings: EngineSettings, planned: PlannedModel) -> Drafter | None:
    if not (config := settings.speculative_config):
        return None
    if planned.mtp:
        return MTPDrafter(config.num_speculative_tokens, planned.model, planned.mtp)
    return NgramDrafter(config, planned.context)


def start_engine(settings: EngineSettings, source: ModelSource, registry: Registry) -> Engine:
    began = time.monotonic()
    blueprint = Blueprint.draw(settings, source, registry)
    platform, planned = blueprint.platform, blueprint.planned
    capturer = None if settings.enforce_eager else platform.capturer()
    for choice in blueprint.choices:
        choice.bind(capturer)
    providers = Counter(choice.provider for choice in blueprint.choices)
    chosen = time.monotonic()
    summary = ", ".join(f"{count} {provider}" for provider, count in providers.items())
    log.info("Kernels: %s, in %.1f s", summary, chosen - began)

    max_seqs = settings.max_num_seqs or platform.max_num_seqs
    max_tokens = settings.max_num_batched_tokens or platform.max_num_batched_tokens
    drafter = blueprint.drafter
    lookahead, overhang = (drafter.most, drafter.overhang) if drafter else (0, 0)
    caching = [layer for layer in planned.model.modules() if isinstance(layer, CachingLayer)]
    memory = platform.memory()
    budget = Budget(
        total=memory.total,
        available=memory.available,
        weights=planned.nbytes(),
        workspace=4 * max_seqs * planned.context.max_model_len  # the rows' tokens
        + _workspace(planned, source.config["vocab_size"], max_seqs * (1 + lookahead), max_tokens),
        page=sum(layer.page_bytes for layer in caching),
        default_cache=platform.default_cache_bytes,
    )
    pages, max_len = size_cache(settings, budget, source.max_len, max_seqs)

    model = planned.load(max_len)
    log.info("Weights: %s, in %.1f s", size(budget.weights), time.monotonic() - chosen)
    for layer in caching:
        layer.allocate(pages + 1, platform)  # and the null page
    log.info(
        "KV cache: %s of %s, for %d tokens; a request may have %d",
        *(size(pages * budget.page), planned.context.precision.cache),
        *(pages * settings.block_size, max_len),
    )

    runner = Runner(model, capturer, min(max_seqs, max_tokens))
    speculation = (
        (drafter, Policy(drafter, model, platform.macs_per_byte, max_tokens)) if drafter else None
    )
    executor = Executor(platform, runner, blueprint.sampling, max_seqs, max_len, speculation)
    executor.warm_up(max_tokens)
    cache = CacheManager(pages, settings.block_size, settings.enable_prefix_caching, overhang)
    scheduler = Scheduler(cache, max_seqs, max_tokens, lookahead)
    return Engine(scheduler, executor, max_len, depth=int(settings.async_scheduling))


def _workspace(planned: PlannedModel, vocabulary: int, max_seqs: int, max_tokens: int) -> int:
    """A bound on a step's temporaries: a few copies of the widest activation and of the logits."""
    specs = (site.spec for site in planned.context.sites.values())
    widths = (s.inputs + s.outputs for s in specs if isinstance(s, LinearSpec))
    widest = max((width for width in widths if width < vocabulary), default=vocabulary)
    logits = max(min(max_seqs, max_tokens), SCORING_ROWS) * vocabulary
    return 4 * 4 * (max_tokens * widest + logits)
