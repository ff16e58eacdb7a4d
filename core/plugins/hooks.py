"""The hooks. Each runs once at start-up, takes nothing, and returns or yields declarations.

A plugin is a module named in the `core.plugins` entry-point group, which sets `CORE_API` to the
version that it was written for. If one of its hooks raises, the whole plugin is set aside as broken
and the others go on.
"""

from collections.abc import Iterable
from typing import Protocol

import pluggy

from core.plugins.declarations import (
    Command,
    ConnectorEntry,
    ContainerEntry,
    DrafterEntry,
    Kernel,
    LogitsProcessorEntry,
    ModelEntry,
    OutputParserEntry,
    PlatformEntry,
    QuantFormatEntry,
    SettingsEntry,
    VisionEntry,
)
from core.plugins.foreign import ForeignFlag
from core.plugins.hints import InstallHint

API_VERSION = 2
"""The version of what docs/api.md lists. Each release that adds to that page raises it by one."""

hookspec = pluggy.HookspecMarker("core")
hookimpl = pluggy.HookimplMarker("core")
"""Marks a function of the entry module as a hook."""


class Hooks(Protocol):
    """The hooks that a plugin's entry module may implement. Each returns declarations."""

    @hookspec
    def core_platforms(self) -> Iterable[PlatformEntry]:
        """Kinds of device. Declare them on every machine; the probe says whether one applies."""

    @hookspec
    def core_kernels(self) -> Iterable[Kernel]:
        """Implementations of ops. One whose op no layer uses is ignored."""

    @hookspec
    def core_attention_backends(self) -> Iterable[Kernel]:
        """Attention with its cache layout. Backends are chosen and tried as kernels are."""

    @hookspec
    def core_quant_formats(self) -> Iterable[QuantFormatEntry]:
        """Ways in which weights are stored."""

    @hookspec
    def core_containers(self) -> Iterable[ContainerEntry]:
        """Kinds of file that hold a whole model, in place of a folder in transformers' format."""

    @hookspec
    def core_models(self) -> Iterable[ModelEntry]:
        """Model classes, by architecture."""

    @hookspec
    def core_vision(self) -> Iterable[VisionEntry]:
        """Image processors and vision towers, by model type."""

    @hookspec
    def core_output_parsers(self) -> Iterable[OutputParserEntry]:
        """Syntaxes in which models write reasoning and tool calls."""

    @hookspec
    def core_logits_processors(self) -> Iterable[LogitsProcessorEntry]:
        """Ops that change a request's logits. Each must be a pure function of its arguments and of
        the request's tokens, and then works under overlap, drafts, preemption and recovery."""

    @hookspec
    def core_connectors(self) -> Iterable[ConnectorEntry]:
        """Stores and sources of cache pages. A page that one cannot load is recomputed."""

    @hookspec
    def core_drafters(self) -> Iterable[DrafterEntry]:
        """Methods of speculative decoding. Core verifies their drafts, so no output can change."""

    @hookspec
    def core_commands(self) -> Iterable[Command]:
        """Subcommands of `core`."""

    @hookspec
    def core_settings(self) -> Iterable[SettingsEntry]:
        """Settings of the plugin's own, which every command that takes a model accepts."""

    @hookspec
    def core_foreign_flags(self) -> Iterable[ForeignFlag]:
        """What other engines' flags mean here, for every command that runs a model."""

    @hookspec
    def core_install_hints(self) -> Iterable[InstallHint]:
        """Wheels to recommend for models, formats and parsers that are not installed."""


DECLARES: dict[str, type] = {
    "platforms": PlatformEntry,
    "kernels": Kernel,
    "attention_backends": Kernel,
    "quant_formats": QuantFormatEntry,
    "containers": ContainerEntry,
    "models": ModelEntry,
    "vision": VisionEntry,
    "output_parsers": OutputParserEntry,
    "logits_processors": LogitsProcessorEntry,
    "connectors": ConnectorEntry,
    "drafters": DrafterEntry,
    "commands": Command,
    "settings": SettingsEntry,
    "foreign_flags": ForeignFlag,
    "install_hints": InstallHint,
}
"""The record type that each hook returns, by the hook's name without `core_`."""
