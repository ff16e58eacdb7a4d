"""A stand-in for aiter in plain torch, with the signatures and layouts that aiter documents."""

SOURCES = {
    "__init__": """
import enum, torch

class ActivationType(enum.Enum):
    No, Silu, Gelu = -1, 0, 1

class QuantType(enum.Enum):
    No, per_Tensor, per_Token, per_1x32, per_1x128, per_128x128 = range(6)

def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16, isBpreshuffled=False):
    (m, k), n = XQ.shape, len(WQ)
    assert XQ.dtype == WQ.dtype and XQ.dtype.itemsize == 1 and XQ.is_floating_point()
    assert x_scale.shape == (m, k // 128) and w_scale.shape == (-(-n // 128), k // 128)
    x = XQ.float() * x_scale.repeat_interleave(128, 1)
    w = WQ.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n]
    return (x @ w.T).to(dtype)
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
    return raw(x).flatten(-2)[..., order(x, layout)].view(x.shape).view(x.dtype)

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
from aiter import ActivationType, QuantType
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
    assert topk_weight.dtype == torch.float32 and topk_ids.dtype == torch.int32
    x, narrow = rounded(hidden_states, quant_type, w1.dtype), hidden_states.dtype
    both = torch.einsum("td,eid->tei", x, weights(w1, w1_scale, quant_type))
    gate, up = both.to(narrow).float().chunk(2, -1)
    inner = rounded((torch.nn.functional.silu(gate) * up).to(narrow), quant_type, w1.dtype)
    each = torch.einsum("tei,edi->ted", inner, weights(w2, w2_scale, quant_type))
    gains = each.new_zeros(each.shape[:2]).scatter_add(1, topk_ids.long(), topk_weight)
    return (each * gains[..., None]).sum(1).to(narrow)
""",
    "mla": """
import torch

def mla_decode_fwd(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens,
                   max_seqlen_q, page_size=1, nhead_kv=1, sm_scale=None, logit_cap=0.0,
                   num_kv_splits=None, num_kv_splits_indptr=None, q_scale=None, kv_scale=None):
    assert num_kv_splits_indptr is None or num_kv_splits_indptr.shape == qo_indptr.shape
    assert kv_buffer.shape[1:] == (1, 1, q.shape[2]) and q.shape[1] >= 16 and max_seqlen_q == 1
    assert {t.dtype for t in (qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)} == {torch.int32}
    assert len(qo_indptr) == len(kv_indptr) == len(kv_last_page_lens) + 1
    sm_scale = sm_scale or q.shape[2] ** -0.5
    kv = kv_buffer[kv_indices, 0, 0].float() * (1 if kv_scale is None else kv_scale)
    at = torch.arange(len(kv))
    own = (at >= kv_indptr[:-1, None]) & (at < kv_indptr[1:, None])
    scores = (q.float() @ kv.T * sm_scale).masked_fill(~own[:, None], -torch.inf)
    o.copy_(scores.softmax(-1) @ kv[:, : o.shape[2]])
""",
}


def install(site, old="", new=""):
    """With `old` replaced by `new`, to make a faulty release."""
    assert any(old in source for source in SOURCES.values())
    for name, source in SOURCES.items():
        path = site / "aiter" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source.replace(old, new))
