"""A realistic call of each op, for timing, with the bytes and arithmetic of its roofline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch

from core import ops
from core.attention import AttentionBackend, Batch, Cache
from core.attention.compressed import sample_entries, sample_selection, with_entries
from core.attention.latent import run_with_expansion, sample_expansion
from core.attention.recurrent_trial import state_batch
from core.attention.trial import rotated, sample_prefills
from core.kernels.messages import SizeClass
from core.ops import Op, Samples, Spec
from core.ops.experts import sample_experts
from core.ops.streams import sample_streams, sample_weights


@dataclass(frozen=True)
class Size:
    """The size of the step that a workload belongs to."""

    tokens: int
    context: int = 1024
    decoding: bool = True
    """Each token is a request with that context. Otherwise they are one prompt."""

    @classmethod
    def of(cls, size: SizeClass) -> Self:
        """The size that stands for a class. Kernels that tie at 4,096 tokens tie beyond."""
        return cls(min(size.limit, 4096), decoding=size.decoding)


@dataclass(frozen=True)
class Workload:
    """A call to time, with the least bytes that it must move and its multiply-adds."""

    call: Callable[[], Any]
    nbytes: float
    macs: float = 0
    element: str = "bfloat16"
    """The type of the values that it multiplies."""


def build(op: Op, spec: Spec, implementation: Any, samples: Samples, size: Size) -> Workload | None:
    """Return None for an op that has no workload."""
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
    stacks, options = sample_experts(spec, samples, 16)
    count = stacks[0].stack
    tokens = max(1, size.tokens * count // spec.experts)  # so that each gets its usual rows
    shapes = [(spec.gate_up, (1 + spec.gated) * spec.inner, spec.width)]
    shapes += [(spec.down, spec.width, spec.inner)]
    x, scheme = samples.normal(tokens, spec.width), spec.gate_up.activations
    weights, ids = samples.normal(tokens, count, dtype="float32").softmax(-1).topk(spec.top_k)
    inputs = (x, ops.quantize(x, scheme, 1) if scheme else None)
    call = partial(experts, *inputs, *stacks, ids.int(), weights, None, spec.kind, **options)
    nbytes = len(ids.unique()) * sum(packing.nbytes(*shape) for packing, *shape in shapes)
    macs = ids.numel() * (2 + spec.gated) * spec.inner * spec.width
    return Workload(call, nbytes + 2 * x.nbytes, macs, _element(spec, spec.gate_up))


def _step(
    backend: AttentionBackend, samples: Samples, size: Size
) -> tuple[Batch, Cache, float, float]:
    """Return a batch, its cache, the cache bytes that it reads, and its query-key pairs."""
    spec = backend.spec.cache
    requests, count = (size.tokens, 1) if size.decoding else (1, size.tokens)
    length = max(size.context if size.decoding else 0, count)
    pages = -(-length // spec.page_size)
    table = torch.randperm(requests * pages, generator=samples.generator).view(requests, pages)
    positions = torch.arange(length - count, length)
    slots = table[:, positions // spec.page_size] * spec.page_size + positions % spec.page_size
    on_device = partial(torch.Tensor.to, device=samples.device, dtype=torch.int32)
    batch = Batch(
        token_ids=on_device(torch.zeros(size.tokens)),
        positions=on_device(positions.repeat(requests)),
        slots=on_device(slots.flatten()),
        query_starts=on_device(torch.arange(requests + 1) * count),
        context_lens=on_device(torch.full((requests,), length)),
        rows=on_device(torch.arange(requests)),
        page_table=on_device(table),
        prefills=sample_prefills([count] * requests, [length] * requests),
    )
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
    q, k, table = rotated(backend, samples, batch, q, k, spec.rotary_dim)
    sinks = [samples.normal(spec.heads, dtype="float32")] if spec.sinks else []
    call = partial(backend, batch, cache, q, k, v, *sinks, *table)
    return Workload(call, nbytes + 2 * q.nbytes, 2 * pairs * spec.heads * spec.head_dim)


def _encoder_attention(
    attend: Any, spec: ops.EncoderAttentionSpec, samples: Samples, size: Size
) -> Workload:
    heads, length = [spec.heads, spec.kv_heads, spec.kv_heads], min(size.tokens, 256)
    fused = samples.normal(size.tokens, sum(heads), spec.head_dim)
    q, k, v = fused.split(heads, dim=1)
    starts = samples.tensor([*range(0, size.tokens, length), size.tokens])
    call = partial(attend, q, k, v, starts, spec.head_dim**-0.5)
    return Workload(call, fused.nbytes + q.nbytes, 2 * length * q.numel())


def _mla(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    batch, cache, nbytes, pairs = _step(backend, samples, size)
    widths, selected = [spec.latent_dim, spec.rope_dim], None
    q_widths = [spec.key_dim or spec.latent_dim, spec.rope_dim]
    q, q_rope = samples.normal(size.tokens, spec.heads, sum(q_widths), std=0.1).split(q_widths, -1)
    latents, keys = samples.normal(size.tokens, 1, sum(widths)).split(widths, -1)
    longest = max(size.context, size.tokens)
    q_rope, keys, table = rotated(backend, samples, batch, q_rope, keys, spec.rope_dim)
    if spec.sparse:  # all of the context is selected
        at = torch.arange(longest, dtype=torch.int32, device=samples.device)
        selected = at.where(at <= batch.positions[:, None], -1)
    inputs = (q, q_rope, latents[:, 0], keys[:, 0], selected, *table)
    call = partial(
        run_with_expansion, backend, sample_expansion(spec, samples), batch, cache, *inputs
    )
    head_dims = spec.key_dim + spec.value_dim
    expands = head_dims and not (size.decoding or spec.sparse)
    macs = pairs * (spec.rope_dim + (head_dims if expands else 2 * spec.latent_dim))
    macs += size.tokens * head_dims * spec.latent_dim
    return Workload(call, nbytes + 2 * q.nbytes, macs * spec.heads)


def _indexer(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    batch, cache, nbytes, pairs = _step(backend, samples, size)
    shapes = [(spec.heads, spec.head_dim), (spec.head_dim,), (spec.heads,)]
    inputs = (samples.normal(size.tokens, *shape) for shape in shapes)
    call = partial(backend, batch, cache, *inputs, spec.top_k)
    return Workload(call, nbytes, pairs * spec.heads * spec.head_dim)


def _compressed(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    batch, cache, nbytes, pairs = _step(backend, samples, size)
    q = samples.normal(size.tokens, spec.heads, spec.head_dim, std=0.1)
    kv, longest = samples.normal(size.tokens, spec.head_dim), max(size.context, size.tokens)
    table = samples.normal(longest, spec.rotary_dim, dtype="float32")
    pages = selected = None
    if spec.entries:
        page_table, pages = sample_entries(spec, samples, batch, 1.0)
        batch = with_entries(spec, batch, page_table)
        seen = min(longest // spec.entries.ratio, spec.top_k or longest)
        selected = sample_selection(spec, batch) if spec.top_k else None
        nbytes += len(batch.rows) * seen * pages[0, 0].nbytes
        pairs += size.tokens * seen / (1 if size.decoding else 2)
    sinks, new = samples.normal(spec.heads, dtype="float32"), kv if spec.entries else None
    call = partial(backend, batch, cache, q, kv, sinks, table, pages, new, selected)
    return Workload(call, nbytes + 2 * q.nbytes, 2 * pairs * spec.heads * spec.head_dim)


def _recurrent(
    backend: AttentionBackend, samples: Samples, size: Size, inputs: list[Any], macs: int
) -> Workload:
    """`macs` is for each token and state value. Each request reads one state and stores another,
    so that repeated calls give the same result."""
    requests, count = (size.tokens, 1) if size.decoding else (1, size.tokens)
    slots = range(1, requests + 1)
    batch = state_batch(samples, tuple((s, count, {count - 1: s + requests}) for s in slots))
    tensors = {
        name: samples.normal(2 * requests + 1, *shape, dtype=backend.spec.cache.dtype)
        for name, shape in backend.page_shapes().items()
    }
    backend.prepare(batch)
    call = partial(backend, batch, Cache(tensors, dict.fromkeys(tensors, 1.0)), *inputs)
    nbytes = sum(x.nbytes for x in (*inputs, *(t[1:] for t in tensors.values())) if x is not None)
    return Workload(call, nbytes, size.tokens * macs * sum(t[0].numel() for t in tensors.values()))


def _conv(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    weight = samples.normal(spec.kernel_size, spec.channels, dtype="float32")
    bias = samples.normal(spec.channels, dtype="float32") if spec.bias else None
    inputs = [samples.normal(size.tokens, spec.channels), weight, bias]
    return _recurrent(backend, samples, size, inputs, 1)


def _delta_rule(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    keys, heads = (spec.key_heads, spec.key_dim), (spec.value_heads,)
    shapes = (keys, keys, (*heads, spec.value_dim), heads, heads)
    inputs = [samples.normal(size.tokens, *shape) for shape in shapes]
    inputs += [-samples.normal(*heads, dtype="float32").abs() for _ in range(2)]
    return _recurrent(backend, samples, size, inputs, 3)


def _scan(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    groups = (spec.groups, spec.state_dim)
    shapes = ((spec.heads, spec.head_dim), groups, groups, (spec.heads,))
    inputs = [samples.normal(size.tokens, *shape) for shape in shapes]
    inputs += [-samples.normal(spec.heads, dtype="float32").abs() for _ in range(3)]
    return _recurrent(backend, samples, size, inputs, 2)


def _compress(backend: AttentionBackend, spec: Any, samples: Samples, size: Size) -> Workload:
    channels = spec.width * (1 + spec.overlap)
    inputs = [samples.normal(size.tokens, channels) for _ in range(2)]
    bias = samples.normal(spec.ratio, channels, dtype="float32")
    return _recurrent(backend, samples, size, [*inputs, bias], 1)


def _mix_streams(mix: Any, spec: ops.StreamsSpec, samples: Samples, size: Size) -> Workload:
    weights, inputs = sample_weights(spec, samples), sample_streams(spec, samples, size.tokens)
    nbytes = 2 * sum(each.nbytes for each in inputs) + weights.projection.nbytes
    macs = size.tokens * weights.projection.numel()
    return Workload(partial(mix, *inputs, weights, spec, 1.0), nbytes, macs, "float32")


def _norm(norm: Any, spec: Any, samples: Samples, size: Size) -> Workload:
    x, residual = (samples.normal(size.tokens, spec.width) for _ in range(2))
    rest = (1e-5, spec.scheme, 1.0) if hasattr(spec, "scheme") else (None, 1e-5)
    dtype = "float32" if getattr(spec, "fp32_weight", False) else None
    weight = samples.normal(spec.width, dtype=dtype)
    return Workload(partial(norm, x, residual, weight, *rest), 4 * x.nbytes)


def _activation(activation: Any, spec: Any, samples: Samples, size: Size) -> Workload:
    x = samples.normal(size.tokens, spec.width * (1 + spec.gated))
    quantization = (spec.scheme, 1.0) if hasattr(spec, "scheme") else ()
    options = {"swiglu": spec.swiglu} if getattr(spec, "swiglu", None) else {}
    call = partial(activation, x, spec.kind, spec.gated, *quantization, **options)
    return Workload(call, 1.25 * x.nbytes)


def _gated_mul(gated_mul: Any, spec: ops.GateSpec, samples: Samples, size: Size) -> Workload:
    x, gate = samples.normal(size.tokens, spec.width), samples.normal(*spec.gate_shape(size.tokens))
    return Workload(partial(gated_mul, x, gate, spec.kind), 2 * x.nbytes + gate.nbytes)


def _soft_cap(soft_cap: Any, spec: ops.SoftCapSpec, samples: Samples, size: Size) -> Workload:
    logits = samples.normal(size.tokens if size.decoding else 1, spec.width, std=10)
    return Workload(partial(soft_cap, logits, 30.0), logits.nbytes + 4 * logits.numel())


def _gated_norm(norm: Any, spec: Any, samples: Samples, size: Size) -> Workload:
    x, gate = (samples.normal(size.tokens, spec.groups * spec.width) for _ in range(2))
    weight = samples.normal(x.shape[1], dtype="float32")
    return Workload(partial(norm, x, gate, weight, 1e-5, spec), 3 * x.nbytes)


def _quantize(quantize: Any, spec: ops.QuantizeSpec, samples: Samples, size: Size) -> Workload:
    x = samples.normal(size.tokens, spec.width)
    return Workload(partial(quantize, x, spec.scheme, 1.0), 1.25 * x.nbytes)


def _route(route: Any, spec: ops.RouteSpec, samples: Samples, size: Size) -> Workload:
    logits = samples.normal(size.tokens, spec.experts + spec.shared_gate)
    bias = samples.normal(spec.experts) if spec.bias else None
    return Workload(partial(route, logits, bias, spec), logits.nbytes)


def _sample(sample: Any, spec: ops.LogitsSpec, samples: Samples, size: Size) -> Workload:
    rows = size.tokens if size.decoding else 1
    logits = samples.normal(rows, spec.vocabulary, std=4)
    controls = samples.tensor([[value] * rows for value in (0.7, 0, 0.9, 0)], torch.float32)
    noise = samples.integers(1 << 30, rows)
    return Workload(partial(sample, logits, *controls, noise.long(), noise), logits.nbytes)


_BUILDERS: dict[str, Callable[[Any, Any, Samples, Size], Workload]] = {
    **dict.fromkeys(("linear", "linear_fp32"), _linear),
    "experts": _experts,
    "attention": _attention,
    "encoder_attention": _encoder_attention,
    "mla": _mla,
    "indexer": _indexer,
    "compressed_attention": _compressed,
    "compress": _compress,
    "mix_streams": _mix_streams,
    **dict.fromkeys(("rms_norm", "layer_norm", "rms_norm_quantize"), _norm),
    **dict.fromkeys(("activation", "activation_quantize"), _activation),
    "causal_conv": _conv,
    "gated_delta_rule": _delta_rule,
    "ssm_scan": _scan,
    "gated_rms_norm": _gated_norm,
    "gated_mul": _gated_mul,
    "soft_cap": _soft_cap,
    "quantize": _quantize,
    "route": _route,
    "sample": _sample,
}
