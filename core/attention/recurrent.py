"""The ops of recurrent layers, which keep a fixed-size state for each request in place of KV.

Their cache is an array of slots, each holding one state. Request r starts from the slot
`batch.initial_slots[r]`. After token t, the state is stored in the slot `batch.slots[t]`, unless
that is 0: slot 0 is never written, and so holds the zeros that a new request starts from.

Any token may have a slot, and it may be the initial one. That is how the engine takes checkpoints
for prefix caching and returns to the last accepted draft, without a kernel knowing of either.

Inputs are usually slices of a fused projection, so their rows may have gaps between them. All
arithmetic is in fp32, and so are the weights.
"""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from core.attention.backend import AttentionBackend, Cache, CacheSpec
from core.attention.recurrent_trial import state_steps
from core.ops import Op, Samples, Spec, op
from core.step.batch import Batch


class ConvSpec(Spec, frozen=True):
    """The spec of `causal_conv`. Its state is the last `kernel_size - 1` inputs."""

    channels: int
    kernel_size: int
    bias: bool
    cache: CacheSpec


class DeltaRuleSpec(Spec, frozen=True):
    """The spec of `gated_delta_rule`. Its state is [value_heads, key_dim, value_dim]."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    cache: CacheSpec


class ScanSpec(Spec, frozen=True):
    """The spec of `ssm_scan`. Its state is [heads, state_dim, head_dim]."""

    groups: int
    heads: int
    state_dim: int
    head_dim: int
    cache: CacheSpec


class GatedNormSpec(Spec, frozen=True):
    """The spec of `gated_rms_norm`, which normalises `groups` runs of `width` values apart."""

    groups: int
    width: int
    gate_first: bool


class _ReferenceRecurrence(AttentionBackend):
    """The base of the references, which take a request's tokens one at a time."""

    def prepare(self, batch: Batch) -> None:
        assert batch.initial_slots is not None
        spans = pairwise(batch.query_starts.tolist())
        self._requests = list(zip(batch.initial_slots.tolist(), spans, strict=True))
        self._slots = batch.slots.tolist()

    def _scan(self, cache: Cache, *per_token: Tensor) -> Tensor:
        """Run `_step` over each request's tokens, and stack its outputs."""
        (states,), outputs = cache.tensors.values(), []
        for initial, (start, stop) in self._requests:
            state = states[initial, 0].float()
            for token in range(start, stop):
                state, output = self._step(state, *(each[token] for each in per_token))
                outputs.append(output)
                if slot := self._slots[token]:
                    states[slot, 0] = state
        return torch.stack(outputs)

    @abstractmethod
    def _step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The state after one token, and that token's output."""


class ReferenceConv(_ReferenceRecurrence):
    """A depthwise convolution over each request's tokens, followed by SiLU.

    Takes x [tokens, channels], the weight [kernel_size, channels], whose last row meets the newest
    token, and the bias [channels] or None. Returns x's shape.
    """

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        x, weight, bias = inputs
        out = (self._scan(cache, x.float()) * weight).sum(1)
        return silu(out if bias is None else out + bias).to(x.dtype)

    def _step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([state, inputs[0][None]])
        return window[1:], window


class ReferenceDeltaRule(_ReferenceRecurrence):
    """The gated delta rule, in which a key head serves a run of consecutive value heads.

    Takes q and k [tokens, key_heads, key_dim], v [tokens, value_heads, value_dim], a and b
    [tokens, value_heads], and decay_rate and dt_bias [value_heads]. Returns v's shape.

    q and k are L2-normalised, and q is divided by sqrt(key_dim). With the decay
    g = exp(decay_rate * softplus(a + dt_bias)), a token makes S = g S, and then adds
    sigmoid(b) k (v - S'k)' to S. Its output is S'q. A prime is a transpose.
    """

    spec: DeltaRuleSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, k, v, a, b, decay_rate, dt_bias = (each.float() for each in inputs)
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        decay = (decay_rate * softplus(a + dt_bias)).exp()
        out = self._scan(cache, q * self.spec.key_dim**-0.5, k, v, decay, b.sigmoid())
        return out.to(inputs[2].dtype)

    def _step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, decay, beta = inputs
        state = state.view(len(v), self.spec.key_dim, -1) * decay[:, None, None]
        correction = (v[:, None] - k[:, None] @ state) * beta[:, None, None]
        state = state.addcmul_(k[:, :, None], correction)
        return state.flatten(1), (q[:, None] @ state)[:, 0]


