"""A model without weights, on its platform: all that is known before anything loads."""

import logging
import sys
from dataclasses import dataclass
from typing import Self

from core.engine.cache_size import Budget
from core.layers import CachingLayer
from core.loading.model import PlannedModel
from core.loading.source import ModelSource
from core.ops import ExpertsSpec, LinearSpec, Site
from core.parallel.layout import ALONE, Groups, Place
from core.platforms import Capturer, Memory, Platform
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core.worker.graph_runner import GraphRunner
from core.worker.model_runner import SCORING_ROWS, ModelRunner
from core.worker.sites import StepSites
from core.worker.speculation.drafter import Drafter
from core.worker.speculation.mtp import MTPDrafter
from core.worker.speculation.ngram import NgramDrafter

log = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class MetaModel:
    source: ModelSource
    platform: Platform
    planned: PlannedModel
    steps: StepSites
    drafter: Drafter | None

    @classmethod
    def build(
        cls, source: ModelSource, platform: Platform, registry: Registry, groups: Groups
    ) -> Self:
        planned = PlannedModel.build(source, platform, registry, groups)
        steps = StepSites.plan(planned.context, source.config["vocab_size"])
        drafter: Drafter | None = None
        if config := platform.settings.speculative_config:
            if planned.mtp:
                drafter = MTPDrafter(config.num_speculative_tokens, planned.model, planned.mtp)
            else:
                drafter = NgramDrafter(config, planned.context)
        return cls(source, platform, planned, steps, drafter)

    @property
    def sites(self) -> list[Site]:
        return list(self.planned.context.sites.values())

    @property
    def max_seqs(self) -> int:
        return self.platform.settings.max_num_seqs or self.platform.max_num_seqs

    @property
    def max_tokens(self) -> int:
        return self.platform.settings.max_num_batched_tokens or self.platform.max_num_batched_tokens

    @property
    def lookahead(self) -> int:
        return self.drafter.most if self.drafter else 0

    def budget(self, memory: Memory) -> Budget:
        """An estimate, for when kernels are chosen or presumed and no weights are loaded."""
        rows = 4 * self.max_seqs * self.planned.context.max_model_len
        captured = self.platform.compiles and not self.platform.settings.enforce_eager
        graphs = self._temporaries(self.max_seqs * (1 + self.lookahead)) if captured else 0
        return Budget(
            total=memory.total,
            available=memory.available,
            weights=self.planned.nbytes(),
            workspace=rows + self._temporaries(self.max_tokens) + graphs,
            graphs=graphs,
            page=sum(layer.page_bytes for layer in self._caching()),
            default_cache=self.platform.default_cache_bytes,
        )

    def model_runner(self, pages: int, max_len: int, capturer: Capturer | None) -> ModelRunner:
        """Over the loaded model, with a fresh cache."""
        for layer in self._caching():
            layer.allocate(pages + 1, self.platform)  # and the null page
        runner = GraphRunner(self.planned.model, capturer, min(self.max_seqs, self.max_tokens))
        return ModelRunner(self.platform, runner, self.steps, self.max_seqs, max_len, self.drafter)

    def _caching(self) -> list[CachingLayer]:
        return [each for each in self.planned.model.modules() if isinstance(each, CachingLayer)]

    def _temporaries(self, tokens: int) -> int:
        """A bound for one step: a few copies of the widest activation and of the logits."""
        vocabulary, context = self.source.config["vocab_size"], self.planned.context
        head = context.split(vocabulary).width
        specs = [site.spec for site in self.sites]
        widths = [
            s.inputs + s.outputs for s in specs if isinstance(s, LinearSpec) and s.outputs != head
        ]
        lanes = context.groups.attention.size
        widths += [
            lanes * s.top_k * (s.width + s.inner) // 2 for s in specs if isinstance(s, ExpertsSpec)
        ]
        size = 4 if context.dtype == "float32" else 2
        rows = max(min(self.max_seqs * (1 + self.lookahead), self.max_tokens), SCORING_ROWS)
        return 4 * (
            size * min(tokens, self.max_tokens) * max(widths, default=head) + 4 * rows * vocabulary
        )
