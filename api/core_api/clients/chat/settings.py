"""The settings of `core chat`."""

from typing import ClassVar

from core.settings import Count, EngineSettings, JsonObject
from core_api.clients.settings import ClientSettings, SamplingSettings, Url

DEFAULT_URL = "http://127.0.0.1:8000/v1"


class ChatSampling(SamplingSettings):
    """The sampling options that `/set` can change."""

    max_tokens: Count | None = None
    """The most tokens in an answer. Unset, what the context has room for."""

    seed: int | None = None
    """Makes the answers repeatable."""


class ChatSettings(ChatSampling, ClientSettings, EngineSettings):
    """The settings of `core chat`. The engine's apply only if the model runs locally."""

    short_flags: ClassVar[dict[str, str]] = {
        **{name: short for name, short in EngineSettings.short_flags.items() if short != "-q"},
        "quick": "-q",  # as in `vllm chat`
    }

    model: str | None = None
    """A Hugging Face name or a folder to run here. With --url, the model to ask for."""

    url: Url | None = None
    """The server to talk to. With no model either, http://127.0.0.1:8000/v1."""

    model_name: str | None = None
    """The server's model to ask for. Unset, the first that it lists."""

    system_prompt: str | None = None
    """The system message."""

    quick: str | None = None
    """Send this one message and exit. `-` sends all of standard input as one."""

    chat_template_kwargs: JsonObject = {}
    """A JSON object of variables for the chat template, such as {"enable_thinking": false}."""

    @property
    def server(self) -> str | None:
        """The server's URL, or None if the model is to run locally."""
        return self.url or (DEFAULT_URL if self.model_name or not self.model else None)
