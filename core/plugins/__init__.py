"""What a plugin's entry module needs. Importing this loads no torch."""

from core.plugins.declarations import (
    Command,
    Kernel,
    ModelEntry,
    NotApplicableError,
    OutputParserEntry,
    PlatformEntry,
    QuantFormatEntry,
)
from core.plugins.hooks import hookimpl
from core.plugins.registry import Registry

__all__ = [
    "Command",
    "Kernel",
    "ModelEntry",
    "NotApplicableError",
    "OutputParserEntry",
    "PlatformEntry",
    "QuantFormatEntry",
    "Registry",
    "hookimpl",
]
