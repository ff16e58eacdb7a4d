"""One realistic call of an op, to time, with the least work that it must do."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from core import ops
from core.attention import AttentionBackend, Batch, Cache
from core.attention.trial import rotated
from core.ops import Op, Samples, Spec


@dataclass(frozen=True)
class Size:
    tokens: int
    context: int = 1024
    decoding: bool = True
    """Each token is a request with that context. Otherwise they are one prompt."""


@dataclass(frozen=True)
class Workload:
    call: Callable[[], Any]
    nbytes: float
    macs: float = 0
    element: str = "bfloat16"
    """What is multiplied."""


def build(op: Op, spec: Spec, implementation: Any, samples: Samples, size: Size) -> Workload | None:
    """None for an op that has no workload."""
    if op.name not in _BUILDERS:
        return None
    return _BUILDERS[op.name](
        implementation(spec) if op.stateful else implementation, spec, samples, size
    )


def _element(spec: Any, packing: Any) -> str:
    return packing.activations.element if packing.activations else spec.dtype


def _linear(linear: Any, spec: ops.LinearSpec, samples: Samples, size: Size) -> Workload:
    shape = (spec.outputs, spec.inputs)
    x, weight = (
        samples.input(size.tokens, spec.inputs, spec.packing),
        samples.weight(spec.packing, *shape),
    )
    call = partial(linear, x, weight, samples.normal(spec.outputs) if spec.bias else None)
    nbytes = spec.packing.nbytes(*shape) + size.tokens * sum(shape) * x.dtype.itemsize
    return Workload(call, nbytes, size.tokens * shape[0] * shape[1], _element(spec, spec.packing))


def _experts(experts: Any, spec: ops.ExpertsSpec, samples: Samples, size: Size) -> Workload:
    count = spec.stand_ins(samples, 16)
    tokens = max(1, size.tokens * count // spec.experts)  # so that each gets its usual rows
    shapes = [(spec.gate_up, 2 * spec.inner, spec.width), (spec.down, spec.width, spec.inner)]
    x, scheme = samples.normal(tokens, spec.width), spec.gate_up.activations
    weights, ids = samples.normal(tokens, count, dtype="float32").softmax(-1).topk(spec.top_k)
    inputs = (x, ops.quantize(x, scheme, 1) if scheme else None)
    stacks = [samples.weight(*shape, count) for shape in shapes]
    call = partial(experts, *inputs, *stacks, ids.int(), weights, None, spec.kind)
    nbytes = len(ids.unique()) * sum(packing.nbytes(*shape) for packing, *shape in shapes)
    macs = ids.numel() * 3 * spec.inner * spec.width
    return Workload(call, nbytes + 2 * x.nbytes, macs, _element(spec, spec.gate_up))


def _step(
    backend: AttentionBackend, samples: Samples, size: Size
) -> tuple[Batch, Cache, float, float]:
    """Also gives the bytes of the cache that it reads, and its pairs of a query and a key."""
    spec = backend.spec.cache
    requests, count = (size.tokens, 1) if size.decoding else (1, size.tokens)
    length = max(size.context if size.decoding else 0, count)
    pages = -(-length // spec.page_size)
    table = torch.randperm(requests * pages, generator=samples.generator).view(requests, pages)
    positions = torch.arange(length - count, length)
    slots = table[:, positions // spec.page_size] * spec.page_size + positions % spec.page_size
    fields = (
        *(torch.zeros(size.tokens), positions.repeat(requests), slots.flatten()),
        *(torch.arange(requests + 1) * count, torch.full((requests,), length)),
        *(torch.arange(requests), table),
    )
    batch = Batch(*(field.to(samples.device, torch.int32) for field in fields))
    tensors = {
        name: samples.normal(table.numel(), *shape, dtype=spec.dtype)
        for name, shape in backend.page_shapes().items()
    }
    backend.prepare(batch)
    seen = min(length, spec.window or length)
    nbytes = sum(tensor.nbytes for tensor in tensors.values()) * seen / length
    cache = Cache(tensors, {name: 1.0 for name, _, _ in spec.tensors})
    return batch, cache, nbytes, size.tokens * min(seen, length - (count - 1) / 2)


def _attention(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    batch, cache, nbytes, pairs = _step(backend, samples, size)
    heads = [spec.heads, spec.kv_heads, spec.kv_heads]
    q, k, v = samples.normal(size.tokens, sum(heads), spec.head_dim).split(heads, dim=1)
    q, k, more = rotated(
        backend, samples, batch, q, k, spec.rotary_dim, max(size.context, size.tokens)
    )
    call = partial(backend, batch, cache, q, k, v, *more)
    return Workload(call, nbytes + 2 * q.nbytes, 2 * pairs * spec.heads * spec.head_dim)


def _mla(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    batch, cache, nbytes, pairs = _step(backend, samples, size)
    widths, selected = [spec.latent_dim, spec.rope_dim], None
    q, q_rope = samples.normal(size.tokens, spec.heads, sum(widths), std=0.1).split(widths, -1)
    latents, keys = samples.normal(size.tokens, 1, sum(widths)).split(widths, -1)
    longest = max(size.context, size.tokens)
    q_rope, keys, more = rotated(backend, samples, batch, q_rope, keys, spec.rope_dim, longest)
    if spec.sparse:  # all of the context is selected
        at = torch.arange(longest, dtype=torch.int32, device=samples.device)
        selected = at.where(at <= batch.positions[:, None], -1)
    call = partial(backend, batch, cache, q, q_rope, latents[:, 0], keys[:, 0], selected, *more)
    return Workload(call, nbytes + 2 * q.nbytes, pairs * spec.heads * (sum(widths) + widths[0]))


def _indexer(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    batch, cache, nbytes, pairs = _step(backend, samples, size)
    shapes = [(spec.heads, spec.head_dim), (spec.head_dim,), (spec.heads,)]
    inputs = (samples.normal(size.tokens, *shape) for shape in shapes)
    call = partial(backend, batch, cache, *inputs, spec.top_k)
    return Workload(call, nbytes, pairs * spec.heads * spec.head_dim)


def _norm(norm: Any, spec: Any, samples: Samples, size: Size) -> Workload:
    x, residual = (samples.normal(size.tokens, spec.width) for _ in range(2))
    rest = (1e-5, spec.scheme, 1.0) if hasattr(spec, "scheme") else (None, 1e-5)
    return Workload(partial(norm, x, residual, samples.normal(spec.width), *rest), 4 * x.nbytes)


def _activation(activation: Any, spec: Any, samples: Samples, size: Size) -> Workload:
    x = samples.normal(size.tokens, spec.width * (1 + spec.gated))
    rounding = (spec.scheme, 1.0) if hasattr(spec, "scheme") else ()
    return Workload(partial(activation, x, spec.kind, spec.gated, *rounding), 1.25 * x.nbytes)


def _quantize(quantize: Any, spec: ops.QuantizeSpec, samples: Samples, size: Size) -> Workload:
    x = samples.normal(size.tokens, spec.width)
    return Workload(partial(quantize, x, spec.scheme, 1.0), 1.25 * x.nbytes)


def _route(route: Any, spec: ops.RouteSpec, samples: Samples, size: Size) -> Workload:
    logits = samples.normal(size.tokens, spec.experts)
    bias = samples.normal(spec.experts) if spec.bias else None
    return Workload(partial(route, logits, bias, spec), logits.nbytes)


def _sample(sample: Any, spec: ops.LogitsSpec, samples: Samples, size: Size) -> Workload:
    rows = size.tokens if size.decoding else 1
    logits = samples.normal(rows, spec.vocabulary, std=4)
    controls = samples.tensor([[value] * rows for value in (0.7, 0, 0.9, 0)], torch.float32)
    noise = samples.integers(1 << 30, rows)
    return Workload(partial(sample, logits, *controls, noise.long(), noise), logits.nbytes)


_BUILDERS: dict[str, Callable[[Any, Any, Samples, Size], Workload]] = {
    "linear": _linear,
    "experts": _experts,
    "attention": _attention,
    "mla": _mla,
    "indexer": _indexer,
    **dict.fromkeys(("rms_norm", "layer_norm", "rms_norm_quantize"), _norm),
    **dict.fromkeys(("activation", "activation_quantize"), _activation),
    "quantize": _quantize,
    "route": _route,
    "sample": _sample,
}
