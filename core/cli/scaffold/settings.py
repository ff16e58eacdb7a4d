from typing import ClassVar, Literal

from core.settings import ExpandedPath, Settings


class NewPluginSettings(Settings):
    """The options of `core new-plugin`."""

    positional: ClassVar[str | None] = "dir"

    dir: ExpandedPath
    """Where to write the package. It must be empty, or not exist."""

    kind: Literal["model", "quant", "platform"]
    """An architecture, a weight format, or a device with its kernels."""

    name: str | None = None
    """The name of the package, and of what it provides. Default: the folder's."""
