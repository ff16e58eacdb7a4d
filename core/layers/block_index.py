"""The layer that chooses blocks for block-sparse attention."""

from torch import Tensor

from core.attention import Batch, BlockIndexSpec, block_indexer
from core.errors import StartupError
from core.layers.caching import CachingLayer
from core.layers.layer import Context
from core.layers.rotary import Rotary


class BlockIndex(CachingLayer):
    """The indexer of block-sparse attention. It caches a small key for each token, and uses those
    to pick the blocks that each KV head of an `Attention` reads for a query.

    It has one query head for each KV head, and a rank has those of its own KV heads.
    """

    cache_shares = ()

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        blocks: tuple[int, int],
        *,
        rotary: Rotary,
        local_blocks: int = 1,
    ) -> None:
        """`blocks` is the size of a block and the number to pick, as the `Attention` is given them.
        The latest `local_blocks` are always picked."""
        super().__init__()
        if min(blocks) < 1 or not 0 <= local_blocks <= blocks[1]:
            raise StartupError(
                f"The config asks for {blocks[1]} blocks of {blocks[0]} tokens, of which "
                f"{local_blocks} are the latest, and that cannot be done."
            )
        self.kv_heads, self.head_dim, self.rotary = kv_heads, head_dim, rotary
        self.blocks, self.local_blocks = blocks, local_blocks

    def plan(self, context: Context, name: str) -> None:
        heads, width = context.split_heads(self.kv_heads, self.kv_heads)[1].width, self.head_dim
        self.rope = self.rotary.site(context, heads, 1, width)
        cache = self.plan_cache(context, name, ("key", 1, width))
        spec = BlockIndexSpec(context.dtype, heads, width, *self.blocks, self.local_blocks, cache)
        self.site = context.site(block_indexer, spec)

    def forward(self, q: Tensor, k: Tensor, batch: Batch) -> Tensor:
        """Takes q [tokens, heads, head_dim] and k [tokens, 1, head_dim], before their rope."""
        q, k = self.rope.run(q, k, batch.positions, self.rotary.table, self.rotary.interleaved)
        return self.site.run(batch, self.cache, q, k[:, 0])
