"""Loads the build of the kernels that suits this processor."""

from functools import cache
from importlib import import_module
from typing import Any

from pydantic import Field

from core.errors import StartupError
from core.settings import Settings


class CpuSettings(Settings):
    """The CPU plugin's settings, which come from `CORE_CPU_*` variables."""

    cpu_isa: str | None = None
    """The instruction set to use, in place of the best one."""

    cpu_threads: int | None = Field(default=None, gt=0, le=1024)
    """How many threads compute. Unset, one for each core that affinity and quota allow."""


def _load(name: str) -> Any:
    try:
        return import_module(f"core_cpu._{name}")
    except ImportError as error:
        raise StartupError(
            f"its native code does not load ({error}); reinstall the core-llm-cpu wheel"
        ) from None


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return _load("detect").instruction_sets()


@cache
def instruction_set() -> str:
    supported = instruction_sets()
    chosen = CpuSettings.create().cpu_isa or supported[0]
    if chosen not in supported:
        raise StartupError(
            f"CORE_CPU_ISA is {chosen!r}, but this processor runs only {', '.join(supported)}"
        )
    _load(chosen)
    return chosen


@cache
def bfloat16_units() -> str:
    """The processor's bf16 multiply unit: `amx`, `avx512-bf16`, or an empty string."""
    return _load("detect").bfloat16_units() if instruction_set() == "avx512" else ""


@cache
def int8_units() -> str:
    """The int8 dot product that the chosen build can use: `vnni`, `dotprod`, or an empty string."""
    return _load("detect").int8_units() if instruction_set() in ("avx512", "neon") else ""


@cache
def native() -> Any:
    return _load(instruction_set())
