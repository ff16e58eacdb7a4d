"""Specs with awkward sizes for every Triton kernel, each with the target that it is for."""

from msgspec.structs import replace

from core import ops
from core.attention import (
    AdvanceSpec,
    AttentionSpec,
    BlockIndexSpec,
    CacheSpec,
    ConvSpec,
    DeltaRuleSpec,
    GatedNormSpec,
    IndexSpec,
    LatentSpec,
    ScanSpec,
    advance,
    attention,
    block_indexer,
    causal_conv,
    gated_delta_rule,
    gated_rms_norm,
    indexer,
    mla,
    ssm_scan,
)
from core.weights import Activations, Packing
from tests.plugins.triton_kernels.packing_cases import NEWER_PACKINGS
from tests.support import step_ops

BF16, F16, F32 = "bfloat16", "float16", "float32"
FN, FNUZ = "e4m3fn", "e4m3fnuz"
MX = Packing("e2m1", "e8m0", (1, 32))
MX4, MX8 = (Activations(element, 32, "e8m0") for element in ("e2m1", FN))


def fp8(element, block=(1, 0), scale="dynamic"):
    return Packing(element, F32, block, Activations(element, block[1], scale))


PACKINGS = [
    ("gfx942", BF16, fp8(FNUZ, (128, 128))),
    ("gfx942", BF16, MX),
    ("gfx950", BF16, MX),
    ("gfx950", BF16, replace(MX, activations=MX4)),
    ("gfx950", F16, replace(MX, activations=MX8)),
    ("gfx90a", BF16, Packing(FN, F32, (128, 128))),
    ("sm_86", F16, Packing(FN, F32)),
    ("sm_90", BF16, Packing(FN, F32)),
    ("sm_90", BF16, fp8(FN)),
    ("sm_89", F16, fp8(FN, scale="static")),
    ("sm_90", BF16, fp8(FN, (64, 128), "power_of_two")),
    *(("sm_80", BF16, Packing(e, F16)) for e in ("e1m0", "e2m0", "e2m1", "e2m2", "e2m3", "e3m3")),
    ("sm_80", F32, Packing("e5m1", F16)),
    ("sm_86", F16, Packing("e2m1", F32, (1, 32))),
    *(("sm_86", F16, Packing(e, F32, (1, 128))) for e in ("e3m2", "e4m3", "e7m4")),
]
SCHEMES = [
    Activations(FN),
    Activations(FNUZ, 128),
    Activations(FN, 128, "power_of_two"),
    Activations(FN, scale="static"),
    MX4,
    MX8,
    Activations("int8"),
    Activations("int8", scale="static"),
]


def grouped(dtype, heads, kv_heads, width, cache, page=16, window=None, **more):
    spec = CacheSpec((("k", kv_heads, width), ("v", kv_heads, width)), cache, page, window)
    return AttentionSpec(dtype, heads, kv_heads, width, width**-0.5, spec, **more)


def latent(dtype, heads, widths, cache, sparse=False, head=(0, 0)):
    spec = CacheSpec((("latent", 1, widths[0]), ("rope", 1, widths[1])), cache, 16)
    return LatentSpec(dtype, heads, *widths, 0.11, sparse, spec, True, *head)


def block_index(dtype, heads, width, cache, *blocks):
    return BlockIndexSpec(dtype, heads, width, *blocks, CacheSpec((("key", 1, width),), cache, 16))


def mixture(dtype, packing, **options):
    return ops.ExpertsSpec(dtype, 160, 128, 8, 3, "silu", packing, packing, **options)


def state(rows, width, dtype=F32):
    return CacheSpec((("state", rows, width),), dtype, 1, per_request=True)


def convolution(dtype, channels, size, bias):
    return ConvSpec(dtype, channels, size, bias, state(size - 1, channels, dtype))


def recurrent(spec_type, dtype, key_heads, heads, key_dim, value_dim):
    return spec_type(dtype, key_heads, heads, key_dim, value_dim, state(heads, key_dim * value_dim))


def small_mixture(dtype, width, kind, packing, **options):
    return ops.ExpertsSpec(dtype, width, 64, 3, 2, kind, packing, packing, **options)


GPT_OSS = {"bias": True, "swiglu": ops.Swiglu(7.0, 1.702, 1.0)}
TIGHT = ops.Swiglu(1.5, 1.702, 1.0)
SPARSE_MLA = ("gfx950", mla, latent(BF16, 3, (40, 8), f"float8_{FN}", sparse=True, head=(12, 8)))
INDEXER = (
    "sm_90",
    indexer,
    IndexSpec(BF16, 18, 24, 2048, CacheSpec((("key", 1, 24),), f"float8_{FN}", 16)),
)

NEWER = list(NEWER_PACKINGS.values())

