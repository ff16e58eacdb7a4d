"""The logits processors. They take the same inputs, so they share one native entry point."""

from functools import partial

from torch import Tensor

from core.ops import LogitsBatch
from core_cpu.launch import launch


def _process(processor: int, logits: Tensor, batch: LogitsBatch) -> None:
    """`processor` is the number of a `Processor` in csrc/kernels.h."""
    launch(
        "process_logits",
        *(processor, logits, logits.shape[1], len(batch.indices), batch.indices, batch.rows),
        *(batch.prompt_lens, batch.starts, batch.ends, batch.arguments, batch.positions),
        *(batch.history, batch.history.stride(0), batch.seeds),
    )


bias_logits = partial(_process, 0)
mask_logits = partial(_process, 1)
ban_sequences = partial(_process, 2)
penalize_repeats = partial(_process, 3)
limit_thinking = partial(_process, 4)
exclude_top_choices = partial(_process, 5)
