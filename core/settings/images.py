"""The types of the settings about images."""

import contextlib
import ipaddress
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from core.settings.types import FromJson

DEFAULT_MAX_IMAGES = 100


def _counts(value: Any) -> Any:
    """vLLM also takes an object for each kind, with its `count` and sizes to profile with."""
    if not isinstance(value, dict):
        return value
    counts = {k: v.get("count") if isinstance(v, dict) else v for k, v in value.items()}
    return {kind: count for kind, count in counts.items() if count is not None}


def _known_kinds(counts: dict[str, int]) -> dict[str, int]:
    """Limits on audio and video change nothing, since a prompt that has either is refused."""
    for kind in counts.keys() - {"image", "audio", "video"}:
        raise ValueError(f'has a limit for {kind!r}. The kinds are "image", "audio" and "video"')
    return counts


def _split(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    return [name for item in items for name in re.split(r"[\s,]+", str(item)) if name]


def _host(name: str) -> str:
    """Return the name as a URL has it: in lower case, and in ASCII."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(name.strip("[]")))
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", name):
        raise ValueError(f"takes whole host names, such as images.example.com, not {name!r}")
    return name.removesuffix(".").encode("idna").decode().lower()


MediaLimits = Annotated[
    dict[str, Annotated[int, Field(ge=0)]],
    BeforeValidator(_counts),
    FromJson,
    AfterValidator(_known_kinds),
]
Hosts = Annotated[list[Annotated[str, AfterValidator(_host)]], BeforeValidator(_split)]
