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

get_mla_metadata_info_v1 = get_mla_metadata_v1 = None

def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16, isBpreshuffled=False):
    (m, k), n = XQ.shape, len(WQ)
    assert XQ.dtype == WQ.dtype == fp8() and dtype in (torch.bfloat16, torch.float16)
    assert XQ.is_contiguous() and WQ.is_contiguous() and k % 128 == 0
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
    gains = each.new_zeros(each.shape[:2]).scatter_add(1, topk_ids.long(), topk_weight)
    return (each * gains[..., None]).sum(1).to(narrow)
""",
    "mla": """
import torch
from aiter import fp8, get_gfx

# The decode kernels of hsa/*/mla/mla_asm.csv outside persistent mode, by the type of both the
# queries and the cache. Each is a head count and a query length, where 0 is any length.
SHARED = {
    "bf16": {(8, 1), (16, 1), (16, 4), (16, 8), (32, 0), (64, 0), (128, 0)},
    "fp8": {(8, 1), (16, 1), (16, 2), (16, 4), (128, 0)},
}
KERNELS = {"gfx942": SHARED, "gfx950": SHARED | {"bf16": SHARED["bf16"] | {(8, 2), (64, 1)}}}

def find_kernel(q, kv):
    kind = {torch.bfloat16: "bf16", fp8(): "fp8"}.get(q.dtype) if q.dtype == kv.dtype else None
    length = 0 if q.shape[1] == 128 or (q.shape[1], kind) == (32, "bf16") else 1
    if (q.shape[1], length) not in KERNELS[get_gfx()].get(kind, ()):
        raise RuntimeError("cannot get heuristic kernel")

def mla_decode_fwd(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens,
                   max_seqlen_q, page_size=1, nhead_kv=1, sm_scale=None, logit_cap=0.0,
                   num_kv_splits=None, num_kv_splits_indptr=None, q_scale=None, kv_scale=None):
    assert num_kv_splits_indptr is None or num_kv_splits_indptr.shape == qo_indptr.shape
    assert kv_buffer.shape[1:] == (1, 1, 576) and (q.shape[2], o.shape[2]) == (576, 512)
    assert q.is_contiguous() and max_seqlen_q == 1
    find_kernel(q, kv_buffer)
    assert {t.dtype for t in (qo_indptr, kv_indptr, kv_indices, kv_last_page_lens)} == {torch.int32}
    assert len(qo_indptr) == len(kv_indptr) == len(kv_last_page_lens) + 1
    sm_scale = sm_scale or q.shape[2] ** -0.5
    at = torch.arange(len(kv_indices))
    kv = kv_buffer[kv_indices * (at < kv_indptr[-1]), 0, 0].float()  # the rest is never read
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
