"""Specs of the ops that a step runs outside the model, for every platform's kernel tests."""

from core import ops
from core.attention import PagedSlotsSpec, StateSlotsSpec, paged_slots, state_slots

PROCESSORS = (
    *(ops.bias_logits, ops.mask_logits, ops.ban_sequences),
    *(ops.penalize_repeats, ops.limit_thinking, ops.exclude_top_choices),
)
CASES = [
    *((paged_slots, PagedSlotsSpec("int32", *sizes)) for sizes in ((16, 1), (4, 4), (1, 128))),
    *((state_slots, StateSlotsSpec("int32", 16, working)) for working in (1, 4)),
    *((op, ops.LogitsSpec("float32", 301)) for op in PROCESSORS),
    *((op, ops.LogitsSpec("float32", 4500)) for op in (ops.mask_logits, ops.exclude_top_choices)),
]
