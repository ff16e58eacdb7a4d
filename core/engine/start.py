"""Starts one rank, from its settings to a warm model runner.

Whatever can be refused is refused before the weights load.
"""

import logging
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from core.engine.agreement import (
    CaptureAgreement,
    agree_on_kernels,
    check_all_reduce,
    check_same_device,
)
from core.engine.cache_size import (
    CacheSize,
    MemoryBudget,
    common_cache_size,
    size_cache,
    warn_of_lowered_limits,
)
from core.engine.cache_split import RequestLimits
from core.engine.commands import run_command
from core.engine.dp_sync import DPSync
from core.engine.engine import Engine
from core.engine.executor import Executor
from core.engine.memory_fit import check_fit
from core.engine.meta_model import MetaModel, open_platform
from core.engine.rank_connectors import RankConnectors
from core.engine.rendezvous import Rendezvous
from core.engine.report import KernelReport, MemoryReport, RankReport
from core.engine.rollouts.sleeper import Sleeper, check_can_sleep
from core.engine.rollouts.updater import WeightUpdater
from core.ipc import heartbeat
from core.kernels.selection import presume_kernels
from core.loading.source import ModelSource, download_weights, without_missing_shards
from core.log import size
from core.parallel.layout import Groups, Place
from core.platforms import Platform
from core.plugins import Registry
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.scheduler import Scheduler
from core.settings import EngineSettings
from core.worker.messages import WorkerOutput
from core.worker.model_runner import ModelRunner
from core.worker.speculation.backlog import DraftBacklog
from core.worker.speculation.drafter import Drafter
from core.worker.speculation.policy import DraftPolicy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Worker:
    """A rank that has started: its weights are loaded, its cache allocated, and its graphs warm."""

    meta_model: MetaModel
    rendezvous: Rendezvous
    model_runner: ModelRunner
    cache: CacheSize
    kernels: dict[str, str]
    """The provider of each site's kernel."""
    kernel_fallbacks: int
    updater: WeightUpdater
    sleeper: Sleeper | None
    """None without --enable-sleep-mode."""
    connectors: RankConnectors
    report: RankReport

    def make_engine(self) -> Engine:
        """On a leader: put a scheduler and an executor in front of this rank and its followers."""
        model, layout, policy = self.meta_model, self.rendezvous.layout, None
        platform, settings, drafter = model.platform, model.platform.settings, model.drafter
        dp_sync = DPSync(self.rendezvous.host_group(platform)) if layout.dp_ranks > 1 else None
        followers = self.rendezvous.accept_followers(WorkerOutput)
        cache_manager = KVCacheManager(
            self.cache.pages,
            settings.block_size,
            settings.enable_prefix_caching,
            lookahead=model.lookahead,
            extra_hashed_tokens=drafter.extra_hashed_tokens if drafter else 0,
        )
        link = self.connectors.lead(cache_manager, followers)
        if drafter:
            policy = _draft_policy(model, drafter, cache_manager)
        scheduler = Scheduler(
            cache_manager,
            max_num_seqs=self.cache.max_seqs,
            max_num_batched_tokens=model.max_tokens,
            lookahead=model.lookahead,
            stages=layout.stages,
            max_loras=settings.max_loras,
            chunked_prefill=not (model.source.pooling and model.source.pooling.encoder),
            connectors=link.manager if link else None,
        )
        # A pipeline keeps a step in each stage. Otherwise, async scheduling runs one step ahead.
        steps_ahead = layout.stages - 1 if layout.stages > 1 else int(settings.async_scheduling)
        return Engine(
            scheduler,
            Executor(self.model_runner, policy, followers, dp_sync),
            self.cache.max_len,
            steps_ahead,
            partial(run_command, self),
            link,
        )


def _draft_policy(model: MetaModel, drafter: Drafter, cache: KVCacheManager) -> DraftPolicy:
    planned, backlog = model.planned, None
    if drafter.lazy:
        sizes = (cache.page_size, drafter.max_drafts, model.max_tokens)
        backlog = DraftBacklog(lambda: cache.allocators[0].pool.drafted, *sizes)
    models = [each.model for each in (planned, planned.draft) if each]
    return DraftPolicy(drafter, models, model.platform, model.max_tokens, backlog)


