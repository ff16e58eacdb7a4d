"""The backends of `gated_delta_rule` and `ssm_scan`, which launch `linear_attention`'s kernels."""

from typing import Any

import torch
from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, DeltaRuleSpec, ScanSpec
from core_triton import device
from core_triton.kernels import linear_attention
from core_triton.kernels.launch import aligned_rows, cdiv, ceil_pow2, launch, unit_stride
from core_triton.kernels.linear_attention import MAX_RECURRENT_TOKENS, ScanShape
from core_triton.kernels.ragged import block_count


class _LinearAttention(AttentionBackend):
    """The launches that both ops share. A state is [heads, key_dim, value_dim]."""

    captures_prepare = splits_itself = True

    def __init__(
        self, spec: Any, delta_rule: bool, key_heads: int, heads: int, key_dim: int, value_dim: int
    ) -> None:
        super().__init__(spec)
        self._shape = ScanShape(
            *(delta_rule, heads, heads // key_heads),
            *(key_dim, ceil_pow2(key_dim, 16), value_dim, key_dim**-0.5),
        )
        key_bytes = self._shape.padded_key_dim * getattr(torch, spec.dtype).itemsize
        self._shrink = max(1, key_bytes // 256)
        self._name = f"{type(self).__name__} {heads}x{key_dim}x{value_dim} {spec.dtype}"

    def prepare(self, batch: Batch) -> None:
        """Find where the short requests end, and where the long ones start."""
        tokens, requests, most = len(batch.slots), len(batch.rows), MAX_RECURRENT_TOKENS.value
        if batch.prefills is None:
            self._short_end = requests
            self._long_start = 0 if tokens > max(most, requests) else requests
            return
        counts = [prefill.tokens for prefill in batch.prefills]
        if decodes := requests - len(counts):
            counts[:0] = [(tokens - sum(counts)) // decodes] * decodes
        self._short_end = max((i + 1 for i, n in enumerate(counts) if n <= most), default=0)
        self._long_start = next((i for i, n in enumerate(counts) if n > most), requests)

    def _scan(
        self,
        batch: Batch,
        cache: Cache,
        qkv: tuple[Tensor, Tensor, Tensor],
        gates: tuple[Tensor, Tensor],
        decay: tuple[Tensor, Tensor],
        skip: Tensor | None = None,
    ) -> Tensor:
        """`gates` are the inputs of the decay and of beta. `decay` is the rate and dt's bias."""
        (states,) = cache.tensors.values()
        out = qkv[2].new_empty(len(batch.slots), self._shape.heads, self._shape.value_dim)
        inputs = (*map(aligned_rows, qkv), *map(unit_stride, gates))
        batch.outside_graph(self._launch, out, states, inputs, decay, skip)
        return out

    def _launch(
        self,
        batch: Batch,
        out: Tensor,
        states: Tensor,
        inputs: tuple[Tensor, ...],
        decay: tuple[Tensor, Tensor],
        skip: Tensor | None,
    ) -> None:
        """Short requests run token by token, and long ones in chunks. Each kernel skips the other
        kind, and is launched only for the requests that may be its own."""
        assert batch.initial_slots is not None
        shape, tokens, requests = self._shape, len(batch.slots), len(batch.rows)
        q, k, v, a, b = ((x, x.stride(0)) for x in inputs)
        arguments = (out, states, *q, *k, *v, skip)

        def tiling(size: int) -> tuple[int, tuple[int, ...], dict[str, Any]]:
            tile = device.current.tiles.get("scan", size, self._name, self._shrink if size else 1)
            columns = min(tile.columns, ceil_pow2(shape.value_dim, 16))
            options = {"COLUMNS": columns, "num_warps": tile.warps, "num_stages": tile.stages}
            return tile.rows, (shape.heads, cdiv(shape.value_dim, columns)), options

        if self._short_end:
            _, grid, options = tiling(0)
            launch(
                linear_attention.scan_tokens,
                (self._short_end, *grid),
                *(*arguments, *a, *b, *decay, batch.query_starts, batch.initial_slots, batch.slots),
                S=shape,
                **options,
            )
        if (first := self._long_start) == requests:
            return
        chunk, grid, options = tiling(1)
        scores = out.new_empty(tokens, shape.heads, chunk)
        inverses = torch.empty_like(scores) if shape.delta_rule else None
        scratch = (scores, inverses, out.new_empty(tokens, shape.heads, 4, dtype=torch.float32))
        launch(
            linear_attention.prepare_chunks,
            (block_count(tokens, requests, 1, chunk), shape.heads),
            *(*scratch, *q, *k, *a, *b, *decay, batch.query_starts, requests),
            S=shape,
            CHUNK=chunk,
            PRECISION=_solve_precision(out.dtype),
            num_warps=options["num_warps"],
        )
        launch(
            linear_attention.scan_chunks,
            (requests - first, *grid),
            *(*arguments, *scratch),
            *(batch.query_starts[first:], batch.initial_slots[first:], batch.slots),
            S=shape,
            CHUNK=chunk,
            **options,
        )


def _solve_precision(dtype: torch.dtype) -> str:
    """AMD's matrix units multiply fp32. NVIDIA's round it to tf32, which is finer than bf16."""
    if device.current.gpu.amd or dtype == torch.float32:
        return "ieee"
    return "tf32" if dtype == torch.bfloat16 else "tf32x3"


class GatedDeltaRule(_LinearAttention):
    """The backend of `gated_delta_rule`."""

    def __init__(self, spec: DeltaRuleSpec) -> None:
        super().__init__(spec, True, spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim)

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, k, v, a, b, decay_rate, dt_bias = inputs
        return self._scan(batch, cache, (q, k, v), (a, b), (decay_rate, dt_bias))


class SelectiveScan(_LinearAttention):
    """The backend of `ssm_scan`, Mamba-2's scan."""

    def __init__(self, spec: ScanSpec) -> None:
        super().__init__(spec, False, spec.groups, spec.heads, spec.state_dim, spec.head_dim)

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        x, b, c, dt, decay_rate, dt_bias, skip = inputs
        return self._scan(batch, cache, (c, b, x), (dt, dt), (decay_rate, dt_bias), skip)
