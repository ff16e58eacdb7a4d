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
)

HINTS = [
    *(
        InstallHint("model", f"Deepseek{version}ForCausalLM", "core-llm-deepseek")
        for version in ("V2", "V3", "V32")
    ),
    InstallHint("output_parser", "deepseek*", "core-llm-deepseek"),
    *(InstallHint("quant_format", pattern, "core-llm-quant-fp") for pattern in _FORMATS),
]
