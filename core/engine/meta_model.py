import logging
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Self

import torch

from core.engine.cache_size import CacheSize, MemoryBudget, common_cache_size
from core.engine.cache_split import RequestLimits
from core.engine.pooling_limits import settings_for_pooling
from core.layers import CachingLayer
from core.layers.caching import cache_group, pass_own_batch
from core.layers.vision import find_tower
from core.loading.model import PlannedModel
from core.loading.source import ModelSource
from core.ops import ExpertsSpec, LinearSpec, Site, StreamsSpec
from core.parallel.layout import ALONE, Groups, Place
from core.platforms import Capturer, Memory, Platform
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core.step.cache_group import CacheGroup
from core.step.lookahead import decode_tokens
from core.worker.graph_runner import GraphRunner
from core.worker.graph_set import SyncCaptureFailure
from core.worker.model_runner import PROMPT_LOGPROBS_CHUNK, ModelRunner
from core.worker.pooling_runner import PoolingRunner
from core.worker.sites import StepSites
from core.worker.speculation.drafter import DraftContext, Drafter

log = logging.getLogger(__name__)

_INT32_BYTES = _FP32_BYTES = 4
_PIECEWISE_TOKENS = 512  # about the longest step with prefills that is captured
_LIVE_COPIES = 4  # of the widest activation, and of the logits


def open_platform(settings: EngineSettings, registry: Registry, place: Place = ALONE) -> Platform:
    entry = choose_platform(registry, settings.platform, settings.emulate)
    if sys.version_info.releaselevel != "final":
        log.warning("This Python is a pre-release, which can crash compilers. Use a final one.")
    for finding in entry.diagnose() if entry.diagnose and not settings.emulate else ():
        if finding.level == "warning":
            log.warning("%s: %s. %s", finding.topic, finding.detail, finding.fix)
    platform: Platform = registry.load(entry.load)(settings, place)
    log.info("Platform %s: %s", platform.name, platform.describe())
    return platform


def _make_drafter(source: ModelSource, planned: PlannedModel, registry: Registry) -> Drafter | None:
    if not (config := planned.context.platform.settings.speculative_config):
        return None
    method = source.drafter.draft_method if source.drafter else config.method
    kind: type[Drafter] = registry.load(registry.drafters[str(method)].load)
    model = planned.draft.model if planned.draft else planned.mtp
    vocabulary = source.config["vocab_size"]
    return kind(DraftContext(config, planned.model, vocabulary, model, planned.context))


