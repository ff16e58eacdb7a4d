from typing import ClassVar, Literal

from core.settings import Settings
from core.settings.engine import ExpandedPath


class NewPluginSettings(Settings):
    positional: ClassVar[str | None] = "dir"

    dir: ExpandedPath
    """Where to write the package. It must be empty, or not exist."""

    kind: Literal["model", "quant", "platform"]
    """An architecture, a weight format, or a device with its kernels."""

    name: str | None = None
    """Of the package, and of what it provides. Unset, the folder's."""
