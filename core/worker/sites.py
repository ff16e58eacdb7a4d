from dataclasses import dataclass
from typing import Self

from core import ops
from core.attention import AdvanceSpec, advance
from core.layers import Context


@dataclass(frozen=True)
class StepSites:
    """The sites of the ops that a step runs outside the model."""

    advance: ops.Site
    penalize: ops.Site
    sample: ops.Site
    logprobs: ops.Site

    @classmethod
    def plan(cls, context: Context, vocabulary: int) -> Self:
        pages = AdvanceSpec("int32", context.platform.settings.block_size)
        logits = ops.LogitsSpec("float32", vocabulary)
        sampling = (context.site(op, logits) for op in (ops.penalize, ops.sample, ops.logprobs))
        return cls(context.site(advance, pages), *sampling)
