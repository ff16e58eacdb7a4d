"""Hyper-connections: a residual of several streams, which are mixed around every sublayer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op
from core.ops.quantize import quantize
from core.ops.rowwise import rms_norm
from core.weights import Activations, Quantized


class StreamsSpec(Spec, frozen=True):
    """The spec of `mix_streams`."""

    streams: int
    width: int
    rounds: int
    """Sinkhorn's rounds. With 0 no sublayer follows, and so no mixing is returned."""
    eps: float
    """Added to the gates, and to the sums that Sinkhorn divides by."""
    norm_eps: float
    scheme: Activations | None = None
    """If set, the sublayer's input is also returned quantised."""

    @property
    def outputs(self) -> int:
        """The projection's outputs: the input gates, and then the rows of the mixing."""
        return self.streams * (2 + self.streams if self.rounds else 1)

    @property
    def tolerance(self) -> float:
        return 0 if self.dtype == "float32" else 2e-3  # the streams are rounded, then projected


class StreamWeights(NamedTuple):
    """The weights of `mix_streams`. All but the last are fp32."""

    projection: Tensor  # [outputs, streams * width]
    scale: Tensor  # [outputs]
    base: Tensor  # [outputs]
    norm: Tensor  # [width]


def sample_weights(spec: StreamsSpec, samples: Samples) -> StreamWeights:
    inputs = spec.streams * spec.width
    projection = samples.normal(spec.outputs, inputs, std=inputs**-0.5, dtype="float32")
    scale, base = (samples.normal(spec.outputs, dtype="float32") for _ in range(2))
    return StreamWeights(projection, scale, base, samples.normal(spec.width))


def sample_streams(spec: StreamsSpec, samples: Samples, tokens: int) -> tuple[Tensor, ...]:
    """Return a random x, streams and mixing."""
    return (
        samples.normal(tokens, spec.width),
        samples.normal(tokens, spec.streams, spec.width, std=3),
        samples.normal(tokens, 1 + spec.streams, spec.streams, dtype="float32"),
    )


def _try_mix_streams(mix: Any, spec: StreamsSpec, samples: Samples) -> Iterator[Any]:
    weights = sample_weights(spec, samples)
    for tokens in samples.token_counts(1, 37):
        x, streams, mixing = sample_streams(spec, samples, tokens)
        first = [(None, None), (streams, None)] if tokens == 1 else []
        for residual in (*first, (streams, mixing)):
            out, mixed, following, quantized = mix(x, *residual, weights, spec, 0.003)
            yield (out, mixed) if following is None else (out, mixed, following)
            if spec.scheme:  # against its own output, so that no value falls to another code
                error = quantized.dequantize() - quantize(out, spec.scheme, 0.003).dequantize()
                yield out + error


@op(StreamsSpec, _try_mix_streams, tolerance=3e-5)
def mix_streams(
    x: Tensor,
    streams: Tensor | None,
    mixing: Tensor | None,
    weights: StreamWeights,
    spec: StreamsSpec,
    static_scale: float,
) -> tuple[Tensor, Tensor, Tensor | None, Quantized | None]:
    """Add one sublayer's output x [tokens, width] to the streams [tokens, streams, width], and
    make the next sublayer's input from them.

    `mixing` is fp32 [tokens, 1 + streams, streams]. Column i weights x, and then each old stream,
    in the new stream i. Without it x is added to every stream, and without streams it is each.

    Returns the normed input, the new streams, the mixing for the next sublayer's output, and the
    input quantised.
    """
    count, sublayer = spec.streams, x[:, None].float()
    if streams is None:
        total = sublayer.expand(-1, count, -1)
    elif mixing is None:
        total = sublayer + streams
    else:
        total = mixing.mT @ torch.cat([sublayer, streams.float()], dim=1)
    mixed = total.to(x.dtype).contiguous()

    flat = mixed.flatten(1).float()
    inverse_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + spec.norm_eps)
    logits = flat @ weights.projection.T * inverse_rms * weights.scale + weights.base
    logits = logits.unflatten(1, (-1, count))
    gates = logits[:, 0].sigmoid() + spec.eps
    collapsed = (gates[..., None] * mixed).sum(1)
    out = rms_norm(collapsed, None, weights.norm, None, spec.norm_eps)[0].to(x.dtype)

    following = None
    if spec.rounds:
        following = torch.cat([2 * logits[:, 1:2].sigmoid(), _sinkhorn(logits[:, 2:], spec)], dim=1)
    quantized = quantize(out, spec.scheme, static_scale) if spec.scheme else None
    return out, mixed, following, quantized


def _sinkhorn(logits: Tensor, spec: StreamsSpec) -> Tensor:
    """Make each row and column sum to about 1. A softmax does the first round's rows."""
    matrix = logits.softmax(-1) + spec.eps
    for done in range(spec.rounds):
        if done:
            matrix = matrix / (matrix.sum(-1, keepdim=True) + spec.eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + spec.eps)
    return matrix
