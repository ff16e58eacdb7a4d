"""Images in the common chat form, where a message's content is then a list of parts."""

from collections.abc import Iterable

from core_api.errors import Json

Part = str | Json
"""Text, or an image as a part with a `type` and a URL."""

_IMAGE_TYPES = ("image_url", "input_image", "image")


def media_note(kind: str) -> str:
    """What the model reads in place of an image or a file that a tool returned.

    A refusal would end an agent's session, since every later request repeats that result.
    """
    return f"[The result has a part of the type {kind}, which this model cannot read.]"


def as_content(parts: Iterable[Part]) -> str | list[Json]:
    """Return a message's content, which is a plain string unless it has images."""
    listed = list(parts)
    texts = [part for part in listed if isinstance(part, str)]
    if len(texts) == len(listed):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in listed]


def has_images(message: Json) -> bool:
    return isinstance(content := message.get("content"), list) and any(map(_is_image, content))


def with_notes(message: Json) -> Json:
    """For a model that takes only text: a note in place of each image that a tool returned."""
    if message["role"] != "tool" or not has_images(message):
        return message
    return message | {"content": [_note(p) if _is_image(p) else p for p in message["content"]]}


def _note(image: Json) -> Json:
    return {"type": "text", "text": media_note(image.get("type") or "image_url")}


def _is_image(part: Json) -> bool:
    """vLLM lets a part go without its type."""
    return "image_url" in part if part.get("type") is None else part["type"] in _IMAGE_TYPES
