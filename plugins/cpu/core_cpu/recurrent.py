"""The backends of the recurrent ops, whose states are laid out as csrc/kernels.h describes."""

from typing import Any

from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, ConvSpec, DeltaRuleSpec, ScanSpec
from core_cpu.abi import STATE_BLOCK
from core_cpu.launch import as_heads, as_rows, contiguous, empty, launch


def _state_arguments(batch: Batch, cache: Cache) -> tuple[Any, ...]:
    """The arguments by which a kernel finds each request's tokens and state slots."""
    if batch.initial_slots is None:
        raise ValueError("a recurrent layer needs a batch with initial_slots")
    (states,), requests = cache.tensors.values(), batch.initial_slots.numel()
    return states, batch.initial_slots, batch.slots, batch.query_starts, requests


def _token_arguments(batch: Batch, *inputs: tuple[Tensor, tuple[int, ...]]) -> list[Tensor | int]:
    """Each input and its stride between tokens, given the shape that one token of it must have."""
    arguments: list[Tensor | int] = []
    for x, shape in inputs:
        full = (batch.slots.numel(), *shape)
        x = as_heads(x, full) if len(shape) == 2 else as_rows(x, shape[0]).view(full)
        arguments += [x, x.stride(0)]
    return arguments


def _blocked(heads: int, key_dim: int, value_dim: int) -> tuple[int, ...]:
    return heads, -(-value_dim // STATE_BLOCK), key_dim, STATE_BLOCK


class CausalConv(AttentionBackend):
    """The native backend of the `causal_conv` op."""

    spec: ConvSpec

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        (x, weight, bias), channels = inputs, self.spec.channels
        out = empty((batch.slots.numel(), channels))
        launch(
            "causal_conv",
            *(out, *_state_arguments(batch, cache), *_token_arguments(batch, (x, (channels,)))),
            contiguous(weight).view(self.spec.kernel_size, channels),
            None if bias is None else contiguous(bias, width=channels),
            *(channels, self.spec.kernel_size),
        )
        return out


class GatedDeltaRule(AttentionBackend):
    """The native backend of the `gated_delta_rule` op."""

    spec: DeltaRuleSpec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        spec, ((name, _, _),) = self.spec, self.spec.cache.tensors
        return {name: _blocked(spec.value_heads, spec.key_dim, spec.value_dim)}

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, (q, k, v, a, b, *per_head) = self.spec, inputs
        keys, values = (spec.key_heads, spec.key_dim), (spec.value_heads, spec.value_dim)
        heads, out = values[:1], empty((batch.slots.numel(), *values))
        launch(
            "gated_delta_rule",
            *(out, *_state_arguments(batch, cache)),
            *_token_arguments(batch, (q, keys), (k, keys), (v, values), (a, heads), (b, heads)),
            *(contiguous(each, width=spec.value_heads) for each in per_head),
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim),
        )
        return out


class SelectiveScan(AttentionBackend):
    """The native backend of the `ssm_scan` op."""

    spec: ScanSpec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        spec, ((name, _, _),) = self.spec, self.spec.cache.tensors
        return {name: _blocked(spec.heads, spec.state_dim, spec.head_dim)}

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        spec, (x, b, c, dt, *per_head) = self.spec, inputs
        heads, groups = (spec.heads, spec.head_dim), (spec.groups, spec.state_dim)
        out = empty((batch.slots.numel(), *heads))
        launch(
            "ssm_scan",
            *(out, *_state_arguments(batch, cache)),
            *_token_arguments(batch, (x, heads), (b, groups), (c, groups), (dt, heads[:1])),
            *(contiguous(each, width=spec.heads) for each in per_head),
            *(spec.groups, spec.heads, spec.state_dim, spec.head_dim),
        )
        return out
