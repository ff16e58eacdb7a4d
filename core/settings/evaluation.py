from pydantic import Field

from core.settings.engine import EngineSettings
from core.settings.types import Count, ExpandedPath


class PerplexitySettings(EngineSettings):
    """The options of `core eval perplexity`."""

    text: ExpandedPath
    """The text file to score."""

    window: int = Field(default=1024, ge=2)
    """The text is scored in separate windows of this many tokens."""

    limit: Count | None = None
    """Score only this many tokens from the start."""