class ReferenceScan(_ReferenceRecurrence):
    """Mamba-2's selective scan, in which a group's B and C serve a run of consecutive heads.

    Takes x [tokens, heads, head_dim], B and C [tokens, groups, state_dim], dt [tokens, heads], and
    decay_rate, dt_bias and D [heads]. Returns x's shape.

    With the step size s = softplus(dt + dt_bias), a token makes S = exp(decay_rate * s) S + s B x'.
    Its output is S'C + D x. A prime is a transpose.
    """

    spec: ScanSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        x, b, c, dt, decay_rate, dt_bias, skip = (each.float() for each in inputs)
        b, c = (each.repeat_interleave(x.shape[1] // each.shape[1], dim=1) for each in (b, c))
        step = softplus(dt + dt_bias)
        out = self._scan(cache, x * step[..., None], b, c, (decay_rate * step).exp())
        return (out + skip[:, None] * x).to(inputs[0].dtype)

    def _step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, b, c, decay = inputs
        state = state.view(len(x), self.spec.state_dim, -1) * decay[:, None, None]
        state = state.addcmul_(b[:, :, None], x[:, None])
        return state.flatten(1), (c[:, None] @ state)[:, 0]


def _slices(samples: Samples, tokens: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Random inputs that lie side by side in one tensor, as a fused projection leaves them."""
    widths = [torch.Size(shape).numel() for shape in shapes]
    parts = samples.normal(tokens, sum(widths) + 8)[:, 8:].split(widths, dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _decay_parameters(samples: Samples, heads: int) -> tuple[Tensor, Tensor]:
    """Rates from a head that forgets within a token to one that remembers hundreds."""
    rates = -torch.logspace(-2.5, 1.2, heads, device=samples.device)
    return rates, samples.normal(heads, dtype="float32")


def _try_conv(backend: AttentionBackend, spec: ConvSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.normal(spec.kernel_size, spec.channels, std=0.5, dtype="float32")
    bias = samples.normal(spec.channels, dtype="float32") if spec.bias else None
    for batch, cache in state_steps(backend, samples):
        (x,) = _slices(samples, len(batch.slots), (spec.channels,))
        yield backend(batch, cache, x, weight, bias)


def _try_delta_rule(
    backend: AttentionBackend, spec: DeltaRuleSpec, samples: Samples
) -> Iterator[Tensor]:
    keys, heads = (spec.key_heads, spec.key_dim), (spec.value_heads,)
    parameters = _decay_parameters(samples, spec.value_heads)
    for batch, cache in state_steps(backend, samples):
        shapes = (keys, keys, (*heads, spec.value_dim), heads, heads)
        yield backend(batch, cache, *_slices(samples, len(batch.slots), *shapes), *parameters)


def _try_scan(backend: AttentionBackend, spec: ScanSpec, samples: Samples) -> Iterator[Tensor]:
    groups = (spec.groups, spec.state_dim)
    parameters = _decay_parameters(samples, spec.heads)
    skip = samples.normal(spec.heads, std=8, dtype="float32")
    for batch, cache in state_steps(backend, samples):
        shapes = ((spec.heads, spec.head_dim), groups, groups, (spec.heads,))
        yield backend(batch, cache, *_slices(samples, len(batch.slots), *shapes), *parameters, skip)


def _stateful(name: str, *definition: Any) -> Op:
    reference, spec, trial = definition
    options: dict[str, Any] = {"heavy": True, "stateful": True, "capturable": False}
    return Op(name, reference, spec, trial, f"core.attention:{name}", tolerance=3e-5, **options)


causal_conv = _stateful("causal_conv", ReferenceConv, ConvSpec, _try_conv)
gated_delta_rule = _stateful("gated_delta_rule", ReferenceDeltaRule, DeltaRuleSpec, _try_delta_rule)
ssm_scan = _stateful("ssm_scan", ReferenceScan, ScanSpec, _try_scan)


def _try_gated_norm(norm: Any, spec: GatedNormSpec, samples: Samples) -> Iterator[Tensor]:
    width = spec.groups * spec.width
    weight = samples.normal(width, dtype="float32")
    for tokens in samples.token_counts(1, 37):
        (gate,) = _slices(samples, tokens, (width,))
        yield norm(samples.normal(tokens, width, std=0.1), gate, weight, 1e-3, spec)


@op(GatedNormSpec, _try_gated_norm)
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, spec: GatedNormSpec
) -> Tensor:
    """Normalise each group of x [tokens, groups * width], and multiply by the weight and by
    SiLU(gate), which are as wide. With `gate_first`, the gate is applied before the norm."""
    gated = silu(gate.float())
    groups = (x * gated if spec.gate_first else x.float()).unflatten(1, (spec.groups, spec.width))
    out = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(1) * weight
    return (out if spec.gate_first else out * gated).to(x.dtype)
