from pydantic import Field

from core.settings.engine import Count, EngineSettings, ExpandedPath


class PerplexitySettings(EngineSettings):
    text: ExpandedPath
    """The text file to score."""

    window: int = Field(default=1024, ge=2)
    """The text is scored in separate windows of this many tokens."""

    limit: Count | None = None
    """Score only so many tokens from the start."""
