"""Compares a whole model's logprobs with transformers'."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from core.layers import Model
from core.loading.source import FALLBACK, describe_model, open_repository
from core.plugins.configuration import configure
from core.testing.checkpoints import random_tokens
from core.testing.oracle import differences, reference_model, scoring, tiny

DEFAULTS: dict[str, Any] = {
    "dtype": "float32",
    "log_level": "warning",
    "max_num_batched_tokens": 100,
    "model_impl": "native",  # otherwise the fallback would hide a plugin that is not installed
}
_SECOND_PROMPT_TOKENS = 9

# Phrases of the warnings that show a plugin's fault though the answers are right, with their fixes.
PLUGIN_FAULTS = {
    "has no use for": "Read them, or name them in the model's `unused_tensors`.",
    "cannot be captured": "Keep values on the device, or pass enforce_eager=True to accept that.",
    "is set aside": "`check_kernel` runs it in this process, where a debugger can follow.",
}


def check_model(
    folder: str | Path,
    *,
    served_by: type[Model] | None = None,
    reference: str | Path | nn.Module | None = None,
    tolerance: float = 0.002,
    prompt_tokens: int = 270,
    new_tokens: int = 20,
    **settings: Any,
) -> float:
    """Assert that Core's logprobs are transformers', and return the largest difference.

    It runs in fp32, through chunked prefill and decode, beside a second request. Tensors that go
    unread, a step that cannot be captured and a kernel that fails its trial are failures too.

    `served_by` is the class that must serve the checkpoint. `reference` is the folder or the
    transformers model to compare with, if not `folder`. `settings` are `core.LLM`'s. The
    transformers fallback runs only if `model_impl` asks for it.
    """
    settings = DEFAULTS | settings
    if served_by:
        _check_class(folder, served_by, settings)
    if not isinstance(reference, nn.Module):
        reference = reference_model(reference or folder)
    result = compare(folder, reference, prompt_tokens, new_tokens, settings)
    if fault := result.fault(tolerance):
        raise AssertionError(fault)
    return result.largest


@dataclass(frozen=True)
class Comparison:
    """How far the logprobs of two requests in one batch are from transformers'."""

    errors: Tensor
    """At each position of the first request, for the logprob of the token after it."""
    second_errors: Tensor
    prompt_tokens: int
    chunk_size: int
    warnings: list[str]

    @property
    def largest(self) -> float:
        return self.errors.max().maximum(self.second_errors.max()).item()

    def fault(self, tolerance: float) -> str | None:
        if self.largest <= tolerance:  # false for NaN
            return " ".join(self.warnings) or None
        summary = (
            f"Logprobs differ from transformers' by up to {self.largest:.2g}, where {tolerance:g} "
            "is allowed."
        )
        return " ".join([summary, self._diagnosis(tolerance), *self.warnings])

    def _diagnosis(self, tolerance: float) -> str:
        """Name the likely cause, from which features the first wrong position uses."""
        wrong = (~(self.errors <= tolerance)).nonzero().flatten().tolist()
        if not wrong:
            return (
                "Only the second request of the batch is wrong. Look for something that treats a "
                "step's tokens as one sequence."
            )
        if wrong[0] == 0:
            return (
                "The first token is already wrong, and it attends only to itself. Look at the "
                "embedding, norms, MLP, residuals and head."
            )
        where = f"The first wrong position is {wrong[0]}"
        if wrong[0] >= self.prompt_tokens:
            return f"{where}, in decoding. Look for something that a captured step would not redo."
        if wrong[0] >= self.chunk_size:
            return (
                f"{where}, after the first step of {self.chunk_size} tokens. Look at the cache, "
                "at any window, and at positions that do not come from the batch."
            )
        return (
            f"{where}, where a token attends to others. Look at the rope, the softmax scale, any "
            "window, and any norm on q and k."
        )


def compare(
    folder: str | Path,
    reference: nn.Module,
    prompt_tokens: int,
    new_tokens: int,
    settings: dict[str, Any],
) -> Comparison:
    config: Any = reference.config
    lengths, counts = (prompt_tokens, _SECOND_PROMPT_TOKENS), (new_tokens, new_tokens // 2)
    prompts = [random_tokens(n, seed, config.vocab_size) for seed, n in enumerate(lengths)]
    with _plugin_warnings() as warnings, tiny(folder, **settings) as llm:
        if prompt_tokens + new_tokens > llm.max_model_len:
            raise ValueError(
                f"The check takes {prompt_tokens} + {new_tokens} tokens, and the model holds "
                f"{llm.max_model_len}. Lower prompt_tokens."
            )
        # The diagnosis assumes this order, and at equal priority the short prompt would overtake.
        outputs = llm.generate(prompts, [*map(scoring, counts)], use_tqdm=False, priority=[0, 1])
    first, second = (differences(o, reference, n) for o, n in zip(outputs, counts, strict=True))
    chunk = settings["max_num_batched_tokens"] or prompt_tokens
    return Comparison(first, second, prompt_tokens, chunk, warnings)


def _check_class(folder: str | Path, wanted: type[Model], settings: dict[str, Any]) -> None:
    chosen, registry = configure(model=folder, **settings)
    source = describe_model(open_repository(chosen, registry), chosen, registry)
    entry = registry.models[FALLBACK if source.fallback else source.architecture]
    if registry.load(entry.load) is not wanted:
        raise AssertionError(
            f"{wanted.__qualname__} would not serve this checkpoint: {entry.load} would. Install "
            f"the plugin, and have it declare ModelEntry({source.architecture!r}, ..., "
            f"override=True).{registry.faults()}"
        )


@contextmanager
def _plugin_warnings() -> Iterator[list[str]]:
    """Collects the plugin faults that are logged within. The list is filled on leaving."""
    found: list[str] = []
    logger, handler = logging.getLogger("core"), BufferingHandler(1 << 30)
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)
    for message in (record.getMessage().rstrip(".") for record in handler.buffer):
        found += [f"{message}. {fix}" for phrase, fix in PLUGIN_FAULTS.items() if phrase in message]
