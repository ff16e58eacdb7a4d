"""A double of FlashInfer 0.6.18's paged prefill in plain torch, with its signatures and checks. It
also refuses what would make the real one wait for the device."""

from itertools import pairwise

import torch


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD"):
        assert float_workspace_buffer.dtype == torch.uint8
        assert kv_layout in ("NHD", "HND")
        self._layout = kv_layout

    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        causal=False,
        sm_scale=None,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type=torch.float16,
        kv_data_type=None,
        disable_split_kv=False,
    ):
        indices = (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        assert {each.dtype for each in indices} == {torch.int32}
        assert len(qo_indptr) == len(paged_kv_indptr) == len(paged_kv_last_page_len) + 1
        assert paged_kv_indptr[-1] == len(paged_kv_indices)
        assert all(1 <= length <= page_size for length in paged_kv_last_page_len)
        assert head_dim_qk in (64, 128, 256)
        assert num_qo_heads % num_kv_heads == 0
        assert q_data_type in (torch.float16, torch.bfloat16)
        assert (kv_data_type or q_data_type) in (q_data_type, torch.float8_e4m3fn)
        assert causal
        assert disable_split_kv, "split keys need a workspace of hundreds of megabytes"
        pages = paged_kv_indices.split(paged_kv_indptr.diff().tolist())
        lengths = (paged_kv_indptr.diff() - 1) * page_size + paged_kv_last_page_len
        self._requests = list(zip(pairwise(qo_indptr.tolist()), pages, lengths, strict=True))
        self._q = ((int(qo_indptr[-1]), num_qo_heads, head_dim_qk), q_data_type)
        self._kv = ((num_kv_heads, page_size, head_dim_qk), kv_data_type or q_data_type)
        self._scale = sm_scale or head_dim_qk**-0.5
        self._window_left, self._cap = window_left, logits_soft_cap

    def run(self, q, paged_kv_cache, *, k_scale=None, v_scale=None, out=None):
        if not isinstance(paged_kv_cache, tuple):
            raise KeyError("Unrecognized paged_kv_cache type")
        caches = [x if self._layout == "HND" else x.transpose(1, 2) for x in paged_kv_cache]
        assert (q.shape, q.dtype) == (out.shape, out.dtype) == self._q
        assert all((x.shape[1:], x.dtype) == self._kv for x in caches)
        assert q.stride(2) == 1
        for (start, stop), pages, length in self._requests:
            k, v = (x.float()[pages].transpose(1, 2).flatten(0, 1)[:length] for x in caches)
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), k)
            scores *= self._scale * (k_scale or 1)
            scores = (scores / self._cap).tanh() * self._cap if self._cap else scores
            age = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
            hidden = (age < 0) | ((age > self._window_left) & (self._window_left >= 0))
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[start:stop] = torch.einsum("hqk,khd->qhd", weights, v) * (v_scale or 1)
        return out
