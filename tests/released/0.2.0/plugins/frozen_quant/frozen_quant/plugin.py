"""What this plugin declares. Every `core` command imports this, so it must not import torch."""

from collections.abc import Iterable

from core.plugins import QuantFormatEntry, hookimpl

CORE_API = 2


@hookimpl
def core_quant_formats() -> Iterable[QuantFormatEntry]:
    yield QuantFormatEntry(
        "frozen-quant",  # for -q, and as `quant_method` in config.json
        reads="frozen_quant.format:Reader",
        makes="frozen_quant.format:Quantizer",
    )
