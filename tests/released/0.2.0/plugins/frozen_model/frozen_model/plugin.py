"""What this plugin declares. Every `core` command imports this, so it must not import torch."""

from collections.abc import Iterable

from core.plugins import ModelEntry, hookimpl

CORE_API = 2


@hookimpl
def core_models() -> Iterable[ModelEntry]:
    yield ModelEntry(
        "FrozenModelForCausalLM",  # as under `architectures` in config.json
        "frozen_model.model:FrozenModelForCausalLM",
    )
