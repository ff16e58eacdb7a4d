"""The backend of `mla`, which decodes in absorbed form and runs long prefills in expanded form.

For each head, the absorbed form takes 2 * latent_dim + rope_dim multiply-adds for a query and a
key. The expanded form takes key_dim + rope_dim + value_dim, but must first expand every key.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from core.attention import Batch, Cache, LatentSpec
from core_triton import device
from core_triton.kernels import expanded
from core_triton.kernels.attention import FlashAttention, Keys
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, unit_stride
from core_triton.kernels.numerics import dot, narrow
from core_triton.kernels.pieces import Piece, attend_in_pieces, gather, piece_limit, plan_pieces
from core_triton.kernels.rotary import Transfer, transfer

_ABSORBED_TOKENS = 512
"""A step of up to so many tokens is never expanded, since it is bound by its launches."""


@kernel
def store_and_absorb(
    queries: tl.tensor,
    cache: tl.tensor,
    q: tl.tensor,
    q_token: tl.int64,
    q_head: tl.int64,
    q_rope: tl.tensor,
    rope_token: tl.int64,
    rope_head: tl.int64,
    keys: tl.tensor,
    key_token: tl.int64,
    latents: tl.tensor,
    latent_token: tl.int64,
    expansion: tl.tensor,
    scale: tl.float32,
    slots: tl.pi32_t,
    positions: tl.pi32_t,
    table: tl.tensor,
    tokens: tl.int32,
    absorbed: tl.int32,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Cache each token's latent and rotated key, and make its `queries` [heads, latent + rope].

    The latent part is made for the first `absorbed` tokens. It is q times the key half of
    `expansion`, or a copy of q if there is no expansion.
    """
    block, step = tl.program_id(0), (tokens, slots, positions, table)
    k_first = (tokens * Q.heads + Q.rows - 1) // Q.rows
    v_first = k_first + (tokens + K.rows - 1) // K.rows
    absorb_first = v_first + (tokens + V.rows - 1) // V.rows
    if block < k_first:
        transfer(queries + V.width, q_rope, rope_token, rope_head, scale, step, block, Q)
    elif block < v_first:
        transfer(cache + V.width, keys, key_token, 0, scale, step, block - k_first, K)
    elif block < absorb_first:
        transfer(cache, latents, latent_token, 0, scale, step, block - v_first, V)
    else:
        ACROSS: tl.constexpr = (V.width + COLUMNS - 1) // COLUMNS
        tile = block - absorb_first
        column = tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        head = tile // ACROSS % Q.heads
        token = (tile // (ACROSS * Q.heads) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        source, mask = q + token * q_token + head * q_head, (token < absorbed) & (column < V.width)
        if expansion is None:
            result = tl.load(source + column, mask, 0.0)
        else:
            dim = tl.arange(0, PADDED_KEY)
            own = tl.load(source + dim[None, :], (token < absorbed) & (dim[None, :] < KEY), 0.0)
            at = (head * (KEY + VALUE) + dim[:, None]) * V.width + column
            weights = tl.load(expansion + at, (dim[:, None] < KEY) & (column < V.width), 0.0)
            product = dot(own, weights, tl.full((ROWS, COLUMNS), 0, tl.float32))
            result = narrow(product, queries.dtype.element_ty)
        tl.store(queries + (token * Q.heads + head) * Q.pitch + column, result, mask)


class LatentAttention(FlashAttention):
    """The backend of `mla`. A token's latent and rope key are cached side by side, and share
    the latent's scale."""

    spec: LatentSpec
    layout = "triton latent"

    def __init__(self, spec: LatentSpec) -> None:
        super().__init__(spec, 1, spec.latent_dim, spec.rope_dim)
        self.absorbs = bool(spec.key_dim)
        self._absorbed_tokens = min(_ABSORBED_TOKENS, 16 * device.current.gpu.units)
        self._pieces: list[Piece] = []

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"latent": (1, self._shape.page, self._shape.dim + self._shape.rope)}

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        spec, self._pieces = self.spec, []
        if self.prefills and self._may_expand(len(batch.slots)) and self._expanding_pays(batch):
            width = spec.heads * (spec.key_dim + spec.value_dim) + spec.latent_dim
            limit = piece_limit(width * getattr(torch, spec.dtype).itemsize)
            self._pieces = plan_pieces(self.prefills, limit)

    def _may_expand(self, tokens: int) -> bool:
        return self.absorbs and not self.spec.sparse and tokens > self._absorbed_tokens

    def _expanding_pays(self, batch: Batch) -> bool:
        """It does not for a short chunk after a long context, all of which it would expand."""
        spec, prefills = self.spec, batch.prefills or ()
        head_dims = spec.key_dim + spec.value_dim
        pairs = sum(tokens * (length - tokens / 2) for tokens, length in prefills)
        cached = sum(length - tokens for tokens, length in prefills)
        return pairs * (2 * spec.latent_dim - head_dims) > cached * spec.latent_dim * head_dims

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        q, q_rope, latents, rope_keys, selected, *rest = inputs
        expansion, table = rest[0] if self.absorbs else None, rest[-1]
        stored, scale = cache.tensors["latent"], cache.scales["latent"]
        keys = Keys((stored, stored), (scale, scale))
        new = tuple(map(unit_stride, (q, q_rope, rope_keys[:, None], latents[:, None])))
        out = q.new_empty(*q.shape[:2], self.spec.value_dim or self.spec.latent_dim)
        if self._may_expand(len(q)):
            batch.outside_graph(self._run_long_step, out, keys, new, expansion, table)
            return out
        queries = self._store(batch, keys, new, expansion, table, len(q))
        mixed = q.new_empty(*q.shape[:2], self.spec.latent_dim) if self.absorbs else out
        batch.outside_graph(self.attend, mixed, queries, keys, selected)
        if expansion is not None:
            self._apply_values(out, mixed, expansion)
        return out

    def _run_long_step(
        self,
        batch: Batch,
        out: Tensor,
        keys: Keys,
        new: tuple[Tensor, ...],
        expansion: Tensor,
        table: Tensor,
    ) -> None:
        absorbed = self.decode_tokens if self._pieces else len(out)
        queries = self._store(batch, keys, new, expansion, table, absorbed)
        if absorbed:
            mixed = out.new_empty(absorbed, self.spec.heads, self.spec.latent_dim)
            if self._pieces and self.decodes:
                self.decode(self.decodes, mixed, queries[:absorbed], keys, None)
            else:
                self.attend(batch, mixed, queries, keys, None)
            self._apply_values(out[:absorbed], mixed, expansion)
        q, q_rope = new[0][absorbed:], queries[absorbed:, :, self.spec.latent_dim :]

        def attend(piece: Piece, own: Tensor) -> Tensor:
            cached = gather(piece, batch.page_table, keys.caches[0], keys.scales[0], out.dtype)
            latents, rope_keys = cached[:, 0].tensor_split([self.spec.latent_dim], 1)
            both = (latents @ expansion.flatten(0, 1).T).unflatten(1, expansion.shape[:2])
            own_queries = (q[piece.tokens], q_rope[piece.tokens])
            return self.attend_expanded(piece, own, own_queries, both, rope_keys)

        attend_in_pieces(out[absorbed:], self._pieces, attend)

    def attend_expanded(
        self,
        piece: Piece,
        out: Tensor,
        queries: tuple[Tensor, Tensor],
        keys_values: Tensor,
        rope_keys: Tensor,
    ) -> Tensor:
        """Fill `out` from one piece's keys and values, which lie side by side for each head."""
        return expanded.attend(self.spec, piece, out, queries, keys_values, rope_keys)

    def _store(
        self,
        batch: Batch,
        keys: Keys,
        new: tuple[Tensor, ...],
        expansion: Tensor | None,
        table: Tensor,
        absorbed: int,
    ) -> Tensor:
        """Cache the step's tokens, and return their queries."""
        spec, (q, q_rope, rope_keys, latents), cache = self.spec, new, keys.caches[0]
        (tokens, heads, _), dim = q.shape, spec.latent_dim
        queries = q.new_empty(tokens, heads, dim + spec.rope_dim)
        shapes = {
            "Q": Transfer(q_rope, queries[..., dim:]).shape(spec.rope_dim, spec.interleaved),
            "K": Transfer(rope_keys, cache[..., dim:]).shape(spec.rope_dim, spec.interleaved),
            "V": Transfer(latents, cache[..., :dim]).shape(),
        }
        rows, columns = 32, 64
        blocks = sum(cdiv(tokens * shape.heads, shape.rows) for shape in shapes.values())
        launch(
            store_and_absorb,
            (blocks + cdiv(absorbed, rows) * heads * cdiv(dim, columns),),
            *(queries, cache.view(torch.uint8) if self._shape.format else cache),
            *(q, *q.stride()[:2], q_rope, *q_rope.stride()[:2]),
            *(rope_keys, rope_keys.stride(0), latents, latents.stride(0), expansion),
            *(float(keys.scales[0]), batch.slots, batch.positions, table, tokens, absorbed),
            KEY=spec.key_dim,
            VALUE=spec.value_dim,
            PADDED_KEY=ceil_pow2(spec.key_dim, 16),
            ROWS=rows,
            COLUMNS=columns,
            **shapes,
        )
        return queries

    def _apply_values(self, out: Tensor, mixed: Tensor, expansion: Tensor) -> None:
        """Turn each head's mixture of latents into its value."""
        values = expansion[:, self.spec.key_dim :]
        torch.bmm(mixed.transpose(0, 1), values.mT, out=out.transpose(0, 1))
