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


def choose_reader(name: str, config: Any, registry: Registry) -> str | None:
    """The class that reads the checkpoint, if it is quantised."""
    if not (method := method_of(config)):
        return None
    if readers := readers_of(method, registry):
        return readers[-1].reads
    entries = registry.quant_formats.values()
    readable = dict.fromkeys(each.name for each in entries if each.reads)
    with_q = ", with -q" if any(each.makes for each in entries) else ""
    others = f"It reads {', '.join(readable)}. Or use the unquantised model{with_q}."
    raise StartupError(
        f"The weights of {name} are quantised with {method!r}, which this installation cannot "
        f"read. {_advice(method, others if readable else None, registry)}"
    )


def choose_quantizer(
    name: str, config: Any, settings: EngineSettings, registry: Registry
) -> str | None:
    """The class that quantises the checkpoint at load, if -q asks for that."""
    quantizers = {each.name: each.makes for each in registry.quant_formats.values() if each.makes}
    wanted = settings.quantization
    stored_as = {method_of(config)}
    if wanted and wanted not in stored_as and wanted not in quantizers:
        others = f"It can make {', '.join(quantizers)}.{suggest(wanted, quantizers)}"
        raise StartupError(
            f"-q {wanted} is not what {name} is stored in, nor a format that this installation can "
            f"make. {_advice(wanted, others if quantizers else None, registry)}"
        )
    if settings.quantize_head and wanted not in quantizers:
        raise StartupError("--quantize-head needs a format to quantise to. Add -q.")
    return quantizers.get(wanted or "")


def _advice(format: str, otherwise: str | None, registry: Registry) -> str:
    wheel = registry.wheel_for("quant_format", format)
    if otherwise and (not wheel or format in registry.quant_formats):
        return otherwise
    return f"Install {f'the {wheel} wheel' if wheel else 'a plugin for it'}.{registry.faults()}"
