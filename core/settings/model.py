"""The settings of every command that takes a model."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from core.settings.api1 import MOVED_TO_PLUGINS, moved_setting, nest_moved_settings
from core.settings.base import Settings
from core.settings.types import ExpandedPath, JsonObject, Lowercase, NameOrPath

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOWNLOAD_TIMEOUT = 300.0


class ModelSettings(Settings):
    """The options that choose a model and its weight format."""

    positional: ClassVar[str | None] = "model"
    short_flags: ClassVar[dict[str, str]] = {"quantization": "-q"}
    help_groups: ClassVar[dict[str, tuple[str, ...]]] = {
        "common options": ("model", "quantization"),
        "the model and its files": (
            *("revision", "download_dir", "download_timeout", "hf_overrides", "quantize_head"),
            *("language_model_only", "trust_remote_code"),
        ),
        "logs": ("log_level", "log_format"),
        "plugins' settings": ("plugin_settings",),
    }

    model: NameOrPath | None = None
    """A Hugging Face name, a folder, a model file, or NAME:VARIANT for one of the model files that
    a repository or folder has. Default: a small chat model."""

    revision: str | None = None
    """The branch, tag or commit of a hub model."""

    download_dir: ExpandedPath | None = None
    """Where hub downloads are kept. Default: Hugging Face's cache."""

    download_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = DOWNLOAD_TIMEOUT
    """Seconds after which a download that makes no progress fails, also one that waits for another
    process's lock."""

    hf_overrides: JsonObject = {}
    """A JSON object whose keys replace those of the model's config.json, and of its decoder's
    config if that is nested."""

    language_model_only: bool = False
    """Load only the decoder of a multimodal model, which then takes no images."""

    trust_remote_code: bool = False
    """Accepted for compatibility. Core never runs a checkpoint's code."""

    quantization: Annotated[str | None, Lowercase] = None
    """Quantise at load to a format that a plugin provides. A quantised checkpoint needs no
    flag."""

    quantize_head: bool = False
    """With -q, also quantise the LM head, and the embedding if the two are tied."""

    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowercase] = "info"
    """The least severe messages to log."""

    log_format: Annotated[Literal["text", "json"], Lowercase] = "text"
    """`json` writes each record as one JSON object."""

    plugin_settings: JsonObject = {}
    """Plugins' settings as one JSON object. Each of them also has its own flag."""

    _other_keywords: ClassVar[tuple[str, ...]] = MOVED_TO_PLUGINS

    @model_validator(mode="before")
    @classmethod
    def _nest_moved_settings(cls, values: Any) -> Any:
        return nest_moved_settings(values) if isinstance(values, dict) else values

    if not TYPE_CHECKING:  # so that mypy still reports a misspelt attribute

        def __getattr__(self, name: str) -> Any:
            if name in MOVED_TO_PLUGINS:
                return moved_setting(name, self.plugin_settings)
            return super().__getattr__(name)
