from typing import Annotated

from pydantic import Field

from core.settings import EngineSettings, Listed


class ServeSettings(EngineSettings):
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every interface."""

    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on. 0 takes any that is free."""

    served_model_name: Annotated[list[str], Listed] = []
    """The names that requests may give as their model. Unset, the model's own."""
