"""Finds the plugins' formats for a checkpoint and for -q. It imports no torch."""

from collections.abc import Mapping
from typing import Any

from core.errors import StartupError, suggest
from core.plugins import QuantFormatEntry, Registry
from core.settings import EngineSettings


def readers_of(method: str, registry: Registry) -> list[QuantFormatEntry]:
    """The formats that read a checkpoint of that `quant_method`."""
    return [each for each in registry.quant_formats.values() if each.reads and each.name == method]


def method_of(config: Any) -> str | None:
    if not config:
        return None
    return str(config.get("quant_method") if isinstance(config, Mapping) else config)


def choose_formats(
    name: str, config: Any, settings: EngineSettings, registry: Registry
) -> tuple[str | None, str | None]:
    """The classes that read the checkpoint, and that quantise it at load."""
    entries = registry.quant_formats.values()
    readable = dict.fromkeys(each.name for each in entries if each.reads)
    quantizers = {each.name: each.makes for each in entries if each.makes}

    def advice(format: str, otherwise: str | None) -> str:
        wheel = registry.wheel_for("quant_format", format)
        if otherwise and (not wheel or format in registry.quant_formats):
            return otherwise
        return f"Install {f'the {wheel} wheel' if wheel else 'a plugin for it'}.{registry.faults()}"

    method = method_of(config)
    readers = readers_of(method, registry) if method else []
    if method and not readers:
        others = f"It reads {', '.join(readable)}. Or use the unquantised model, with -q."
        raise StartupError(
            f"The weights of {name} are quantised with {method!r}, which this installation cannot "
            f"read. {advice(method, others if readable else None)}"
        )
    wanted = settings.quantization
    stored_as = {method}
    if wanted and wanted not in stored_as and wanted not in quantizers:
        others = f"It can make {', '.join(quantizers)}.{suggest(wanted, quantizers)}"
        raise StartupError(
            f"-q {wanted} is not what {name} is stored in, nor a format that this installation can "
            f"make. {advice(wanted, others if quantizers else None)}"
        )
    if settings.quantize_head and wanted not in quantizers:
        raise StartupError("--quantize-head needs a format to quantise to. Add -q.")
    return readers[-1].reads if readers else None, quantizers.get(wanted or "")
