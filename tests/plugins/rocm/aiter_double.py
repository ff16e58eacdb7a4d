"""A double of aiter in plain torch. It has aiter's signatures and layouts, and refuses whatever
aiter's kernel tables lack. The facts are those of aiter's commit e4048607a5."""

SOURCES = {
    "__init__": """
import enum, torch
from core_triton import device

def get_gfx():
    return device.current.gpu.target

def fp8():
    return torch.float8_e4m3fnuz if get_gfx() == "gfx942" else torch.float8_e4m3fn

class ActivationType(enum.Enum):
    No, Silu, Gelu = -1, 0, 1

class QuantType(enum.Enum):
    No, per_Tensor, per_Token, per_1x32, per_1x128, per_128x128 = range(6)

def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16, isBpreshuffled=False):
    (m, k), n = XQ.shape, len(WQ)
    assert XQ.dtype == WQ.dtype == fp8() and dtype in (torch.bfloat16, torch.float16)
    assert XQ.is_contiguous() and WQ.is_contiguous() and k % 128 == 0
    assert x_scale.shape == (m, k // 128) and w_scale.shape == (-(-n // 128), k // 128)
    x = XQ.float() * x_scale.repeat_interleave(128, 1)
    w = WQ.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n]
    return (x @ w.T).to(dtype)

def gemm_a8w8_blockscale_bpreshuffle(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16, out=None):
    from aiter.ops.shuffle import unshuffle
    by_columns = x_scale.as_strided(x_scale.shape, (1, len(x_scale)))  # whatever its own strides
    return gemm_a8w8_blockscale(XQ, unshuffle(WQ), by_columns, w_scale, dtype)

from aiter.ops.attention import get_mla_metadata_info_v1, get_mla_metadata_v1
from aiter.ops.mha import flash_attn_varlen_func
""",
    "ops/__init__": "",
    "ops/shuffle": """
import torch

def order(x, layout=(16, 16)):
    lane = 16 // x.element_size()
    at = torch.arange(x.shape[-2] * x.shape[-1])
    tiles = at.view(-1, layout[0], x.shape[-1] // (2 * layout[1]), 2 * layout[1] // lane, lane)
    return tiles.permute(0, 2, 3, 1, 4).flatten()

def raw(x):
    return x.view(torch.uint8) if x.element_size() == 1 else x

def shuffle_weight(x, layout=(16, 16), use_int4=False):
    assert x.shape[-2] % layout[0] == 0 and x.shape[-1] % (2 * layout[1]) == 0
    out = raw(x).flatten(-2)[..., order(x, layout)].view(x.shape).view(x.dtype)
    out.is_shuffled = True
    return out

def unshuffle(x):
    return raw(x).flatten(-2)[..., order(x).argsort()].view(x.shape).view(x.dtype)
""",
    "utility/__init__": "",
    "utility/fp4_utils": """
import torch

def e8m0_shuffle(scale):
    padded = torch.nn.functional.pad(scale, (0, -scale.shape[1] % 8, 0, -len(scale) % 256))
    tiles = padded.view(-1, 2, 16, padded.shape[1] // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(padded.shape)

def unshuffle(scale):
    tiles = scale.view(-1, scale.shape[1] // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(scale.shape)
""",
    "fused_moe": """
import torch
from aiter import ActivationType, QuantType, fp8, get_gfx
from aiter.ops.shuffle import unshuffle
from aiter.utility import fp4_utils

def fp4(codes):
    size, exponent = codes & 7, (codes & 6) >> 1
    value = torch.where(size < 2, size / 2, (1 + (size & 1) / 2) * (exponent - 1.0).exp2())
    return value * (1 - (codes >> 3) * 2)

def weights(w, scale, kind):
    w = unshuffle(w)
    if kind is QuantType.per_1x32:
        data = w.view(torch.uint8).int()
        w = fp4(torch.stack([data & 15, data >> 4], -1).flatten(-2))
        scale = fp4_utils.unshuffle(scale)[: len(w) * w.shape[1], : w.shape[2] // 32]
        return w * (scale - 127.0).exp2().repeat_interleave(32, 1).view(w.shape)
    if kind is QuantType.per_1x128:
        return w.float() * scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
    return w.float()

def rounded(x, kind, dtype):
    if kind is QuantType.No:
        return x.float()
    groups = x.float().unflatten(-1, (-1, 32 if kind is QuantType.per_1x32 else 128))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    if kind is QuantType.per_1x128:
        scales = peaks / torch.finfo(dtype).max
        return ((groups / scales).to(dtype).float() * scales).flatten(-2)
    scales = ((peaks * 8 / 7).log2().floor() - 2).exp2()
    values = (groups / scales).clamp(-6, 6)
    steps = (values.abs().clamp(min=1).log2().floor() - 1).exp2()
    return ((values / steps).round() * steps * scales).flatten(-2)

def fused_moe(hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None,
              activation=ActivationType.Gelu, quant_type=QuantType.No, doweight_stage1=False,
              w1_scale=None, w2_scale=None, a1_scale=None, a2_scale=None):
    assert activation is ActivationType.Silu and w1.dim() == w2.dim() == 3
    assert hidden_states.dtype in (torch.bfloat16, torch.float16) and w1.is_shuffled
    stored = {QuantType.No: hidden_states.dtype, QuantType.per_1x128: fp8()}
    if get_gfx() == "gfx950":
        stored[QuantType.per_1x32] = torch.float4_e2m1fn_x2
    assert w1.dtype == w2.dtype == stored.get(quant_type), "Unsupported data type combination"
    assert topk_weight.dtype == torch.float32 and topk_ids.dtype == torch.int32
    x, narrow = rounded(hidden_states, quant_type, w1.dtype), hidden_states.dtype
    both = torch.einsum("td,eid->tei", x, weights(w1, w1_scale, quant_type))
    gate, up = both.to(narrow).float().chunk(2, -1)
    inner = rounded((torch.nn.functional.silu(gate) * up).to(narrow), quant_type, w1.dtype)
    each = torch.einsum("tei,edi->ted", inner, weights(w2, w2_scale, quant_type))
    # The scatter refuses an id that is no expert's. Reading ids in Python would break a capture.
    known = len(w1) if expert_mask is None else len(expert_mask)
    gains = each.new_zeros(len(x), known).scatter_add(1, topk_ids.long(), topk_weight)
    if expert_mask is not None:  # the experts that it marks are the local ones, in order
        if quant_type is QuantType.per_1x32:
            raise NotImplementedError("MXFP4 a4w4 FlyDSL port does not support expert-parallel yet")
        assert expert_mask.dtype == torch.int32
        local = (expert_mask.cumsum(0) - 1).clamp(min=0)
        gains = each.new_zeros(each.shape[:2]).index_add(1, local, gains * expert_mask)
    return (each * gains[..., None]).sum(1).to(narrow)
""",
    "ops/attention": """
import torch
from aiter import fp8, get_gfx

CU, PLANS = 4, {}  # what each set of buffers was last planned for, by its first one's address

def get_mla_metadata_info_v1(batch_size, max_seqlen_qo, num_head_qo, q_dtype, kv_dtype, is_sparse,
                             fast_mode=True, num_kv_splits=32, intra_batch_mode=False,
                             max_split_per_batch=-1):
    assert num_head_qo % 8 == 0 and fast_mode and not is_sparse
    each = 1 if num_head_qo == 16 else max_seqlen_qo * num_head_qo // 16
    tiles, int32 = batch_size * each, torch.int32
    return ((2, torch.uint64), (CU + 1, int32), ((tiles + (CU - 1) * each, 8), int32),
            (tiles + 1, int32), ((tiles, 2), int32), (tiles + CU, int32))

def get_mla_metadata_v1(seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens,
                        num_heads_per_head_k, num_heads_k, is_causal, work_metadata_ptrs,
                        work_info_set, work_indptr, reduce_indptr, reduce_final_map,
                        reduce_partial_map, page_size=1, kv_granularity=16, max_seqlen_qo=-1,
                        uni_seqlen_qo=-1, fast_mode=True, topk=-1, max_split_per_batch=-1,
                        dtype_q=None, dtype_kv=None):
    count, heads = len(kv_last_page_lens), num_heads_per_head_k * num_heads_k
    assert len(seqlens_qo_indptr) == len(seqlens_kv_indptr) == count + 1 <= len(reduce_indptr)
    assert work_metadata_ptrs.dtype == torch.uint64 and work_indptr.shape == (CU + 1,)
    assert work_info_set.shape[1:] == (8,) and reduce_final_map.shape[1:] == (2,)
    assert is_causal and page_size == 1 and uni_seqlen_qo == max_seqlen_qo > 0
    if heads % 16 and (get_gfx(), dtype_kv) != ("gfx950", torch.bfloat16):
        raise RuntimeError("only supports #heads in [16, 64, 128]")
    PLANS[work_metadata_ptrs.data_ptr()] = (heads, max_seqlen_qo, dtype_q, dtype_kv)
    # The kernels take each request's keys from the plan, so a stale one gives wrong results.
    work_info_set[:count, 4:6] = seqlens_kv_indptr.unfold(0, 2, 1)
""",
    "ops/mha": """
import torch

def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
                           min_seqlen_q=0, dropout_p=0.0, softmax_scale=None, logits_soft_cap=0.0,
                           causal=False, window_size=(-1, -1, 0), return_lse=False, out=None):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    assert q.shape[2] == k.shape[2] <= 256 and v.shape[2] <= 256 and q.shape[1] % k.shape[1] == 0
    assert k.shape[:2] == v.shape[:2] and all(x.stride(2) == 1 for x in (q, k, v))
    for starts, x, most in ((cu_seqlens_q, q, max_seqlen_q), (cu_seqlens_k, k, max_seqlen_k)):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and type(most) is int
        assert starts[0] == 0 and starts[-1] == len(x) and starts.diff().max() <= most
    assert out.shape == (*q.shape[:2], v.shape[2]) and out.dtype == q.dtype
    lse = torch.empty(q.shape[1], len(q))
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    for i in range(len(cu_seqlens_q) - 1):
        own, keys = (slice(*starts[i : i + 2].tolist()) for starts in (cu_seqlens_q, cu_seqlens_k))
        scores = torch.einsum("qhd,khd->hqk", q[own].float(), k[keys])
        scores *= softmax_scale or q.shape[2] ** -0.5
        if causal:
            ones = torch.ones(scores.shape[1:], dtype=torch.bool)
            scores.masked_fill_(~ones.tril(ones.shape[1] - len(ones)), -torch.inf)
        out[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys])
        lse[:, own] = scores.logsumexp(-1)
    return (out, lse) if return_lse else out
""",
    "mla": """
import torch
from aiter import fp8, get_gfx
from aiter.ops.attention import PLANS

# The decode kernels of hsa/*/mla/mla_asm.csv for bf16 queries. Each is the cache's type, whether
# it is persistent, a head count and a query length, where 0 is any length.
SPLIT = [(8, 1), (16, 1), (16, 4), (16, 8), (32, 0), (64, 0), (128, 0)]
SHARED = {("bf16", 0, *each) for each in SPLIT} | {("bf16", 1, 16, 4), ("fp8", 1, 16, 4)}
KERNELS = {
    "gfx942": SHARED | {("bf16", 1, 8, 2)},
    "gfx950": SHARED | {("bf16", *k) for k in [(0, 8, 2), (0, 64, 1), (1, 32, 4), (1, 64, 1)]},
}

def find_kernel(q, kv, persistent, length):
    '''Returns whether the heads are folded into requests of 16.'''
    kind = q.dtype == torch.bfloat16 and {torch.bfloat16: "bf16", fp8(): "fp8"}.get(kv.dtype)
    heads, wide = q.shape[1], persistent and (get_gfx(), kind) == ("gfx950", "bf16")
    folded = persistent and not wide and heads in range(32, 129, 16)
    heads = 16 if folded else heads
    if wide and (heads * length >= 64 or heads >= 16):
        many = heads != 48 and (heads * length >= 128 or heads > 64)
        heads, length = (32, 4) if many else (64, 1)
    elif heads == 16 and persistent:
        length = max(length, 4)
    elif heads == 16 and length > 1:
        length = 4 if length <= 4 else 8
    elif heads in (32, 128) or (heads == 64 and length > 1):
        length = 0
    if (kind, persistent, heads, length) not in KERNELS[get_gfx()]:
        raise RuntimeError("cannot get heuristic kernel")
    return folded

def mla_decode_fwd(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens,
                   max_seqlen_q, page_size=1, nhead_kv=1, sm_scale=None, logit_cap=0.0,
                   num_kv_splits=None, num_kv_splits_indptr=None, work_meta_data=None,
                   work_indptr=None, work_info_set=None, reduce_indptr=None, reduce_final_map=None,
                   reduce_partial_map=None, q_scale=None, kv_scale=None):
    count = len(kv_last_page_lens)
    assert num_kv_splits_indptr is None or num_kv_splits_indptr.shape == qo_indptr.shape
    assert kv_buffer.shape[1:] == (1, 1, 576) and (q.shape[2], o.shape[2]) == (576, 512)
    assert q.is_contiguous() and o.is_contiguous() and len(q) == count * max_seqlen_q
    # Left to choose the splits, aiter may ignore the plan.
    persistent = work_meta_data is not None and num_kv_splits is not None
    folded = find_kernel(q, kv_buffer, persistent, max_seqlen_q)
    assert {t.dtype for t in (qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)} == {torch.int32}
    assert len(qo_indptr) == len(kv_indptr) == count + 1
    starts, ends = kv_indptr[:-1], kv_indptr[1:]
    if persistent:
        planned = PLANS[work_meta_data.data_ptr()]
        assert planned == (q.shape[1], max_seqlen_q, q.dtype, kv_buffer.dtype)
        assert (work_indptr.dim(), reduce_final_map.dim(), reduce_partial_map.dim()) == (1, 2, 1)
        starts, ends = work_info_set[:count, 4], work_info_set[:count, 5]
    sm_scale = sm_scale or q.shape[2] ** -0.5
    at = torch.arange(len(kv_indices))
    raw = kv_buffer.view(torch.uint8)[kv_indices * (at < kv_indptr[-1]), 0, 0]  # the rest is unread
    kv = raw.view(kv_buffer.dtype).float()
    if kv_buffer.dtype == fp8():
        assert kv_scale.shape == (1,) and kv_scale.dtype == torch.float32
        kv = kv * kv_scale
    ends = (ends[:, None] + torch.arange(1 - max_seqlen_q, 1)).flatten()
    own = (at >= starts.repeat_interleave(max_seqlen_q)[:, None]) & (at < ends[:, None])
    scores = (q.float() @ kv.T * sm_scale).masked_fill(~own[:, None], -torch.inf)
    result = (scores.softmax(-1) @ kv[:, : o.shape[2]]).to(o.dtype)
    o.set_(result) if folded and max_seqlen_q > 1 else o.copy_(result)
""",
}


def install(site, old="", new=""):
    """With `old` replaced by `new`, to make a faulty release."""
    assert any(old in source for source in SOURCES.values())
    for name, source in SOURCES.items():
        path = site / "aiter" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source.replace(old, new))
