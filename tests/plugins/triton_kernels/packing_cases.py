"""The integer, two-level and permuted packings, each with a target and a dtype to try it on."""

from msgspec.structs import replace

from core.weights import Activations, Packing

BF16, F16, F32 = "bfloat16", "float16", "float32"
_K_QUANT = {"outer": F16, "outer_group": 256}
_MXFP8 = Packing("e4m3fn", "e8m0", (1, 32), Activations("e4m3fn", 32, "e8m0"))
_AWQ = Packing("uint4", F16, (1, 128), offset="zero_point")

NEWER_PACKINGS = {
    "nvfp4": ("gfx942", BF16, Packing("e2m1", "e4m3fn", (1, 16), outer=F32)),
    "awq": ("sm_90", BF16, _AWQ),
    "q4_k": ("gfx950", BF16, Packing("uint4", "int8", (1, 32), offset="additive", **_K_QUANT)),
    "w8a8": ("sm_80", F16, Packing("int8", F32, activations=Activations("int8"))),
    "desc_act": ("sm_86", F16, replace(_AWQ, block=(1, 16), permuted=True)),
    "w8a8 static": (
        "gfx90a",
        BF16,
        Packing("int8", BF16, (1, 0), Activations("int8", 0, "static")),
    ),
    "w4a16": ("gfx942", BF16, Packing("int4", BF16, (1, 32))),
    "w8a16": ("sm_89", BF16, Packing("int8", BF16)),
    "gptq 8": ("sm_90", BF16, replace(_AWQ, element="uint8", block=(1, 0))),
    "gptq 3": ("sm_100", F16, Packing("int3", F16, (1, 384))),
    "gptq 2": ("gfx90a", F32, replace(_AWQ, element="uint2", block=(1, 96))),
    "q8_0": ("sm_90", F16, Packing("int8", F16, (1, 32))),
    "q5_1": ("sm_86", F16, Packing("uint5", F16, (1, 32), offset="additive")),
    "q5_k": ("sm_90", BF16, Packing("uint5", "int8", (1, 32), offset="additive", **_K_QUANT)),
    "q6_k": ("gfx942", BF16, Packing("int6", "int8", (1, 16), **_K_QUANT)),
    "q6_k shard": ("sm_80", F32, Packing("int6", "int8", (1, 16), outer=F16, outer_group=64)),
    "mxfp8 native": ("gfx950", BF16, _MXFP8),
    "mxfp8": ("sm_90", BF16, _MXFP8),
    "mxfp8 decoded": ("sm_80", BF16, replace(_MXFP8, activations=None)),
}
