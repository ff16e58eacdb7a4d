from collections.abc import Iterable

from core.plugins import Command, QuantFormatEntry, SettingsEntry, hookimpl

CORE_API = 2

READ_ONLY_FORMATS = ("compressed-tensors", "fbgemm_fp8", "quark", "core_fp", "mxfp8")

_READER = "core_quant_fp.reader:QuantizedCheckpoint"
_MAKER = "core_quant_fp.quantizer:Quantizer"


@hookimpl
def core_quant_formats() -> Iterable[QuantFormatEntry]:
    yield QuantFormatEntry(
        "fp8", reads=_READER, makes=_MAKER, fit_priority=2, selftest="core_quant_fp.selftest:CASES"
    )
    yield QuantFormatEntry("mxfp4", reads=_READER, makes=_MAKER, fit_priority=1)
    for method in READ_ONLY_FORMATS:
        yield QuantFormatEntry(method, reads=_READER)
    vllm_names = ("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
    yield QuantFormatEntry("modelopt", reads=_READER, aliases=vllm_names)
    yield QuantFormatEntry("core_packed", reads="core_quant_fp.packed:PackedCheckpoint")
    for name in ("int8", "int4", "nvfp4", *(f"fp{bits}" for bits in range(2, 8)), "deepspeedfp"):
        yield QuantFormatEntry(name, makes=_MAKER)


@hookimpl
def core_settings() -> Iterable[SettingsEntry]:
    yield SettingsEntry("core_quant_fp.settings:FormatSettings")


@hookimpl
def core_commands() -> Iterable[Command]:
    yield Command(
        "quantize",
        "core_quant_fp.export:run",
        help="Write a quantised copy of a model",
        settings="core_quant_fp.settings:QuantizeSettings",
    )
