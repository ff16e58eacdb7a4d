"""The fusion of an all-reduce with the residual add and the norm that follow it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from core.ops.collectives import all_gather, all_reduce
from core.ops.op import Samples, Spec, op
from core.ops.quantize import quantize
from core.ops.rowwise import rms_norm
from core.parallel import Group
from core.weights import Activations, Quantized


class AllReduceNormSpec(Spec, frozen=True):
    """The spec of `all_reduce_rms_norm`."""

    width: int
    ranks: int
    scheme: Activations | None = None
    """How the next projection wants its input quantised, if it does."""
    fp32_weight: bool = False
    """Whether the weight is fp32 although the activations are not."""


def _try_all_reduce_norm(fused: Any, spec: AllReduceNormSpec, samples: Samples) -> Iterator[Tensor]:
    group = samples.group()
    weight = samples.normal(spec.width, dtype="float32" if spec.fp32_weight else None)
    for tokens in samples.token_counts(1, 37, 2):  # a short step after a longer one, too
        # Multiples of a sixteenth, so that the sum is exact in any order.
        residual, *parts = samples.normal(1 + group.size, tokens, spec.width, std=8).round() / 16
        inputs = (parts[group.rank].clone(), residual, weight, 1e-3, group, spec.scheme, 0.003)
        out, total, quantized = fused(*inputs)
        yield from (out, total)
        if spec.scheme:  # a kernel may quantise before it rounds, so only its error is compared
            both = (quantized, quantize(out, spec.scheme, 0.003))
            found, least = ((each.dequantize() - out).float().norm(dim=1) for each in both)
            yield found <= 1.1 * least

        # Each rank samples for itself, so sums that do round must round alike on all of them.
        own = samples.normal(group.size, tokens, spec.width)[group.rank].clone()
        results = all_gather(fused(own, *inputs[1:])[0], group)
        yield (results != results[0]).sum()


@op(AllReduceNormSpec, _try_all_reduce_norm, fusion=True, all_ranks=True)
def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: Group,
    scheme: Activations | None,
    scale: float,
) -> tuple[Tensor, Tensor, Quantized | None]:
    """Sum every rank's x, which may be overwritten, and return the two results of `rms_norm`. With
    a `scheme`, the third result is the first one quantised."""
    out, total = rms_norm(all_reduce(x, group), residual, weight, None, eps)
    return out, total, quantize(out, scheme, scale) if scheme else None
