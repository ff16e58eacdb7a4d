"""From settings to a warm rank. Whatever can be refused is refused before weights load."""

import logging
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from core.engine.agreement import agree_on_kernels, check_alike, check_sums
from core.engine.cache_size import Budget, explain_length, size_cache
from core.engine.dp_sync import DPSync
from core.engine.engine import Engine
from core.engine.executor import Executor
from core.engine.fit import check_fit
from core.engine.meta_model import MetaModel, open_platform
from core.engine.rendezvous import Rendezvous
from core.ipc import heartbeat
from core.kernels.selection import presume_kernels
from core.loading.source import ModelSource, download_weights
from core.log import size
from core.parallel.layout import Groups, Place
from core.platforms import Platform
from core.plugins import Registry
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.scheduler import Scheduler
from core.settings import EngineSettings
from core.worker.messages import WorkerOutput
from core.worker.model_runner import ModelRunner
from core.worker.speculation.policy import DraftPolicy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    meta_model: MetaModel
    rendezvous: Rendezvous
    executor: ModelRunner
    pages: int
    max_len: int
    kernels: dict[str, str]
    kernel_fallbacks: int

    def lead(self) -> Engine:
        """Put a scheduler in front of this rank and its followers."""
        plan, layout, policy = self.meta_model, self.rendezvous.layout, None
        platform, settings, drafter = plan.platform, plan.platform.settings, plan.drafter
        if drafter:
            policy = DraftPolicy(
                drafter, plan.planned.model, platform.macs_per_byte, plan.max_tokens
            )
        lockstep = DPSync(self.rendezvous.hosts(platform)) if layout.dp_ranks > 1 else None
        dispatcher = Executor(
            self.executor, policy, self.rendezvous.followers(WorkerOutput), lockstep
        )
        overhang = drafter.overhang if drafter else 0
        cache = KVCacheManager(
            self.pages, settings.block_size, settings.enable_prefix_caching, overhang
        )
        scheduler = Scheduler(cache, plan.max_seqs, plan.max_tokens, plan.lookahead, layout.stages)
        depth = layout.stages - 1 or int(settings.async_scheduling)
        return Engine(scheduler, dispatcher, self.max_len, depth)


def start_rank(
    settings: EngineSettings,
    source: ModelSource,
    registry: Registry,
    rendezvous: Rendezvous,
    place: Place,
) -> Rank:
    began = time.monotonic()
    platform = open_platform(settings, registry, place)
    check_alike(rendezvous, platform)
    groups = rendezvous.groups(platform)
    if source.commit and not all(Path(shard).exists() for shard in source.shards or ()):
        _draw(structs.replace(source, shards=None), platform, registry, groups)
        with heartbeat.excused():
            source = download_weights(source, settings)
    meta_model = _draw(source, platform, registry, groups)

    choices = agree_on_kernels(rendezvous, meta_model, registry)
    capturer = None if settings.enforce_eager else platform.capturer()
    for choice in choices:
        choice.bind(capturer)
    check_sums(meta_model)
    providers = Counter(choice.provider for choice in choices)
    summary = ", ".join(f"{count} {provider}" for provider, count in providers.items())
    log.info("Kernels: %s, in %.1f s", summary, time.monotonic() - began)

    def agreed(topic: str, budget: Budget, limit: int) -> tuple[int, int]:
        each = rendezvous.gather(topic, size_cache(settings, budget, limit, meta_model.max_seqs))
        return min(pages for pages, _ in each), min(length for _, length in each)

    budget = meta_model.budget(platform.memory())
    pages, max_len = agreed("estimated", budget, source.max_len)
    meta_model.planned.load(max_len)
    rendezvous.gather("loaded", True)
    loaded = time.monotonic()
    if platform.compiles:
        budget = _measured(meta_model, budget, max_len)
        pages, max_len = agreed("measured", budget, max_len)
    explain_length(settings, max_len, source.max_len)
    log.info(
        "KV cache: %s of %s, for %d tokens; a request may have %d",
        *(size(pages * budget.page), meta_model.planned.context.precision.cache),
        *(pages * settings.block_size, max_len),
    )
    executor = meta_model.model_runner(pages, max_len, capturer)
    executor.warm_up(meta_model.max_tokens)
    log.info("Warm-up: %.1f s", time.monotonic() - loaded)
    kernels = {choice.site.name: choice.provider for choice in choices}
    fallbacks = sum(choice.fell_back for choice in choices)
    return Rank(meta_model, rendezvous, executor, pages, max_len, kernels, fallbacks)


def _draw(source: ModelSource, platform: Platform, registry: Registry, groups: Groups) -> MetaModel:
    meta_model = MetaModel.build(source, platform, registry, groups)
    presume_kernels(meta_model.sites, registry, platform)
    check_fit(meta_model, registry, platform.memory())
    return meta_model


def _measured(meta_model: MetaModel, estimate: Budget, max_len: int) -> Budget:
    """Run steps of every size, which compiles every kernel, and see what memory is really left."""

    def rehearse() -> None:
        with closing(meta_model.model_runner(0, max_len, None)) as executor:
            executor.profile_run(meta_model.max_tokens)

    peak = meta_model.platform.peak_bytes(rehearse)
    available = meta_model.platform.memory().available + estimate.weights
    # A quarter more for what the allocator loses between blocks.
    workspace = estimate.workspace if peak is None else peak * 5 // 4 + estimate.graphs
    return replace(estimate, available=available, workspace=workspace)
