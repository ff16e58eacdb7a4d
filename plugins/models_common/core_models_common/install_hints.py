"""Which of Core's optional wheels has what. This plugin says so because it is always installed."""

from core.plugins import InstallHint

_FORMATS = (
    "fp[2-8]",
    "mxfp4",
    "deepspeedfp",
    "compressed-tensors",
    "fbgemm_fp8",
    "quark",
    "core_fp",
    "core_packed",
    "modelopt",
    "mxfp8",
    "nvfp4",
    "int[48]",
)

_UNTESTABLE = "transformers does not have it, so there is nothing independent to test it against"
_UNSUPPORTED = {
    "DeepseekV41For*": f"Core does not run DeepSeek V4.1: {_UNTESTABLE}. It runs V4 Flash and Pro.",
    "KimiK3For*": f"Core does not run Kimi K3: {_UNTESTABLE}. It runs Kimi K2 to K2.7.",
    "Glm5NextFor*": "Core does not run GLM-5.3-Flash, whose linear attention decays by channel. "
    "It runs GLM-5 to 5.3, which are another architecture.",
    **dict.fromkeys(
        ("*Eagle3*", "DFlashDraftModel", "DFlashSpeculator"),
        "This checkpoint is a drafter, and cannot answer by itself. Serve the model that it was "
        'trained for, and name it as the "model" of --speculative-config.',
    ),
    **dict.fromkeys(
        ("*DSpark*", "DFlash2*", "DominoDraftModel", "PEagle*", "EagleSpeculator", "EagleLlama*"),
        "Core does not run this kind of drafter. It drafts with EAGLE-3, DFlash, MTP, a smaller "
        "model or n-grams.",
    ),
}

HINTS = [
    *(
        InstallHint("model", f"Deepseek{version}ForCausalLM", "core-llm-deepseek")
        for version in ("V2", "V3", "V32", "V4")
    ),
    InstallHint("model", "GlmMoeDsaForCausalLM", "core-llm-deepseek"),
    *(InstallHint("model", pattern, "", unsupported=why) for pattern, why in _UNSUPPORTED.items()),
    InstallHint("output_parser", "deepseek*", "core-llm-deepseek"),
    *(InstallHint("quant_format", pattern, "core-llm-quant-fp") for pattern in _FORMATS),
    *(InstallHint("quant_format", name, "core-llm-quant-int") for name in ("awq", "gptq")),
    InstallHint("container", ".gguf", "core-llm-quant-int"),
]
