"""The two places where transformers' Llama 4 bypasses the interfaces that the fallback uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core_models_common.fallback.experts import ExpertsPlaceholder, identify_activation


def adapt_mixture(name: str, module: Any) -> ExpertsPlaceholder | None:
    """If the module is Llama 4's mixture, make it call a placeholder with the chosen experts.

    transformers sends every token to every expert, with its input scaled by the routing weight.
    """
    if type(module).__name__ != "Llama4TextMoe":
        return None
    count, width, hidden = module.experts.down_proj.shape
    activation = identify_activation(lambda gate, up: module.experts.act_fn(gate) * up)
    experts = ExpertsPlaceholder(
        f"{name}.experts", count, hidden, width, *activation, transposed=True, weight_inputs=True
    )
    module.forward = partial(_mix, module, experts)
    return experts


def take_query_scale(module: Any) -> Callable[[Tensor], Tensor] | None:
    """Turn off an attention layer's temperature tuning, and return it as a function of positions.

    transformers takes the positions from the length of its cache, which here it does not have.
    """
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return None
    module.attn_temperature_tuning = False

    def scale(positions: Tensor) -> Tensor:
        steps = torch.floor((positions.float() + 1) / module.floor_scale)
        return 1 + module.attn_scale * steps.log1p()

    return scale


def _mix(module: Any, experts: ExpertsPlaceholder, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.reshape(-1, experts.hidden)
    scores, logits = module.router(x)
    ids = logits.topk(module.top_k, dim=1).indices
    return module.shared_expert(x) + experts(x, ids, scores.gather(1, ids)), logits
