"""What a pooling model changes about scheduling."""

from core.errors import StartupError
from core.loading.source import ModelSource
from core.platforms import Platform
from core.plugins import Registry
from core.settings import EngineSettings

_ENCODER_STEP_TOKENS = 2048
"""An encoder has no decodes for a long step to delay, and whole prompts fill a long one better."""


def settings_for_pooling(
    source: ModelSource, platform: Platform, registry: Registry
) -> EngineSettings:
    """The platform's settings, without prefix caching where it would skip states that are pooled,
    and with steps that hold an encoder's longest prompt."""
    settings, pooling = platform.settings, source.pooling
    assert pooling
    if not pooling.reuses_prefixes:
        for name in (name for name, each in registry.connectors.items() if each.enabled(settings)):
            raise StartupError(
                f"The KV connector {name} is on, but {source.name} pools over whole prompts, and "
                "reuses no cached prefix. Drop that connector's flags."
            )
        settings = settings.model_copy(update={"enable_prefix_caching": False})
    if not pooling.encoder:
        return settings
    default = max(platform.max_num_batched_tokens, source.max_len, _ENCODER_STEP_TOKENS)
    budget = settings.max_num_batched_tokens or default
    if budget < source.max_len:
        raise StartupError(
            f"--max-num-batched-tokens is {budget}, but an encoder takes a whole prompt in one "
            f"step, and that may have {source.max_len} tokens. Raise it, or lower --max-model-len."
        )
    return settings.model_copy(update={"max_num_batched_tokens": budget})
