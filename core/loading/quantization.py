"""Finds the plugins' formats for a checkpoint and for -q. It imports no torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from core.errors import StartupError, suggest
from core.plugins import QuantFormatEntry, Registry
from core.settings import EngineSettings

if TYPE_CHECKING:
    from core.loading.repository import Repository


def with_config_file(stated: Any, repository: "Repository", registry: Registry) -> Any:
    """A quantization_config, or None, completed from a format's own file if the model has one."""
    if stated and not isinstance(stated, dict):
        return stated
    for entry in registry.quant_formats.values():
        wanted = entry.config_file and (stated or {}).get("quant_method") in (None, entry.name)
        if wanted and (separate := repository.read_json(str(entry.config_file))):
            return {"quant_method": entry.name} | separate | (stated or {})
    return stated


def readers_of(method: str, registry: Registry) -> list[QuantFormatEntry]:
    """The format of that `quant_method`, if it is installed, and then those that extend it."""
    entries = [each for each in registry.quant_formats.values() if each.reads]
    own = [each for each in entries if each.name == method and not each.extends]
    if own and own[0].override:  # it replaces all that was there
        return own
    return own + [each for each in entries if each.extends == method]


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
    readable = dict.fromkeys(each.extends or each.name for each in entries if each.reads)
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
    method = method_of(config)
    readers = readers_of(method, registry) if method else []
    stored_as = {method, *(alias for each in readers for alias in each.aliases)}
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
