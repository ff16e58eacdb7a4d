"""aiter's flash attention for prefills, over pieces that are copied out of the cache. Decodes stay
with Triton."""

import torch
from aiter import flash_attn_varlen_func
from torch import Tensor

from core.attention import Batch
from core_triton.kernels import attention, latent
from core_triton.kernels.attention import Keys
from core_triton.kernels.pieces import Piece, attend_in_pieces, gather, piece_limit, plan_pieces


def _attend(piece: Piece, out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Fill `out`, and return its log-sum-exp. aiter aligns its causal mask with the last key."""
    result, log_sums = flash_attn_varlen_func(
        *(q, k, v, piece.query_starts, piece.key_starts, piece.most_queries, piece.most_keys),
        softmax_scale=scale,
        causal=piece.causal,
        return_lse=True,
        out=out,
    )
    if result.data_ptr() != out.data_ptr():
        out.copy_(result)
    return log_sums


class PagedAttention(attention.PagedAttention):
    """The `attention` backend whose prefills run on aiter."""

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        limit = piece_limit(4 * self.spec.kv_heads * self.spec.head_dim)
        self._pieces = plan_pieces(self.prefills, limit) if self.prefills else []

    def prefill(
        self, batch: Batch, out: Tensor, q: Tensor, keys: Keys, selected: Tensor | None
    ) -> None:
        def attend(piece: Piece, own: Tensor) -> Tensor:
            k, v = (
                gather(piece, batch.page_table, cache, scale, q.dtype)
                for cache, scale in zip(keys.caches, keys.scales, strict=True)
            )
            return _attend(piece, own, q[piece.tokens], k, v, self.spec.scale)

        attend_in_pieces(out, self._pieces, attend)


class LatentAttention(latent.LatentAttention):
    """The `mla` backend whose expanded prefills run on aiter."""

    def attend_expanded(
        self,
        piece: Piece,
        out: Tensor,
        queries: tuple[Tensor, Tensor],
        keys_values: Tensor,
        rope_keys: Tensor,
    ) -> Tensor:
        keys, values = keys_values.tensor_split([self.spec.key_dim], 2)
        keys = torch.cat([keys, rope_keys[:, None].expand(-1, self.spec.heads, -1)], 2)
        return _attend(piece, out, torch.cat(queries, 2), keys, values, self.spec.scale)
