"""The attention backends: their cache layouts, and how a batch is spread over the device."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core.attention import AttentionBackend, AttentionSpec, Batch, Cache, LatentSpec
from core_triton import device
from core_triton.kernels import flash
from core_triton.kernels.launch import cdiv, ceil_pow2, launch, packed
from core_triton.kernels.numerics import Format, for_reading, format_of
from core_triton.kernels.ragged import block_count
from core_triton.kernels.rotary import Move, move


@dataclass(frozen=True)
class Shape:
    group: int
    kv_heads: int
    dim: int
    padded_dim: int
    rope: int
    padded_rope: int
    page: int
    window: int
    sparse: bool
    format: Format | None


def split_count(programs: int, context: int) -> int:
    """From shapes alone, so that a captured step suits any context: two programs for each unit."""
    wanted = cdiv(2 * device.current.gpu.units, programs)
    return max(1, min(wanted, cdiv(context, flash.LEAST_SPAN.value), flash.MOST_SPLITS.value))


class _Flash(AttentionBackend):
    rotates = True

    def __init__(self, spec: Any, kv_heads: int, dim: int, rope: int = 0) -> None:
        super().__init__(spec)
        self._shape = Shape(
            *(spec.heads // kv_heads, kv_heads, dim, ceil_pow2(dim, 16), rope, ceil_pow2(rope, 16)),
            *(spec.cache.page_size, spec.cache.window or 0, getattr(spec, "sparse", False)),
            format_of(spec.cache.dtype),
        )
        self._kind, usual = ("latent", 512) if rope else ("attention", 128)
        itemsize = max(getattr(torch, name).itemsize for name in (spec.dtype, spec.cache.dtype))
        self._shrink = max(1, self._shape.padded_dim * itemsize // (usual * 2))
        self._name = f"{spec.heads}x{kv_heads}x{dim} {spec.dtype} {spec.cache.dtype}"

    def _options(self, warps: int) -> dict[str, int]:
        if not device.current.gpu.amd:  # or the assembler may spill to fit one more block
            return {"maxnreg": min(255, 2048 // warps)}
        # A wave then takes 16 rows, so that a tile of MLA's wide rows spreads over four.
        return {"matrix_instr_nonkdim": 16} if self._shape.rope else {}

    def _attend(
        self,
        batch: Batch,
        q: Tensor,
        stored: tuple[Tensor, Tensor],
        scales: tuple[float, float],
        q_rope: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        shape, q, requests = self._shape, packed(q), len(batch.rows)
        tokens, heads = q.shape[:2]
        decoding = tokens <= max(8 * requests, 32)  # with drafts, or a very short chunk
        few_rows = decoding or (shape.sparse and shape.group <= 16)
        tile = device.current.tiles.get(self._kind, int(not few_rows), self._name, self._shrink)
        rows, token_rows = tile.rows, shape.group
        if shape.sparse:
            rows = min(rows, ceil_pow2(shape.group, 16))
            token_rows = cdiv(shape.group, rows) * rows
        blocks = block_count(tokens, requests, token_rows, rows)
        top_k = 0 if selected is None else selected.shape[1]
        context = min(batch.page_table.shape[1] * shape.page, shape.window or top_k or 1 << 31)
        splits = split_count(blocks * shape.kv_heads, context) if decoding else 1

        out = q.new_empty(tokens, heads, shape.dim)
        pieces = tokens * heads * splits if splits > 1 else 1
        partial = q.new_empty(pieces, shape.dim, dtype=torch.float32)
        log_sums = q.new_empty(pieces, dtype=torch.float32)
        launch(
            flash.attend,
            (blocks, shape.kv_heads, splits),
            *(out, partial, log_sums, q, q_rope),
            *(for_reading(each, self.spec.cache.dtype) for each in stored),
            batch.rows if selected is None else selected.contiguous(),
            *(batch.query_starts, batch.context_lens, batch.rows, batch.page_table),
            *(requests, batch.page_table.stride(0), top_k, q.stride(0), q.stride(1)),
            *(self.spec.scale * scales[0] * math.log2(math.e), float(scales[1])),
            S=shape,
            SPLIT=decoding,
            TOKEN_ROWS=token_rows,
            SLACK=rows - math.gcd(token_rows, rows),
            ROWS=rows,
            KEYS=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._options(tile.warps),
        )
        if splits > 1:
            columns = min(shape.padded_dim, 128)
            grid = (tokens * heads, cdiv(shape.dim, columns))
            launch(
                flash.merge, grid, out, partial, log_sums, splits, DIM=shape.dim, COLUMNS=columns
            )
        return out


class PagedAttention(_Flash):
    """A head's part of a page is contiguous."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec, spec.kv_heads, spec.head_dim)

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys("kv", (self._shape.kv_heads, self._shape.page, self._shape.dim))

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, k, v, *table = inputs
        keys = Move(k, cache.tensors["k"], cache.scales["k"])
        values = Move(v, cache.tensors["v"], cache.scales["v"])
        rope = (*table, self.spec.interleaved) if table else ()
        q = move(q, keys, values, batch.slots, batch.positions, *rope)
        return self._attend(batch, q, (keys.to, values.to), (keys.scale, values.scale))


class LatentAttention(_Flash):
    """A token's latent and rope key lie side by side, under the latent's scale."""

    def __init__(self, spec: LatentSpec) -> None:
        super().__init__(spec, 1, spec.latent_dim, spec.rope_dim)

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"latent": (1, self._shape.page, self._shape.dim + self._shape.rope)}

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, q_rope, latents, keys, selected, table = inputs
        stored, scale, dim = cache.tensors["latent"], cache.scales["latent"], self._shape.dim
        q_rope = move(
            q_rope,
            Move(keys[:, None], stored[..., dim:], scale),
            Move(latents[:, None], stored[..., :dim], scale),
            *(batch.slots, batch.positions, table, self.spec.interleaved),
        )
        return self.read(batch, q, q_rope, stored, scale, selected)

    def read(
        self,
        batch: Batch,
        q: Tensor,
        q_rope: Tensor,
        stored: Tensor,
        scale: float,
        selected: Tensor | None,
    ) -> Tensor:
        """Attend over a cache that already holds the batch."""
        return self._attend(batch, q, (stored, stored), (scale, scale), q_rope, selected)