@dataclass(frozen=True)
class MetaModel:
    """One rank's model on the meta device: all that is known of it before any weight is read.

    It knows the ops that need kernels and the memory that it will take. Once `planned` is loaded,
    it makes the model runner.
    """

    source: ModelSource
    platform: Platform
    planned: PlannedModel
    step_sites: StepSites
    drafter: Drafter | None

    @classmethod
    def build(
        cls, source: ModelSource, platform: Platform, registry: Registry, groups: Groups
    ) -> Self:
        if source.pooling:
            platform.settings = settings_for_pooling(source, platform, registry)
        planned = PlannedModel.build(source, platform, registry, groups)
        layers = planned.caching_layers().values()
        vocabulary, cache_groups = source.config["vocab_size"], map(cache_group, layers)
        step_sites = StepSites.plan(
            planned.context, vocabulary, cache_groups, registry, samples=not source.pooling
        )
        drafter = _make_drafter(source, planned, registry)
        meta_model = cls(source, platform, planned, step_sites, drafter)
        for layer in meta_model.caching_layers().values():
            if cache_group(layer) != CacheGroup():  # a model's own batch is the full group's
                pass_own_batch(layer)
        return meta_model

    @property
    def sites(self) -> list[Site]:
        return list(self.planned.context.sites.values())

    @property
    def sources(self) -> list[ModelSource]:
        """Every checkpoint whose weights have a part in the cache."""
        return [each for each in (self.source, self.source.drafter) if each]

    @property
    def max_seqs(self) -> int:
        return self.platform.settings.max_num_seqs or self.platform.max_num_seqs

    @property
    def max_tokens(self) -> int:
        return self.platform.settings.max_num_batched_tokens or self.platform.max_num_batched_tokens

    @property
    def lookahead(self) -> int:
        return self.drafter.max_drafts if self.drafter else 0

    @property
    def limits(self) -> RequestLimits:
        """The limits that were asked for, before any is lowered to fit the cache."""
        settings = self.platform.settings
        # After a restart, max_model_len is the value that the first start reported to clients.
        max_len, page_size = settings.max_model_len or self.source.max_len, settings.block_size
        return RequestLimits(max_len, self.max_seqs, self.max_tokens, page_size, self.lookahead)

    def page_bytes(self) -> dict[CacheGroup, int]:
        sizes = Counter[CacheGroup]()
        for layer in self.caching_layers().values():
            sizes[cache_group(layer)] += layer.page_bytes
        return dict(sizes)

    def budget(self, memory: Memory) -> MemoryBudget:
        """An estimate, for when kernels are chosen or presumed and no weights are loaded."""
        request_table = _INT32_BYTES * self.max_seqs * self.planned.context.max_model_len
        request_table += (
            request_table * len(self.page_bytes()) // self.limits.page_size
        )  # its pages
        captured = self.platform.compiles and not self.platform.settings.enforce_eager
        graph_tokens = max(self.max_seqs * decode_tokens(self.lookahead), _PIECEWISE_TOKENS)
        graphs = self._activation_bytes(graph_tokens) if captured else 0
        images = tower.workspace_bytes if (tower := find_tower(self.planned.model)) else 0
        return MemoryBudget(
            total=memory.total,
            available=memory.available,
            weights=self.planned.nbytes(),
            workspace=request_table + self._activation_bytes(self.max_tokens) + graphs + images,
            graphs=graphs,
            page_bytes=self.page_bytes(),
            default_cache=self.platform.default_cache_bytes,
            on_host=self.platform.device.type == "cpu",
        )

    def uniform_cache(self, max_len: int, pages: int = 0) -> CacheSize:
        """The same number of pages in every group. Dummy steps need none but the null page."""
        own = CacheSize(
            tuple((group, pages) for group in self.page_bytes()), max_len, self.max_seqs
        )
        return common_cache_size([own], self.platform.settings.block_size)

    def model_runner(
        self,
        cache: CacheSize,
        capturer: Capturer | None = None,
        sync_failure: SyncCaptureFailure | None = None,
    ) -> ModelRunner:
        """Allocate a fresh cache for the loaded model, and return a runner over both."""
        pages = cache.pages
        for layer in self.caching_layers().values():
            layer.allocate(pages[cache_group(layer)] + 1, self.platform)  # and the null page
        max_decodes = min(cache.max_seqs, self.max_tokens)
        context = self.planned.context
        graph_runner = GraphRunner(
            *(self.planned.model, capturer, max_decodes, sync_failure),
            token_budget=self.max_tokens,
            lookahead=self.lookahead,
            dp_step=context.dp_step if context.groups.attention.size > 1 else None,
            draft_model=self.planned.held[-1].model,
        )
        return (PoolingRunner if self.source.pooling else ModelRunner)(
            self.platform,
            graph_runner,
            self.step_sites,
            self.drafter,
            groups=list(pages),
            max_requests=cache.max_seqs,
            max_model_len=cache.max_len,
            lora=context.lora,
            token_budget=self.max_tokens,
        )

    def caching_layers(self) -> dict[str, CachingLayer]:
        """The layers that have a cache, by name."""
        return self.planned.caching_layers()

    def _activation_bytes(self, tokens: int) -> int:
        """A bound for one step: a few copies of the widest activation and of the logits."""
        vocabulary, context = self.source.config["vocab_size"], self.planned.context
        head = context.split(vocabulary).width
        specs = [site.spec for site in self.sites]
        widths = [
            s.inputs + s.outputs for s in specs if isinstance(s, LinearSpec) and s.outputs != head
        ]
        dp_ranks = context.groups.attention.size
        experts = (s for s in specs if isinstance(s, ExpertsSpec))
        widths += [dp_ranks * s.top_k * (s.width + s.inner) // 2 for s in experts]
        widths += [s.streams * s.width for s in specs if isinstance(s, StreamsSpec)]
        itemsize = getattr(torch, context.dtype).itemsize
        activation = itemsize * min(tokens, self.max_tokens) * max(widths, default=head)
        samples = min(self.max_seqs * decode_tokens(self.lookahead), self.max_tokens)
        logits = _FP32_BYTES * max(samples, PROMPT_LOGPROBS_CHUNK) * vocabulary
        return _LIVE_COPIES * (activation + logits)
