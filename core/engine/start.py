"""From settings to a warm engine. Whatever can be refused is refused before weights load."""

import logging
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

from core.cache.manager import CacheManager
from core.cache.sizing import Budget, explain_length, size_cache
from core.engine.blueprint import Blueprint, open_platform
from core.engine.engine import Engine
from core.kernels.selection import choose_kernels
from core.loading.source import ModelSource
from core.log import size
from core.parallel import Group
from core.plugins import Registry
from core.scheduler.scheduler import Scheduler
from core.settings import EngineSettings

log = logging.getLogger(__name__)


def start_engine(settings: EngineSettings, source: ModelSource, registry: Registry) -> Engine:
    began = time.monotonic()
    platform = open_platform(settings, registry)
    blueprint = Blueprint.draw(source, platform, registry, Group())
    choices = choose_kernels(blueprint.sites, registry, platform)
    capturer = None if settings.enforce_eager else platform.capturer()
    for choice in choices:
        choice.bind(capturer)
    providers = Counter(choice.provider for choice in choices)
    chosen = time.monotonic()
    summary = ", ".join(f"{count} {provider}" for provider, count in providers.items())
    log.info("Kernels: %s, in %.1f s", summary, chosen - began)

    max_seqs, max_tokens = blueprint.max_seqs, blueprint.max_tokens
    budget = blueprint.budget(platform.memory())
    pages, max_len = size_cache(settings, budget, source.max_len, max_seqs)
    blueprint.planned.load(max_len)
    loaded = time.monotonic()
    log.info("Weights: %s, in %.1f s", size(budget.weights), loaded - chosen)
    if platform.compiles:
        budget = _measured(blueprint, budget, max_len)
        pages, max_len = size_cache(settings, budget, max_len, max_seqs)
    explain_length(settings, max_len, source.max_len)
    log.info(
        "KV cache: %s of %s, for %d tokens; a request may have %d",
        *(size(pages * budget.page), blueprint.planned.context.precision.cache),
        *(pages * settings.block_size, max_len),
    )

    executor = blueprint.executor(pages, max_len, capturer)
    executor.warm_up(max_tokens)
    log.info("Warm-up: %.1f s", time.monotonic() - loaded)
    overhang = blueprint.drafter.overhang if blueprint.drafter else 0
    cache = CacheManager(pages, settings.block_size, settings.enable_prefix_caching, overhang)
    scheduler = Scheduler(cache, max_seqs, max_tokens, blueprint.lookahead)
    return Engine(scheduler, executor, max_len, depth=int(settings.async_scheduling))


def _measured(blueprint: Blueprint, estimate: Budget, max_len: int) -> Budget:
    """Run steps of every size, which compiles every kernel, and see what memory is really left."""

    def rehearse() -> None:
        with closing(blueprint.executor(0, max_len, None)) as executor:
            executor.rehearse(blueprint.max_tokens)

    peak = blueprint.platform.peak_bytes(rehearse)
    available = blueprint.platform.memory().available + estimate.weights
    # Captured steps keep temporaries of their own, apart from those of eager ones.
    workspace = estimate.workspace if peak is None else peak * 3 // 2
    return replace(estimate, available=available, workspace=workspace)
