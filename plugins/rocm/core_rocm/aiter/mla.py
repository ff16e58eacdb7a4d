"""aiter's MLA for steps in which every request decodes one token. The rest stays with Triton."""

import torch
import triton.language as tl
from aiter.mla import mla_decode_fwd
from torch import Tensor

from core.attention import Batch, LatentSpec
from core_triton import device
from core_triton.kernels import attention
from core_triton.kernels.launch import kernel, launch

_MAX_SPLITS = 16


@kernel
def list_slots(
    slots: tl.pi32_t,
    starts: tl.pi32_t,
    rows: tl.pi32_t,
    page_table: tl.pi32_t,
    table_width: tl.int32,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first = tl.load(starts + request)
    length = tl.load(starts + request + 1) - first
    pages = page_table + tl.load(rows + request).to(tl.int64) * table_width
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        page = tl.load(pages + at // PAGE, at < length, 0)
        tl.store(slots + first + at, page * PAGE + at % PAGE, at < length)


class LatentAttention(attention.LatentAttention):
    """The `mla` backend on aiter. aiter takes pages of one token, so before each decode step this
    lists the cache slot of every token of every request."""

    def __init__(self, spec: LatentSpec) -> None:
        super().__init__(spec)
        self._table: Tensor | None = None

    def prepare(self, batch: Batch) -> None:
        table, count, page = batch.page_table, len(batch.rows), self.spec.cache.page_size
        if self._table is None or self._table.shape != table.shape:
            self._table = table
            self._slots = table.new_zeros(table.numel() * page)
            self._starts, self._ones = table.new_zeros(len(table) + 1), table.new_ones(len(table))
            ramps = (torch.arange(n + 1, device=table.device) for n in (_MAX_SPLITS, len(table)))
            self._splits = torch.outer(*ramps).int()
        if len(batch.slots) == count:
            torch.cumsum(batch.context_lens, 0, dtype=torch.int32, out=self._starts[1 : count + 1])
            arguments = (self._slots, self._starts, batch.rows, table, table.stride(0))
            launch(list_slots, (count,), *arguments, PAGE=page, BLOCK=2048)

    def read(
        self,
        batch: Batch,
        q: Tensor,
        q_rope: Tensor,
        stored: Tensor,
        scale: float,
        selected: Tensor | None,
    ) -> Tensor:
        count = len(batch.rows)
        if len(q) != count or stored.nbytes >= 1 << 32:  # aiter's 32-bit offsets would wrap
            return super().read(batch, q, q_rope, stored, scale, selected)
        splits = max(1, min(_MAX_SPLITS, device.current.gpu.units // count))
        out = q.new_empty(q.shape)
        mla_decode_fwd(
            *(torch.cat([q, q_rope], dim=-1), stored.view(-1, 1, 1, stored.shape[-1]), out),
            *(batch.query_starts, self._starts[: count + 1], self._slots, self._ones[:count], 1),
            sm_scale=self.spec.scale,  # aiter's default is wrong for MLA
            num_kv_splits=splits,
            # Otherwise aiter keeps this in an LRU cache, and may free one that a graph still reads.
            num_kv_splits_indptr=self._splits[splits, : count + 1],
        )
        return out
