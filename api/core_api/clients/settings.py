"""The settings that `core chat` and `core bench serve` share."""

import os
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from core.settings import Settings


def _url(value: str) -> str:
    url = (value if "://" in value else f"http://{value}").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        plain = parts.hostname and parts.port != 0 and not parts.query + parts.fragment
    except ValueError:
        plain = False
    if "@" in url:
        raise ValueError("should hold no user or password. Use --api-key.")
    if not plain or parts.scheme not in ("http", "https"):
        raise ValueError(f"should be like http://127.0.0.1:8000/v1, not {value!r}")
    if route := re.search("(/chat)?/completions$", url):
        raise ValueError(f"names the server, not a route. Leave out {route[0]}.")
    return url


def _first(value: Any) -> Any:
    """Take the first of a list, which a settings file shared with `core serve` may hold."""
    return next(iter(value), None) if isinstance(value, list) else value


Url = Annotated[str, AfterValidator(_url)]
First = BeforeValidator(_first)


class SamplingSettings(Settings):
    """The sampling parameters that a client sends. Unset ones are left to the server."""

    temperature: float | None = Field(default=None, ge=0, le=1e6)
    """0 is greedy. Unset, this and the other sampling options are the model's own."""

    top_p: float | None = Field(default=None, ge=0, le=1)
    """Keep the fewest likeliest tokens whose probabilities sum to this."""

    top_k: int | None = Field(default=None, ge=-1)
    """Keep the k likeliest tokens."""

    min_p: float | None = Field(default=None, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""

    repetition_penalty: float | None = Field(default=None, ge=1e-6, le=1e6)
    """Above 1, discourages every token of the prompt and the output."""

    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    """Discourages a token for each time that it is in the output."""

    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    """Discourages any token that is in the output."""


class ClientSettings(SamplingSettings):
    """The settings of a command that connects to a server."""

    api_key: Annotated[SecretStr | None, First] = None
    """The server's key. Unset, OPENAI_API_KEY."""

    insecure: bool = False
    """Accept any TLS certificate, such as a self-signed one."""

    @property
    def key(self) -> str:
        given = self.api_key.get_secret_value() if self.api_key else os.getenv("OPENAI_API_KEY", "")
        return given.strip()