def start_worker(
    settings: EngineSettings,
    source: ModelSource,
    registry: Registry,
    rendezvous: Rendezvous,
    place: Place,
) -> Worker:
    """Plan the model, choose its kernels, size the cache, load the weights, and warm up."""
    began = time.monotonic()
    platform = open_platform(settings, registry, place)
    check_same_device(rendezvous, platform)
    if settings.enable_sleep_mode:
        check_can_sleep(platform)
    groups = rendezvous.connect_groups(platform)
    if (on_disk := without_missing_shards(source)) != source:
        _build_if_it_fits(on_disk, platform, registry, groups)
        with heartbeat.excused():
            source = download_weights(source, settings)
    meta_model = _build_if_it_fits(source, platform, registry, groups)

    choices = agree_on_kernels(rendezvous, meta_model, registry)
    capturer = None if settings.enforce_eager else platform.capturer()
    for choice in choices:
        choice.bind(capturer)
    check_all_reduce(meta_model)
    providers = Counter(choice.provider for choice in choices)
    summary = ", ".join(f"{count} {provider}" for provider, count in providers.items())
    log.info("Kernels: %s, in %.1f s", summary, time.monotonic() - began)
    kernels = {choice.site.name: choice.provider for choice in choices}
    connectors = RankConnectors(meta_model, kernels, registry, rendezvous)

    def agree_on_cache(key: str, budget: MemoryBudget, limits: RequestLimits) -> CacheSize:
        return common_cache_size(
            rendezvous.gather(key, size_cache(settings, budget, limits)), limits.page_size
        )

    budget, limits = meta_model.budget(platform.memory()), meta_model.limits
    cache = agree_on_cache("estimated", budget, limits)
    updater = WeightUpdater(meta_model, registry, cache.max_len)
    meta_model.planned.load(cache.max_len)
    meta_model.planned.context.lora.allocate(platform)  # now, or profiling would count it twice
    sleeper = Sleeper(meta_model.planned, platform) if settings.enable_sleep_mode else None
    rendezvous.gather("loaded", True)
    loaded = time.monotonic()
    if platform.compiles:
        budget = _profile(meta_model, budget, cache.max_len)
        cache = agree_on_cache("measured", budget, replace(limits, max_len=cache.max_len))
    warn_of_lowered_limits(settings, cache, limits)
    _log_cache(meta_model, budget, cache)

    agreement = CaptureAgreement(rendezvous, settings.step_timeout / 2)
    model_runner = meta_model.model_runner(cache, capturer, agreement)
    if sleeper:
        sleeper.adopt_cache()
    model_runner.warm_up()
    log.info("Warm-up: %.1f s", time.monotonic() - loaded)
    connectors.attach(list(cache.pages), model_runner.stream)
    fallbacks = sum(choice.fell_back for choice in choices)
    return Worker(
        meta_model,
        rendezvous,
        model_runner,
        cache,
        kernels,
        fallbacks,
        updater,
        sleeper,
        connectors,
        RankReport(MemoryReport.of(budget, cache), [*map(KernelReport.of, choices)]),
    )


def _build_if_it_fits(
    source: ModelSource, platform: Platform, registry: Registry, groups: Groups
) -> MetaModel:
    meta_model = MetaModel.build(source, platform, registry, groups)
    presume_kernels(meta_model.sites, registry, platform)
    check_fit(meta_model, registry, platform.memory())
    return meta_model


def _profile(meta_model: MetaModel, estimate: MemoryBudget, max_len: int) -> MemoryBudget:
    """Run steps of every size, which compiles every kernel, and see what memory is really left."""

    def run() -> None:
        with closing(meta_model.model_runner(meta_model.uniform_cache(max_len))) as model_runner:
            model_runner.profile_run()

    peak = meta_model.platform.peak_bytes(run)
    available = meta_model.platform.memory().available + estimate.weights
    # A quarter more, for what the allocator loses between blocks.
    workspace = estimate.workspace if peak is None else peak * 5 // 4 + estimate.graphs
    return replace(estimate, available=available, workspace=workspace)


def _log_cache(meta_model: MetaModel, budget: MemoryBudget, cache: CacheSize) -> None:
    if not budget.page_bytes:
        log.info("There is no KV cache; a request may have %d tokens", cache.max_len)
        return
    page_size = meta_model.platform.settings.block_size
    log.info(
        "KV cache: %s of %s, for %d tokens; a request may have %d",
        *(size(budget.nbytes(cache.pages)), meta_model.planned.context.precision.cache),
        *(cache.tokens(page_size), cache.max_len),
    )
    if len(cache.groups) > 1:
        shares = (f"{g} {size(budget.nbytes({g: n}))} in {n} pages" for g, n in cache.groups)
        log.info("Cache groups: %s", ", ".join(shares))
