"""The attention backends: their cache layouts, and how they launch `flash`'s kernels."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from core.attention import AttentionBackend, AttentionSpec, Batch, Cache, LatentSpec
from core_triton import device
from core_triton.kernels import flash
from core_triton.kernels.launch import cdiv, ceil_pow2, launch, unit_stride
from core_triton.kernels.numerics import Format, format_of, view_fp8
from core_triton.kernels.ragged import block_count
from core_triton.kernels.rotary import Transfer, rotate, rotate_and_store


@dataclass(frozen=True)
class AttentionShape:
    """A layer's sizes and options, as a compile-time constant. Padded sizes are powers of two."""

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
    chunked: bool
    soft_cap: float
    block: int
    """If not 0, a sparse layer selects blocks of this many positions, and not single ones."""


def split_count(programs: int, context: int) -> int:
    """How many ways to split the keys, so that each compute unit gets two programs.

    It depends only on shapes, so a captured step is valid for any context length.
    """
    wanted = cdiv(2 * device.current.gpu.units, programs)
    return max(1, min(wanted, cdiv(context, flash.MIN_SPLIT_KEYS.value), flash.MAX_SPLITS.value))


class _FlashAttention(AttentionBackend):
    """The launches that grouped-query attention and MLA share."""

    rotates = True

    def __init__(self, spec: Any, kv_heads: int, dim: int, rope: int = 0) -> None:
        super().__init__(spec)
        block = getattr(spec, "block_size", 0)
        self._shape = AttentionShape(
            *(spec.heads // kv_heads, kv_heads, dim, ceil_pow2(dim, 16), rope, ceil_pow2(rope, 16)),
            *(spec.cache.page_size, spec.cache.window or 0, getattr(spec, "sparse", block > 0)),
            format_of(spec.cache.dtype),
            *(getattr(spec, "chunked", False), float(getattr(spec, "soft_cap", 0)), block),
        )
        table_dim = 512 if rope else min(max(self._shape.padded_dim, 128), 512)
        self._kind = (
            "latent" if rope else "attention" if table_dim == 128 else f"attention{table_dim}"
        )
        itemsize = max(getattr(torch, name).itemsize for name in (spec.dtype, spec.cache.dtype))
        self._shrink = max(1, self._shape.padded_dim * itemsize // (table_dim * 2))
        self._name = f"{spec.heads}x{kv_heads}x{dim} {spec.dtype} {spec.cache.dtype}"

    def _options(self, warps: int) -> dict[str, int]:
        if not device.current.gpu.amd:  # without this limit, ptxas may spill to raise occupancy
            return {"maxnreg": min(255, 2048 // warps)}
        # A wave then takes 16 rows, so that a tile of wide heads spreads over four waves.
        return {} if self._kind == "attention" else {"matrix_instr_nonkdim": 16}

    def _attend(
        self,
        batch: Batch,
        q: Tensor,
        caches: tuple[Tensor, Tensor],
        scales: tuple[float, float],
        q_rope: Tensor | None = None,
        selected: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        shape, q, requests = self._shape, unit_stride(q), len(batch.rows)
        tokens, heads = q.shape[:2]
        decoding = tokens <= max(8 * requests, 32)  # with drafts, or a very short chunk
        few_rows = decoding or (shape.sparse and shape.group <= 16)
        tile = device.current.tiles.get(self._kind, int(not few_rows), self._name, self._shrink)
        rows, token_rows = tile.rows, shape.group
        if shape.sparse:
            rows = min(rows, ceil_pow2(shape.group, 16))
            token_rows = cdiv(shape.group, rows) * rows
        blocks = block_count(tokens, requests, token_rows, rows)
        top_k = 0 if selected is None else selected.shape[-1] * (shape.block or 1)
        context = min(batch.page_table.shape[1] * shape.page, shape.window or top_k or 1 << 31)
        splits = split_count(blocks * shape.kv_heads, context) if decoding else 1

        out = q.new_empty(tokens, heads, shape.dim)
        partials = tokens * heads * splits if splits > 1 else 1
        partial = q.new_empty(partials, shape.dim, dtype=torch.float32)
        log_sums = q.new_empty(partials, dtype=torch.float32)
        launch(
            flash.attend,
            (blocks, shape.kv_heads, splits),
            *(out, partial, log_sums, q, q_rope),
            *(view_fp8(each, self.spec.cache.dtype) for each in caches),
            sinks,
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


class PagedAttention(_FlashAttention):
    """The backend of `attention`. A page is [kv_heads, page_size, head_dim]."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec, spec.kv_heads, spec.head_dim)

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys("kv", (self._shape.kv_heads, self._shape.page, self._shape.dim))

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, k, v, *table = inputs
        sinks = table.pop(0) if self.spec.sinks else None
        selected = table.pop(0) if self.spec.top_blocks else None
        keys = Transfer(k, cache.tensors["k"], cache.scales["k"])
        values = Transfer(v, cache.tensors["v"], cache.scales["v"])
        rope = (*table, self.spec.interleaved) if table else ()
        if k is not None:
            q = rotate_and_store(q, keys, values, batch.slots, batch.positions, *rope)
        elif table:  # another layer has cached the keys and values
            q = rotate(q, batch.positions, *rope)
        caches, scales = (keys.to, values.to), (keys.scale, values.scale)
        return self._attend(batch, q, caches, scales, selected=selected, sinks=sinks)


class LatentAttention(_FlashAttention):
    """The backend of `mla`. A token's latent and rope key are cached side by side, and share
    the latent's scale."""

    def __init__(self, spec: LatentSpec) -> None:
        super().__init__(spec, 1, spec.latent_dim, spec.rope_dim)

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"latent": (1, self._shape.page, self._shape.dim + self._shape.rope)}

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, q_rope, latents, keys, selected, table = inputs
        caches, scale, dim = cache.tensors["latent"], cache.scales["latent"], self._shape.dim
        q_rope = rotate_and_store(
            q_rope,
            Transfer(keys[:, None], caches[..., dim:], scale),
            Transfer(latents[:, None], caches[..., :dim], scale),
            *(batch.slots, batch.positions, table, self.spec.interleaved),
        )
        return self.read(batch, q, q_rope, caches, scale, selected)

    def read(
        self,
        batch: Batch,
        q: Tensor,
        q_rope: Tensor,
        caches: Tensor,
        scale: float,
        selected: Tensor | None,
    ) -> Tensor:
        """Attend over a cache that already holds the batch."""
        return self._attend(batch, q, (caches, caches), (scale, scale), q_rope, selected)
