"""Describes transformers' experts modules in the terms of Core's `Experts`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from core.ops import Swiglu
from core_models_common.fallback.checks import FallbackError

_MATRICES = {"gate_up_proj", "down_proj"}
_BIASES = {"gate_up_proj_bias", "down_proj_bias"}
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2")

GatedActivation = Callable[[Tensor, Tensor], Tensor]
"""A function of the gate and up projections."""


@dataclass(eq=False)
class ExpertsPlaceholder:
    """A stand-in for a layer's experts. Calling it calls `run`, which is set later."""

    name: str
    count: int
    hidden: int
    width: int
    activation: str
    swiglu: Swiglu | None = None
    bias: bool = False
    transposed: bool = False
    interleaved: bool = False
    weight_inputs: bool = False
    run: Callable[[Tensor, Tensor, Tensor], Tensor] = field(init=False)

    @classmethod
    def of(cls, name: str, module: Any) -> Self:
        """Describe a module that follows transformers' experts interface."""
        own = {key for key, _ in module.named_parameters()}
        if own not in (_MATRICES, _MATRICES | _BIASES):
            raise FallbackError(
                f"its experts hold {', '.join(sorted(own))}, unlike Core's gated MLPs"
            )
        interleaved = not getattr(module, "is_concatenated", True)

        def gated(gate: Tensor, up: Tensor) -> Tensor:
            joined = torch.stack([gate, up], dim=int(interleaved)).flatten()
            return module._apply_gate(joined[None])[0]

        count, rows, columns = module.down_proj.shape
        hidden, width = (columns, rows) if module.is_transposed else (rows, columns)
        layout = (own > _MATRICES, module.is_transposed, interleaved)
        return cls(name, count, hidden, width, *identify_activation(gated), *layout)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.run(hidden_states, top_k_index, top_k_weights)


def identify_activation(function: GatedActivation) -> tuple[str, Swiglu | None]:
    """Find the activation by calling it, since a model may clamp or scale what its config names."""
    gate = torch.logspace(-2, 4, 64)
    gate, up = torch.cat([gate, -gate, gate]), torch.cat([gate.flip(0), -gate, -gate.flip(0)])
    found = function(gate, up)

    def matches(expected: Tensor) -> bool:
        return torch.allclose(found, expected, rtol=1e-5, atol=1e-5)

    for name in _ACTIVATIONS:
        if matches(ACT2FN[name](gate) * up):
            return name, None
    swiglu = _fit_swiglu(function)
    gate, up = gate.clamp(max=swiglu.limit), up.clamp(-swiglu.limit, swiglu.limit)
    if matches(gate * (swiglu.alpha * gate).sigmoid() * (up + swiglu.offset)):
        return "silu", swiglu
    raise FallbackError("its experts have an activation that Core's lack")


def _fit_swiglu(function: GatedActivation) -> Swiglu:
    """Solve g * sigmoid(alpha * g) * (u + offset), clamped to `limit`, from four of its values."""
    small, large = 0.125, 1e6  # within any limit, and beyond it
    points = [(large, 0), (large, small), (large, large), (small, small)]
    gate, up = torch.tensor(points, dtype=torch.float64).T
    at_zero, at_small, at_limit, unclamped = function(gate, up)
    slope = (at_small - at_zero) / small
    offset = at_zero / slope
    alpha = (unclamped / small / (small + offset)).logit() / small
    return Swiglu(*(round(float(each), 5) for each in (at_limit / slope - offset, alpha, offset)))
