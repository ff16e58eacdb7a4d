"""What a plugin's entry module needs. Importing this loads no torch."""

from core.plugins.declarations import (
    Command,
    ConnectorEntry,
    ContainerEntry,
    DrafterEntry,
    Finding,
    Kernel,
    LogitsProcessorEntry,
    ModelEntry,
    NotApplicableError,
    OutputParserEntry,
    PlatformEntry,
    QuantFormatEntry,
    SettingsEntry,
    VisionEntry,
)
from core.plugins.environment import TorchBuild, package_folder, torch_build
from core.plugins.features import packing_features
from core.plugins.foreign import ForeignFlag
from core.plugins.hints import InstallHint
from core.plugins.hooks import hookimpl
from core.plugins.registry import Registry

__all__ = [
    "Command",
    "ConnectorEntry",
    "ContainerEntry",
    "DrafterEntry",
    "Finding",
    "ForeignFlag",
    "InstallHint",
    "Kernel",
    "LogitsProcessorEntry",
    "ModelEntry",
    "NotApplicableError",
    "OutputParserEntry",
    "PlatformEntry",
    "QuantFormatEntry",
    "Registry",
    "SettingsEntry",
    "TorchBuild",
    "VisionEntry",
    "hookimpl",
    "package_folder",
    "packing_features",
    "torch_build",
]
