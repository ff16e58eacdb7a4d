"""aiter's MLA for decodes and draft checks. The rest stays with Triton."""

from typing import Any

import torch
import triton.language as tl
from aiter import get_mla_metadata_info_v1, get_mla_metadata_v1
from aiter.mla import mla_decode_fwd
from torch import Tensor

from core.attention import Batch, LatentSpec
from core_rocm.aiter import mla_mode
from core_triton import device
from core_triton.kernels import latent
from core_triton.kernels.attention import Keys
from core_triton.kernels.launch import kernel, launch

_MAX_SPLITS = 16
_PLAN = (
    *("work_meta_data", "work_indptr", "work_info_set"),
    *("reduce_indptr", "reduce_final_map", "reduce_partial_map"),
)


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


class LatentAttention(latent.LatentAttention):
    """The `mla` backend whose decodes run on aiter.

    aiter takes pages of one token, so before each step this lists the cache slot of every token of
    every decode. One token a request over a bf16 cache goes to its kernels with split keys. An fp8
    cache, drafts and other head counts go to its persistent ones, which follow a plan of the work.
    """

    def __init__(self, spec: LatentSpec) -> None:
        super().__init__(spec)
        self._table: Tensor | None = None
        self._cache_scales: dict[float, Tensor] = {}
        self._mode: str | None = None

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        decodes, self._mode = self.decodes, None
        if not decodes or (decodes.prefills is None and len(decodes.slots) > len(decodes.rows)):
            return
        table, count = decodes.page_table, len(decodes.rows)
        queries = len(decodes.slots) // count
        self._mode = mla_mode(self.spec, device.current.gpu.target, queries)
        if not self._mode:
            return
        if self._table is None or self._table.shape != table.shape:
            self._allocate(table)
        torch.cumsum(decodes.context_lens, 0, dtype=torch.int32, out=self._starts[1 : count + 1])
        arguments = (self._slots, self._starts, decodes.rows, table, table.stride(0))
        launch(list_slots, (count,), *arguments, PAGE=self.spec.cache.page_size, BLOCK=2048)
        if self._mode == "persistent":
            self._plan_work(decodes, queries)

    def _allocate(self, table: Tensor) -> None:
        self._table = table
        self._slots = table.new_zeros(table.numel() * self.spec.cache.page_size)
        self._starts, self._ones = table.new_zeros(len(table) + 1), table.new_ones(len(table))
        ramps = (torch.arange(n + 1, device=table.device) for n in (_MAX_SPLITS, len(table)))
        self._splits = torch.outer(*ramps).int()
        self._plans: dict[int, dict[str, Tensor]] = {}  # by the tokens of each request

    def _plan_work(self, batch: Batch, queries: int) -> None:
        count, heads, table = len(batch.rows), self.spec.heads, batch.page_table
        q_dtype, kv_dtype = (getattr(torch, x) for x in (self.spec.dtype, self.spec.cache.dtype))
        options = {"fast_mode": True, "max_split_per_batch": _MAX_SPLITS}
        if queries not in self._plans:
            kinds = get_mla_metadata_info_v1(
                len(table), queries, heads, q_dtype, kv_dtype, is_sparse=False, **options
            )
            buffers = (table.new_empty(shape, dtype=dtype) for shape, dtype in kinds)
            self._plans[queries] = dict(zip(_PLAN, buffers, strict=True))
        pointers, indptr, work, *reduction = self._plans[queries].values()
        get_mla_metadata_v1(
            *(batch.query_starts, self._starts[: count + 1], self._ones[:count], heads, 1, True),
            *(pointers, work, indptr, *reduction),  # not the order in which it gave their shapes
            kv_granularity=16,
            max_seqlen_qo=queries,
            uni_seqlen_qo=queries,
            dtype_q=q_dtype,
            dtype_kv=kv_dtype,
            **options,
        )

    def decode(
        self, batch: Batch, out: Tensor, q: Tensor, keys: Keys, selected: Tensor | None
    ) -> None:
        stored, scale, count = keys.caches[0], keys.scales[0], len(batch.rows)
        if not self._mode or stored.nbytes >= 1 << 32:  # aiter's 32-bit offsets would wrap
            return super().decode(batch, out, q, keys, selected)
        queries = len(q) // count
        options: dict[str, Any]
        if self._mode == "persistent":
            # Without a number of splits, aiter may switch to kernels that take no fp8 cache.
            options = self._plans[queries] | {"num_kv_splits": _MAX_SPLITS}
        else:
            splits = max(1, min(_MAX_SPLITS, device.current.gpu.units // count))
            # Otherwise aiter keeps this in an LRU cache, and may free one that a graph still reads.
            indptr = self._splits[splits, : count + 1]
            options = {"num_kv_splits": splits, "num_kv_splits_indptr": indptr}
        if stored.itemsize == 1:
            if scale not in self._cache_scales:
                self._cache_scales[scale] = q.new_full((1,), scale, dtype=torch.float32)
            options["kv_scale"] = self._cache_scales[scale]
        result = out.detach()  # with drafts and over 16 heads, aiter points it at other memory
        mla_decode_fwd(
            *(q, stored.view(-1, 1, 1, stored.shape[-1]), result, batch.query_starts),
            *(self._starts[: count + 1], self._slots, self._ones[:count], queries),
            sm_scale=self.spec.scale,  # aiter's default is wrong for MLA
            **options,
        )
        if result.data_ptr() != out.data_ptr():
            out.copy_(result)
        return None