# One cheap case for each path through a kernel. These run by default, and the rest are `full`.
QUICK = [
    *((t, ops.linear, ops.LinearSpec(d, 24, 288, p, True)) for t, d, p in NEWER[:5]),
    ("sm_86", ops.experts, small_mixture(F16, 96, "silu", NEWER[4][2])),
    *(
        (t, ops.linear, ops.LinearSpec(d, 40, 1120 if p.scale == "e8m0" else 1101, p, True))
        for t, d, p in [PACKINGS[index] for index in (0, 1, 3, 8, 15)]
    ),
    ("gfx942", ops.experts, small_mixture(BF16, 96, "silu", MX, partial=True, **GPT_OSS)),
    ("sm_90", ops.experts, small_mixture(BF16, 40, "relu2", fp8(FN), gated=False)),
    ("gfx942", attention, grouped(BF16, 2, 1, 32, f"float8_{FNUZ}", rotary_dim=16, sinks=True)),
    (
        "sm_90",
        attention,
        grouped(F16, 1, 1, 24, F16, 5, 70, rotary_dim=8, soft_cap=3, chunked=True, shared_kv=True),
    ),
    *(
        ("gfx942", op, ops.QKNormSpec(BF16, (71, 24), (142, 96)))
        for op in (ops.square_sums, ops.qk_norm)
    ),
    ("gfx942", mla, latent(BF16, 2, (40, 8), f"float8_{FNUZ}", head=(12, 20))),
    ("sm_90", causal_conv, convolution(BF16, 100, 4, True)),
    ("gfx942", gated_delta_rule, recurrent(DeltaRuleSpec, BF16, 1, 2, 24, 20)),
    ("sm_90", ssm_scan, recurrent(ScanSpec, BF16, 1, 2, 24, 8)),
    *(("sm_90", gated_rms_norm, GatedNormSpec(BF16, 3, 24, first)) for first in (False, True)),
    ("sm_90", ops.activation, ops.ActivationSpec(F32, "relu2", 71, False)),
    ("sm_90", ops.activation, ops.ActivationSpec(F32, "silu", 71, True, swiglu=TIGHT)),
    ("sm_90", ops.gated_mul, ops.GateSpec(BF16, "sigmoid", 1100)),
    ("sm_90", ops.gated_mul, ops.GateSpec(F32, "gelu_tanh", 71, "token")),
    ("sm_90", ops.gated_mul, ops.GateSpec(F16, "identity", 71, "tensor")),
    ("gfx942", ops.lora, ops.LoraSpec(BF16, 71, (40, 9), 7, BF16)),
    ("gfx942", ops.soft_cap, ops.SoftCapSpec(BF16, 2100)),
    ("gfx942", ops.rms_norm, ops.NormSpec(BF16, 71, fp32_weight=True)),
    ("gfx942", ops.rms_norm_quantize, ops.NormQuantizeSpec(BF16, 71, SCHEMES[0], fp32_weight=True)),
]
CASES = [
    *QUICK,
    *((t, ops.linear, ops.LinearSpec(d, 77, 1120, p, True)) for t, d, p in NEWER),
    *((t, ops.experts, small_mixture(d, 160, "silu", p, partial=True)) for t, d, p in NEWER),
    *(
        (t, ops.embedding, ops.EmbeddingSpec(d, 50, 288, p))
        for t, d, p in [*NEWER[:3], NEWER_PACKINGS["q6_k"], PACKINGS[0], PACKINGS[15]]
    ),
    *(("sm_90", causal_conv, convolution(d, 600, n, False)) for d, n in ((F32, 2), (F16, 6))),
    *(
        (target, op, recurrent(spec_type, dtype, *sizes))
        for op, spec_type in ((gated_delta_rule, DeltaRuleSpec), (ssm_scan, ScanSpec))
        for target, dtype, sizes in (
            ("gfx950", BF16, (1, 3, 128, 128)),
            ("sm_90", F32, (2, 4, 128, 40)),
            ("sm_86", F16, (2, 2, 20, 72)),
        )
    ),
    ("gfx942", ops.experts, small_mixture(BF16, 2880, "silu", MX, **GPT_OSS)),
    ("gfx950", ops.experts, small_mixture(BF16, 2880, "silu", MX, **GPT_OSS)),
    ("sm_90", ops.experts, small_mixture(BF16, 1030, "silu", fp8(FN), bias=True, swiglu=TIGHT)),
    ("sm_90", attention, grouped(BF16, 8, 1, 64, BF16, window=128, rotary_dim=64, sinks=True)),
    ("sm_90", attention, grouped(BF16, 3, 1, 256, BF16, rotary_dim=64, soft_cap=50)),
    ("gfx942", attention, grouped(BF16, 2, 1, 512, f"float8_{FNUZ}", shared_kv=True)),
    (
        "sm_90",
        attention,
        grouped(BF16, 2, 1, 32, BF16, rotary_dim=32, two_way=True, write_only=True),
    ),
    *(
        (t, ops.linear, ops.LinearSpec(d, 77, 1120 if p.scale == "e8m0" else 1101, p, True))
        for t, d, p in PACKINGS
    ),
    *((t, ops.experts, mixture(d, p)) for t, d, p in [*PACKINGS[:5], PACKINGS[8], PACKINGS[15]]),
    ("sm_89", ops.experts, mixture(BF16, Packing(BF16), partial=True)),
    ("sm_80", ops.experts, ops.ExpertsSpec(F32, 1030, 21, 8, 2, "gelu", *[Packing(F32)] * 2)),
    ("gfx950", ops.experts, small_mixture(BF16, 96, "silu", fp8(FN), lora=True)),
    ("gfx950", ops.lora, ops.LoraSpec(F16, 600, (144,), 40, F32)),
    ("sm_90", ops.lora, ops.LoraSpec(F32, 24, (20,), 16, BF16, matrices=2)),
    ("sm_90", ops.lora, ops.LoraSpec(BF16, 40, (24, 24), 4, BF16, matrices=2, top_k=2)),
    ("gfx942", ops.route, ops.RouteSpec(F32, 64, 6)),
    ("gfx942", ops.route, ops.RouteSpec(F32, 120, 6, groups=6, top_groups=3, scale=16)),
    ("gfx942", ops.route, ops.RouteSpec(F32, 256, 8, "sigmoid", True, 8, 4, 2, norm=1, scale=2.5)),
    ("sm_90", ops.route, ops.RouteSpec(F32, 15, 4, norm=2)),
    ("sm_90", ops.route, ops.RouteSpec(F32, 16, 4, norm=1, shared=2, shared_gate=True)),
    ("gfx942", ops.route, ops.RouteSpec(F32, 16, 2, "sigmoid", True, 4, 2, scale=2.5, shared=1)),
    ("gfx942", ops.local_experts, ops.MixtureSpec(BF16, 64, 5, 3)),
    ("gfx942", ops.linear_fp32, ops.LinearSpec(BF16, 17, 1101, Packing(BF16), True)),
    ("gfx942", ops.rms_norm_pair, ops.NormPairSpec(BF16, 301, 40, scheme=SCHEMES[1])),
    ("sm_90", ops.rms_norm_pair, ops.NormPairSpec(BF16, 24, 24, fp32_weight=True)),
    ("gfx942", ops.rms_norm, ops.NormSpec(BF16, 4100)),
    ("sm_90", ops.layer_norm, ops.NormSpec(F32, 71, bias=True)),
    ("sm_86", ops.layer_norm, ops.NormSpec(F16, 24, heads=3)),
    *(
        ("gfx950", op, op.spec(BF16, 301, s))
        for op in (ops.quantize, ops.rms_norm_quantize)
        for s in SCHEMES
    ),
    *(
        ("gfx950", ops.activation_quantize, ops.ActivationQuantizeSpec(BF16, 4200, s, "silu", True))
        for s in SCHEMES[:2]
    ),
    ("gfx950", ops.activation_quantize, ops.ActivationQuantizeSpec(F16, 96, MX4, "gelu", False)),
    *(
        ("sm_90", ops.activation, ops.ActivationSpec(F32, kind, 1071, kind == "silu"))
        for kind in ("silu", "gelu", "gelu_tanh", "relu")
    ),
    *(("sm_90", ops.rope, ops.RopeSpec(BF16, 5, 2, 48, 36, each)) for each in (False, True)),
    ("sm_90", advance, AdvanceSpec("int32", 5)),
    *(("gfx942", *case) for case in step_ops.CASES),
    ("sm_90", ops.lookup, ops.LookupSpec("int32", 2, 5, 7)),
    ("sm_90", ops.penalize, ops.LogitsSpec(F32, 301)),
    *(("sm_90", ops.logprobs, ops.LogitsSpec(F32, size)) for size in (301, 20011)),
    *(("gfx942", ops.sample, ops.LogitsSpec(F32, size)) for size in (301, 20011)),
    ("gfx942", attention, grouped(BF16, 3, 1, 64, f"float8_{FNUZ}", rotary_dim=64)),
    ("sm_86", attention, grouped(F16, 2, 2, 24, f"float8_{FN}", rotary_dim=16, interleaved=True)),
    ("sm_90", attention, grouped(BF16, 7, 1, 80, F16, page=5, window=300, rotary_dim=80)),
    ("sm_80", attention, grouped(F32, 2, 1, 16, F32, window=5)),
    ("sm_89", mla, latent(BF16, 2, (512, 64), BF16, head=(128, 128))),
    SPARSE_MLA,
    ("gfx90a", mla, latent(F16, 3, (24, 8), f"float8_{FN}")),
    INDEXER,
    ("gfx942", block_indexer, block_index(BF16, 3, 24, f"float8_{FNUZ}", 128, 3, 1)),
    ("sm_90", block_indexer, block_index(BF16, 1, 24, BF16, 50, 4, 0)),
    ("gfx942", attention, grouped(BF16, 4, 2, 16, f"float8_{FNUZ}", block_size=24, top_blocks=3)),
]


def name(case):
    return f"{case[0]} {case[1].name} {case[2]}"
