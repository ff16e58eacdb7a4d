"""What the plugin declares for GGUF. It imports neither torch nor the gguf library."""

from core.plugins import ContainerEntry, QuantFormatEntry

FORMAT = QuantFormatEntry("gguf", reads="core_quant_int.gguf.format:open_format")

CONTAINER = ContainerEntry(
    "gguf",
    "core_quant_int.gguf.checkpoint:GgufCheckpoint",
    suffix=".gguf",
    write_config="core_quant_int.gguf.config:write_config",
    write_tokenizer="core_quant_int.gguf.tokenizer:write_tokenizer",
    # Vision towers, draft layers and calibration data, which publishers put beside their models.
    ignores=("*mmproj*", "mtp-*", "imatrix*", "*[._-]imatrix.gguf"),
    header_bytes=48 << 20,  # three times the largest known, which is Gemma 4's
)
