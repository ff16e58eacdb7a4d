"""Declares the integer formats. It imports no torch."""

from collections.abc import Iterable

from core.plugins import ContainerEntry, QuantFormatEntry, hookimpl
from core_quant_int.gguf import entries as gguf

CORE_API = 2


@hookimpl
def core_quant_formats() -> Iterable[QuantFormatEntry]:
    yield gguf.FORMAT


@hookimpl
def core_containers() -> Iterable[ContainerEntry]:
    yield gguf.CONTAINER
