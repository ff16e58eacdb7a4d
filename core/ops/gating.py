"""Elementwise gates, and the soft cap on logits.

These are ops so that models need no bare `torch.sigmoid` or `torch.tanh`, whose last bit on a CPU
depends on where a value lies in the batch.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.ops.rowwise import ACTIVATIONS

GATES: dict[str, Callable[[Tensor], Tensor]] = {
    **ACTIVATIONS,
    "sigmoid": torch.sigmoid,
    "identity": lambda gate: gate,
}


class GateSpec(Spec, frozen=True):
    """The spec of `gated_mul`."""

    kind: str
    """An activation, "sigmoid" or "identity"."""
    width: int
    per: Literal["value", "token", "tensor"] = "value"
    """Whether the gate is [tokens, width], [tokens, 1] or [1, 1]."""

    def gate_shape(self, tokens: int) -> tuple[int, int]:
        return 1 if self.per == "tensor" else tokens, self.width if self.per == "value" else 1


class SoftCapSpec(Spec, frozen=True):
    """The spec of `soft_cap`. Its dtype is that of the input."""

    width: int


def _try_gated_mul(gated_mul: Any, spec: GateSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens in samples.token_counts(1, 37):
        rows, columns = spec.gate_shape(tokens)
        gate = samples.normal(rows, columns + 8, std=2)[:, 8:]  # as a slice of a fused projection
        yield gated_mul(samples.normal(tokens, spec.width), gate, spec.kind)
    if spec.per == "value":  # large enough to overflow a careless exponential
        gate = samples.normal(2, spec.width, std=60)
        yield gated_mul(samples.normal(2, spec.width), gate, spec.kind)


@op(GateSpec, _try_gated_mul)
def gated_mul(x: Tensor, gate: Tensor, kind: str) -> Tensor:
    """Multiply x [tokens, width] by the function `kind` of the gate, which is broadcast."""
    return (x * GATES[kind](gate.float())).to(x.dtype)


def _try_soft_cap(soft_cap: Any, spec: SoftCapSpec, samples: Samples) -> Iterator[Tensor]:
    for rows in samples.token_counts(1, 3):
        yield soft_cap(samples.normal(rows, spec.width, std=10), 30.0)
    yield soft_cap(samples.normal(1, spec.width, std=300), 5.0)


@op(SoftCapSpec, _try_soft_cap)
def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """Return cap * tanh(logits / cap) in fp32, for logits [rows, width]."""
    return (logits.float() / cap).tanh() * cap
