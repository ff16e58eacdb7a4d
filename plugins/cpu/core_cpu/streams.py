"""Hyper-connections, which mix several residual streams."""

from torch import Tensor

from core.ops import StreamsSpec, StreamWeights
from core_cpu.launch import contiguous, empty, launch


def mix_streams(
    x: Tensor,
    streams: Tensor | None,
    mixing: Tensor | None,
    weights: StreamWeights,
    spec: StreamsSpec,
    static_scale: float,
) -> tuple[Tensor, Tensor, Tensor | None, None]:
    tokens, count, width = len(x), spec.streams, spec.width
    shapes = ((tokens, width), (tokens, count, width), (tokens, 1 + count, count))
    out, mixed = map(empty, shapes[:2])
    following = empty(shapes[2]) if spec.rounds else None
    inputs = [
        None if each is None else contiguous(each).view(shape)
        for each, shape in zip((x, streams, mixing), shapes, strict=True)
    ]
    sizes = (tokens, count, width, spec.rounds, spec.eps, spec.norm_eps)
    launch("mix_streams", out, mixed, following, *inputs, *weights, *sizes)
    return out, mixed, following, None
