from torch import Tensor

from core.attention import AdvanceSpec, AttentionBackend, AttentionSpec, Batch, Cache
from core_cpu.abi import ELEMENTS
from core_cpu.launch import by_head, empty, launch
from core_cpu.library import native


def requests_of(batch: Batch) -> tuple[Tensor | int, ...]:
    """The arguments by which attention kernels find each request's tokens and pages."""
    table, rows = batch.page_table, batch.rows
    return table, table.stride(0), rows, batch.query_starts, batch.context_lens, rows.numel()


def advance(
    batch: Batch, tokens: Tensor, computed: Tensor, last_position: int, spec: AdvanceSpec
) -> None:
    launch(
        "advance",
        *(batch.token_ids, batch.positions, batch.slots, *requests_of(batch), spec.page_size),
        *(tokens, tokens.stride(0), computed, computed.numel() - 1, last_position),
    )


class PagedAttention(AttentionBackend):
    spec: AttentionSpec

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        """Keys have tokens along the vector lanes, so a score needs no sum across lanes."""
        heads, width, lanes = self.spec.kv_heads, self.spec.head_dim, native().LANES
        size = self.spec.cache.page_size
        return {
            "k": (heads, size // lanes, width, lanes),
            "v": (heads, size, -(-width // lanes) * lanes),
        }

    def __call__(self, batch: Batch, cache: Cache, *inputs: Tensor) -> Tensor:
        spec, tokens = self.spec, batch.slots.numel()
        q = by_head(inputs[0], (tokens, spec.heads, spec.head_dim))
        k, v = (by_head(x, (tokens, spec.kv_heads, spec.head_dim)) for x in inputs[1:])
        stored = (cache.tensors["k"], cache.tensors["v"], ELEMENTS[spec.cache.dtype])
        layout = (spec.kv_heads, spec.head_dim, spec.cache.page_size)
        scales = (cache.scales["k"], cache.scales["v"])
        new = (k, k.stride(0), v, v.stride(0), batch.slots, tokens)
        launch("write_cache", *stored, *new, *layout, *scales)

        out = empty(q.shape)
        launch(
            "attention",
            *(out, q, q.stride(0), *stored, *requests_of(batch)),
            *(spec.heads, *layout, spec.cache.window or 0, spec.scale, *scales),
        )
        return out
