"""Declares the integer formats. It imports no torch."""

from collections.abc import Iterable

from core.plugins import ContainerEntry, QuantFormatEntry, hookimpl
from core_quant_int.gguf import entries as gguf

CORE_API = 2


@hookimpl
def core_quant_formats() -> Iterable[QuantFormatEntry]:
    yield QuantFormatEntry(
        "awq",
        reads="core_quant_int.awq:AwqCheckpoint",
        config_file="quant_config.json",
        aliases=("awq_marlin", "moe_wna16"),
    )
    yield QuantFormatEntry(
        "gptq",
        reads="core_quant_int.gptq:GptqCheckpoint",
        selftest="core_quant_int.selftest:CASES",
        config_file="quantize_config.json",
        aliases=("gptq_marlin", "moe_wna16"),
    )
    yield QuantFormatEntry(
        "compressed-tensors-int",
        reads="core_quant_int.compressed:CompressedCheckpoint",
        extends="compressed-tensors",
    )
    yield gguf.FORMAT


@hookimpl
def core_containers() -> Iterable[ContainerEntry]:
    yield gguf.CONTAINER
