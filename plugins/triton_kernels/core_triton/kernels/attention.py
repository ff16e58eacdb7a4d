"""The backend of `attention`, and how it and MLA's launch `flash`'s kernels."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core.attention import AttentionBackend, AttentionSpec, Batch, Cache
from core_triton import device
from core_triton.kernels import flash
from core_triton.kernels.launch import cdiv, ceil_pow2, launch, register_limit, unit_stride
from core_triton.kernels.numerics import Format, format_of, view_fp8
from core_triton.kernels.ragged import block_count
from core_triton.kernels.rotary import Transfer, rotate, rotate_and_store

MERGED_VALUES = 40 << 10
"""The most values of its splits that one program merges. More get a launch of their own."""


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
    two_way: bool


class Keys(NamedTuple):
    """What a layer's queries attend to: its cached keys and values with their scales, and sinks."""

    caches: tuple[Tensor, Tensor]
    scales: tuple[float, float]
    sinks: Tensor | None = None


def split_count(programs: int, context: int) -> int:
    """How many ways to split the keys, so that each compute unit gets two programs.

    It depends only on shapes, so a captured step is valid for any context length.
    """
    wanted = cdiv(2 * device.current.gpu.units, programs)
    return max(1, min(wanted, cdiv(context, flash.MIN_SPLIT_KEYS.value), flash.MAX_SPLITS.value))


def merge_splits(out: Tensor, partial: Tensor, log_sums: Tensor, splits: int) -> None:
    tokens, heads, dim = out.shape
    columns = min(ceil_pow2(dim, 16), 128)
    grid = (tokens * heads, cdiv(dim, columns))
    launch(flash.merge, grid, out, partial, log_sums, splits, DIM=dim, COLUMNS=columns)


class FlashAttention(AttentionBackend):
    """The launches that grouped-query attention and MLA share. A vendor's backend subclasses one
    of those, and replaces `decode` or `prefill`."""

    rotates = captures_prepare = splits_itself = True

    def __init__(self, spec: Any, kv_heads: int, dim: int, rope: int = 0) -> None:
        super().__init__(spec)
        block = getattr(spec, "block_size", 0)
        self._shape = AttentionShape(
            *(spec.heads // kv_heads, kv_heads, dim, ceil_pow2(dim, 16), rope, ceil_pow2(rope, 16)),
            *(spec.cache.page_size, spec.cache.window or 0, getattr(spec, "sparse", block > 0)),
            format_of(spec.cache.dtype),
            *(getattr(spec, "chunked", False), float(getattr(spec, "soft_cap", 0)), block),
            getattr(spec, "two_way", False),
        )
        table_dim = 512 if rope else min(max(self._shape.padded_dim, 128), 512)
        self._kind = (
            "latent" if rope else "attention" if table_dim == 128 else f"attention{table_dim}"
        )
        itemsize = max(getattr(torch, name).itemsize for name in (spec.dtype, spec.cache.dtype))
        self._shrink = max(1, self._shape.padded_dim * itemsize // (table_dim * 2))
        self._name = f"{spec.heads}x{kv_heads}x{dim} {spec.dtype} {spec.cache.dtype}"

    def prepare(self, batch: Batch) -> None:
        self.decodes, self.prefills = batch.split()
        self.decode_tokens = len(self.decodes.slots) if self.decodes else 0

    def attend(
        self, batch: Batch, out: Tensor, q: Tensor, keys: Keys, selected: Tensor | None
    ) -> None:
        """Fill `out` from a cache that already holds the batch. For MLA, q ends with its rope part.

        Decodes and prefills launch apart, since they want different tiles.
        """
        # A vendor's kernels are causal, so images and blocks of drafts take Triton's.
        two_way = self._shape.two_way and batch.span_ends is not None
        decode, prefill = (self._launch,) * 2 if two_way else (self.decode, self.prefill)
        for run, part, own in (
            (decode, self.decodes, slice(self.decode_tokens)),
            (prefill, self.prefills, slice(self.decode_tokens, None)),
        ):
            if part:
                run(part, out[own], q[own], keys, None if selected is None else selected[own])

    def decode(
        self, batch: Batch, out: Tensor, q: Tensor, keys: Keys, selected: Tensor | None
    ) -> None:
        self._launch(batch, out, q, keys, selected)

    def prefill(
        self, batch: Batch, out: Tensor, q: Tensor, keys: Keys, selected: Tensor | None
    ) -> None:
        self._launch(batch, out, q, keys, selected)

    def _options(self, warps: int) -> dict[str, int]:
        if device.current.gpu.amd and self._kind != "attention":
            # A wave then takes 16 rows, so that a tile of wide heads spreads over four waves.
            return {"matrix_instr_nonkdim": 16}
        return register_limit(warps)

    def _launch(
        self, batch: Batch, out: Tensor, q: Tensor, keys: Keys, selected: Tensor | None
    ) -> None:
        shape, requests, (tokens, heads) = self._shape, len(batch.rows), q.shape[:2]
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
        mergeable = MERGED_VALUES // (min(shape.group, rows) * shape.dim)
        if self.prefills:  # Python makes this launch, so a second one would cost the most
            splits = min(splits, max(mergeable, 16))
        merges = splits <= mergeable or bool(self.prefills)

        partials = tokens * heads * splits if splits > 1 else 1
        partial = q.new_empty(partials, shape.dim, dtype=torch.float32)
        log_sums = q.new_empty(partials, dtype=torch.float32)
        launch(
            flash.attend,
            (blocks, shape.kv_heads, splits),
            *(out, partial, log_sums, device.current.counters, q),
            *(view_fp8(each, self.spec.cache.dtype) for each in keys.caches),
            keys.sinks,
            batch.rows if selected is None else selected.contiguous(),
            batch.rows if batch.span_ends is None else batch.span_ends,
            int(batch.span_ends is not None),
            *(batch.query_starts, batch.context_lens, batch.rows, batch.page_table),
            *(requests, batch.page_table.stride(0), top_k, int(merges), *q.stride()[:2]),
            *(self.spec.scale * keys.scales[0] * math.log2(math.e), float(keys.scales[1])),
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
        if splits > 1 and not merges:
            merge_splits(out, partial, log_sums, splits)


class PagedAttention(FlashAttention):
    """The backend of `attention`. A page is [kv_heads, page_size, head_dim]."""

    spec: AttentionSpec
    layout = "triton paged"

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
        rope: tuple[Any, ...] = (*table, self.spec.interleaved) if table else ()
        positions: Any = batch.rope_positions if self.spec.rope_positions else batch.positions
        if k is not None:
            q = rotate_and_store(q, keys, values, batch.slots, positions, *rope)
        elif table:  # another layer has cached the keys and values
            q = rotate(q, positions, *rope)
        if q is None:
            return k.new_empty(0)
        out, cached = (
            q.new_empty(q.shape),
            Keys((keys.to, values.to), (keys.scale, values.scale), sinks),
        )
        batch.outside_graph(self.attend, out, unit_stride(q), cached, selected)
        return out
