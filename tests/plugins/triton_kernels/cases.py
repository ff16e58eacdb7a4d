"""Ragged specs for every Triton kernel, each with the target that it is for."""

from msgspec.structs import replace

from core import ops
from core.attention import (
    AdvanceSpec,
    AttentionSpec,
    CacheSpec,
    IndexSpec,
    LatentSpec,
    advance,
    attention,
    indexer,
    mla,
)
from core.weights import Activations, Packing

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
]


def grouped(dtype, heads, kv_heads, width, cache, page=16, window=None, **rope):
    spec = CacheSpec((("k", kv_heads, width), ("v", kv_heads, width)), cache, page, window)
    return AttentionSpec(dtype, heads, kv_heads, width, width**-0.5, spec, **rope)


def latent(dtype, heads, widths, cache, sparse=False):
    spec = CacheSpec((("latent", 1, widths[0]), ("rope", 1, widths[1])), cache, 16)
    return LatentSpec(dtype, heads, *widths, 0.11, sparse, spec, interleaved=True)


def mixture(dtype, packing, **options):
    return ops.ExpertsSpec(dtype, 160, 128, 8, 3, "silu", packing, packing, **options)


CASES = [
    *(
        (t, ops.linear, ops.LinearSpec(d, 77, 1120 if p.scale == "e8m0" else 1101, p, True))
        for t, d, p in PACKINGS
    ),
    *((t, ops.experts, mixture(d, p)) for t, d, p in [*PACKINGS[:5], PACKINGS[8], PACKINGS[15]]),
    ("sm_89", ops.experts, mixture(BF16, Packing(BF16), partial=True)),
    ("sm_80", ops.experts, ops.ExpertsSpec(F32, 1030, 21, 8, 2, "gelu", *[Packing(F32)] * 2)),
    ("gfx942", ops.route, ops.RouteSpec(F32, 64, 6)),
    ("gfx942", ops.route, ops.RouteSpec(F32, 120, 6, groups=6, top_groups=3, scale=16)),
    ("gfx942", ops.route, ops.RouteSpec(F32, 256, 8, "sigmoid", True, 8, 4, 2, norm=1, scale=2.5)),
    ("sm_90", ops.route, ops.RouteSpec(F32, 15, 4, norm=2)),
    ("gfx942", ops.rms_norm, ops.NormSpec(BF16, 4100)),
    ("sm_90", ops.layer_norm, ops.NormSpec(F32, 71, bias=True)),
    ("sm_86", ops.layer_norm, ops.NormSpec(F16, 24, heads=3)),
    *(
        ("gfx950", op, ops.QuantizeSpec(BF16, 301, s))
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
    *(("gfx942", ops.sample, ops.LogitsSpec(F32, size)) for size in (301, 20011)),
    ("gfx942", attention, grouped(BF16, 3, 1, 64, f"float8_{FNUZ}", rotary_dim=64)),
    ("sm_86", attention, grouped(F16, 2, 2, 24, f"float8_{FN}", rotary_dim=16, interleaved=True)),
    ("sm_90", attention, grouped(BF16, 7, 1, 80, F16, page=5, window=300, rotary_dim=80)),
    ("sm_80", attention, grouped(F32, 2, 1, 16, F32, window=5)),
    ("sm_89", mla, latent(BF16, 2, (512, 64), BF16)),
    ("gfx950", mla, latent(BF16, 3, (40, 8), f"float8_{FN}", sparse=True)),
    ("gfx90a", mla, latent(F16, 3, (24, 8), f"float8_{FN}")),
    (
        "sm_90",
        indexer,
        IndexSpec(BF16, 18, 24, 2048, CacheSpec((("key", 1, 24),), f"float8_{FN}", 16)),
    ),
]


def name(case):
    return f"{case[0]} {case[1].name} {case[2]}"
