"""Declares the integer formats. It imports no torch."""

from collections.abc import Iterable

from core.plugins import QuantFormatEntry, hookimpl

CORE_API = 2


@hookimpl
def core_quant_formats() -> Iterable[QuantFormatEntry]:
    yield from ()
