"""Which plugins load, and the settings that they bring."""

from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from core.settings.base import Settings
from core.settings.model import ModelSettings


def _names(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    return [name for item in items for name in item.replace(",", " ").split()]


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]


class PluginSelection(Settings):
    """The options that choose plugins. Every command reads them before it imports any."""

    plugins: Annotated[tuple[str, ...] | None, BeforeValidator(_names)] = None
    """Load only these plugins, beside those in Core's own wheel. Names or distributions, with
    commas between. Default: all that are installed."""

    disable_plugin: Names = Field(default_factory=tuple)
    """Do not import this plugin. A name or a distribution. May be repeated."""


class PluginSettings(Settings):
    """A plugin's own settings. Each field is a flag, a variable, a file key and a keyword.

    Give every field a default, and begin its name with the plugin's.
    """

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        """The values that an engine was started with, which are the same in all its processes."""
        given = settings.plugin_settings
        return cls.create(**{name: given[name] for name in cls.model_fields if name in given})

    def check_against(self, settings: ModelSettings) -> None:
        """Raise StartupError if these values conflict with the engine's. Called before a start."""

    @field_validator("*", mode="before")
    @classmethod
    def _read_choice(cls, value: Any, info: ValidationInfo) -> Any:
        """A flag gives text, which pydantic would not take for one of `Literal[4, 8]`."""
        kind = cls.model_fields[info.field_name or ""].annotation
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        return next((choice for choice in choices if str(choice) == value), value)
