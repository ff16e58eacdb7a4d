from pathlib import Path
from typing import ClassVar

from core.settings import ModelSettings


class QuantizeSettings(ModelSettings):
    short_flags: ClassVar[dict[str, str]] = ModelSettings.short_flags | {"output": "-o"}

    output: Path
    """The folder to create."""
