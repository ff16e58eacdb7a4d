"""Adds a vision tower to a model that is being planned."""

import logging

from core.errors import StartupError, summarize
from core.layers import Context, Decoder, Model, ModelConfig, VisionTower
from core.loading.source import ModelSource
from core.plugins import Registry

log = logging.getLogger(__name__)


def add_vision_tower(
    model: Model, source: ModelSource, context: Context, registry: Registry
) -> str:
    """Returns why the model takes no images after all, or nothing if the front end's view holds.

    Only a rank sees the checkpoint's tensors and the platform's token budget.
    """
    if isinstance(vision := source.vision, str) or type(model) is Model:
        return ""
    platform, spec = context.platform, vision.spec
    budget = platform.settings.max_num_batched_tokens or platform.max_num_batched_tokens
    try:
        if not any(isinstance(module, Decoder) for module in model.modules()):
            raise StartupError(f"Its {source.architecture} is not built on core.layers.Decoder.")
        if spec.two_way and spec.max_tokens > budget:
            raise StartupError(
                f"An image's {spec.max_tokens} tokens must run in one step, and a step has "
                f"{budget}. Raise --max-num-batched-tokens."
            )
        kind = registry.load(registry.vision[vision.model_type].tower)
        tower: VisionTower = kind(ModelConfig(source.config["wrapper_config"]))
        tower.find_tensors(context)
    except Exception as error:  # transformers may raise anything about a config
        own = isinstance(error, StartupError)
        reason = str(error) if own else f"Its vision tower cannot be built: {summarize(error)}."
        log.warning("%s serves only text. %s", source.name, reason)
        return reason
    tower.attach(model, spec)
    return ""
