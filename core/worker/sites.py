from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from core import ops
from core.attention import AdvanceSpec, advance
from core.layers import Context
from core.plugins import Registry
from core.step.cache_group import CacheGroup
from core.step.inputs import PagedSlotsSpec, StateSlotsSpec, paged_slots, state_slots
from core.step.lookahead import decode_tokens


class ProcessorSite(NamedTuple):
    """A logits processor's name, its place in their order, and the site of its op."""

    name: str
    order: int
    site: ops.Site


@dataclass(frozen=True)
class StepSites:
    """The sites of the ops that a step runs outside the model."""

    advance: ops.Site
    slots: Mapping[CacheGroup, ops.Site]
    """For each group of this rank's layers but the full one, whose slots come from `advance`."""
    processors: list[ProcessorSite]
    penalize: ops.Site
    sample: ops.Site
    logprobs: ops.Site

    @classmethod
    def plan(
        cls,
        context: Context,
        vocabulary: int,
        groups: Iterable[CacheGroup],
        registry: Registry,
        samples: bool = True,
    ) -> Self:
        """Unless the model `samples`, the sites that take logits are declared to no one, and so get
        no kernel and no trial."""
        sampling = context if samples else replace(context, sites={})
        page_size = context.platform.settings.block_size
        logits = ops.LogitsSpec("float32", vocabulary)
        return cls(
            context.site(advance, AdvanceSpec("int32", page_size)),
            {group: _slots_site(context, group) for group in groups if group.kind != "full"},
            [
                ProcessorSite(
                    each.name, each.order, sampling.site(registry.load(each.load), logits)
                )
                for each in registry.logits_processors
            ],
            *(sampling.site(op, logits) for op in (ops.penalize, ops.sample, ops.logprobs)),
        )


def _slots_site(context: Context, group: CacheGroup) -> ops.Site:
    page_size, drafts = (
        context.platform.settings.block_size,
        context.platform.settings.speculative_config,
    )
    if group.kind == "state":
        working = decode_tokens(drafts.num_speculative_tokens if drafts else 0)
        return context.site(state_slots, StateSlotsSpec("int32", page_size, working))
    entries = group.tokens_per_page(page_size) // group.ratio
    return context.site(paged_slots, PagedSlotsSpec("int32", entries, group.ratio))
