"""FlashInfer's paged attention for prefills, which reads Triton's cache as its "HND" layout.

Decodes stay with Triton. FlashInfer plans from lengths on the host, and while steps overlap, only
the device knows a decode's length.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from core.attention import AttentionSpec, Batch
from core_triton.kernels import attention
from core_triton.kernels.attention import Keys

_WORKSPACE_BYTES = 16 << 20  # It holds the results of split keys, which are turned off.


@dataclass
class _Planner:
    """One of FlashInfer's wrappers. It uploads each plan from the same pinned buffer, so it may not
    plan again until that copy has run."""

    wrapper: Any
    uploaded: torch.cuda.Event | None = None


class PagedAttention(attention.PagedAttention):
    """The `attention` backend whose prefills run on FlashInfer."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        self._planners: list[_Planner] = []

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        if not (self.prefills and batch.prefills):
            return
        spec, page, table = self.spec, self.spec.cache.page_size, batch.page_table
        counts, lengths = zip(*batch.prefills, strict=True)
        pages = [-(-length // page) for length in lengths]
        rows = table[self.prefills.rows, : max(pages)]
        last_pages = [(length - 1) % page + 1 for length in lengths]
        query_starts, page_starts, last_page_lens = (
            torch.tensor(each, dtype=torch.int32)
            for each in ([0, *accumulate(counts)], [0, *accumulate(pages)], last_pages)
        )
        planner = self._idle_planner(table.device)
        planner.wrapper.plan(
            *(query_starts, page_starts),
            torch.cat([row[:count] for row, count in zip(rows, pages, strict=True)]),
            *(last_page_lens, spec.heads, spec.kv_heads, spec.head_dim, page),
            causal=True,
            sm_scale=spec.scale,
            window_left=(spec.cache.window or 0) - 1,
            logits_soft_cap=float(spec.soft_cap),
            q_data_type=getattr(torch, spec.dtype),
            kv_data_type=getattr(torch, spec.cache.dtype),
            disable_split_kv=True,
        )
        if table.is_cuda:
            planner.uploaded = torch.cuda.current_stream().record_event()
        self._wrapper = planner.wrapper

    def _idle_planner(self, device: torch.device) -> _Planner:
        """There are never more of them than steps in flight."""
        for planner in self._planners:
            if not planner.uploaded or planner.uploaded.query():
                return planner
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._planners.append(_Planner(BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")))
        return self._planners[-1]

    def prefill(
        self, batch: Batch, out: Tensor, q: Tensor, keys: Keys, selected: Tensor | None
    ) -> None:
        k_scale, v_scale = (None if scale == 1 else scale for scale in keys.scales)
        self._wrapper.run(q, keys.caches, k_scale=k_scale, v_scale=v_scale, out=out)
