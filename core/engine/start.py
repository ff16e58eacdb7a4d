"""From settings to a warm rank. Whatever can be refused is refused before weights load."""

import logging
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from core import pulse
from core.cache.manager import CacheManager
from core.cache.sizing import Budget, explain_length, size_cache
from core.engine.agreement import agree_on_kernels, check_alike, check_sums
from core.engine.blueprint import Blueprint, open_platform
from core.engine.engine import Engine
from core.engine.fit import check_fit
from core.executor.dispatch import Dispatcher
from core.executor.executor import Executor
from core.executor.lockstep import Lockstep
from core.executor.results import Outcome
from core.kernels.selection import presume_kernels
from core.loading.source import ModelSource, download_weights
from core.log import size
from core.parallel.layout import Groups, Place
from core.parallel.meeting import Meeting
from core.platforms import Platform
from core.plugins import Registry
from core.scheduler.scheduler import Scheduler
from core.settings import EngineSettings
from core.speculation.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    blueprint: Blueprint
    meeting: Meeting
    executor: Executor
    pages: int
    max_len: int
    kernels: dict[str, str]
    kernel_fallbacks: int

    def lead(self) -> Engine:
        """Put a scheduler in front of this rank and its followers."""
        plan, layout, policy = self.blueprint, self.meeting.layout, None
        platform, settings, drafter = plan.platform, plan.platform.settings, plan.drafter
        if drafter:
            policy = Policy(drafter, plan.planned.model, platform.macs_per_byte, plan.max_tokens)
        lockstep = Lockstep(self.meeting.hosts(platform)) if layout.lanes > 1 else None
        dispatcher = Dispatcher(self.executor, policy, self.meeting.followers(Outcome), lockstep)
        overhang = drafter.overhang if drafter else 0
        cache = CacheManager(
            self.pages, settings.block_size, settings.enable_prefix_caching, overhang
        )
        scheduler = Scheduler(cache, plan.max_seqs, plan.max_tokens, plan.lookahead, layout.stages)
        depth = layout.stages - 1 or int(settings.async_scheduling)
        return Engine(scheduler, dispatcher, self.max_len, depth)


def start_rank(
    settings: EngineSettings,
    source: ModelSource,
    registry: Registry,
    meeting: Meeting,
    place: Place,
) -> Rank:
    began = time.monotonic()
    platform = open_platform(settings, registry, place)
    check_alike(meeting, platform)
    groups = meeting.groups(platform)
    if source.commit and not all(Path(shard).exists() for shard in source.shards or ()):
        _draw(structs.replace(source, shards=None), platform, registry, groups)
        with pulse.excused():
            source = download_weights(source, settings)
    blueprint = _draw(source, platform, registry, groups)

    choices = agree_on_kernels(meeting, blueprint, registry)
    capturer = None if settings.enforce_eager else platform.capturer()
    for choice in choices:
        choice.bind(capturer)
    check_sums(blueprint)
    providers = Counter(choice.provider for choice in choices)
    summary = ", ".join(f"{count} {provider}" for provider, count in providers.items())
    log.info("Kernels: %s, in %.1f s", summary, time.monotonic() - began)

    def agreed(topic: str, budget: Budget, limit: int) -> tuple[int, int]:
        each = meeting.gather(topic, size_cache(settings, budget, limit, blueprint.max_seqs))
        return min(pages for pages, _ in each), min(length for _, length in each)

    budget = blueprint.budget(platform.memory())
    pages, max_len = agreed("estimated", budget, source.max_len)
    blueprint.planned.load(max_len)
    meeting.gather("loaded", True)
    loaded = time.monotonic()
    if platform.compiles:
        budget = _measured(blueprint, budget, max_len)
        pages, max_len = agreed("measured", budget, max_len)
    explain_length(settings, max_len, source.max_len)
    log.info(
        "KV cache: %s of %s, for %d tokens; a request may have %d",
        *(size(pages * budget.page), blueprint.planned.context.precision.cache),
        *(pages * settings.block_size, max_len),
    )
    executor = blueprint.executor(pages, max_len, capturer)
    executor.warm_up(blueprint.max_tokens)
    log.info("Warm-up: %.1f s", time.monotonic() - loaded)
    kernels = {choice.site.name: choice.provider for choice in choices}
    fallbacks = sum(choice.fell_back for choice in choices)
    return Rank(blueprint, meeting, executor, pages, max_len, kernels, fallbacks)


def _draw(source: ModelSource, platform: Platform, registry: Registry, groups: Groups) -> Blueprint:
    blueprint = Blueprint.draw(source, platform, registry, groups)
    presume_kernels(blueprint.sites, registry, platform)
    check_fit(blueprint, registry, platform.memory())
    return blueprint


def _measured(blueprint: Blueprint, estimate: Budget, max_len: int) -> Budget:
    """Run steps of every size, which compiles every kernel, and see what memory is really left."""

    def rehearse() -> None:
        with closing(blueprint.executor(0, max_len, None)) as executor:
            executor.rehearse(blueprint.max_tokens)

    peak = blueprint.platform.peak_bytes(rehearse)
    available = blueprint.platform.memory().available + estimate.weights
    # A quarter more for what the allocator loses between blocks.
    workspace = estimate.workspace if peak is None else peak * 5 // 4 + estimate.graphs
    return replace(estimate, available=available, workspace=workspace)
