"""Carries a conversation's images through its chat template.

Each image becomes a numbered mark in its message's text, so whatever fits the conversation to the
template can move and merge messages as ever. The marks are in the prompt afterwards, where each is
replaced by its image's tokens.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from core.errors import InvalidRequestError
from core.frontend.chat.history import Fitted
from core.frontend.chat.messages import Message
from core.frontend.images.loader import ProcessedImage
from core.frontend.images.placement import as_text
from core.frontend.tokenizer import Tokenizer
from core.loading.image_processor import ImageProcessor

# Digits survive every filter that templates use, such as tojson, trim and upper.
_PREFIX = str(10**29 + secrets.randbelow(10**29))
_MARK = re.compile(rf"({_PREFIX}\d{{8}})")
_IMAGE_TYPES = ("image_url", "input_image", "image_pil", "image")
_SOURCE_KEYS = ("image_url", "image_pil", "image", "url")

Render = Callable[[Fitted], str]


def _mark(number: int) -> str:
    return f"{_PREFIX}{number:08}"


def take_images(messages: Sequence[Message]) -> tuple[Sequence[Message], list[Any]]:
    """Return the messages with a mark in place of each image, and the images' sources."""
    sources: list[Any] = []

    def marked(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not (isinstance(content, list) and any(map(_is_image, content))):
            return message
        runs: list[Any] = []  # no line break comes between an image and the text beside it
        after_image = False
        for part in content:
            if is_image := _is_image(part):
                sources.append(_source(part))
                text: object = _mark(len(sources) - 1)
            else:
                text = part.get("text") if isinstance(part, Mapping) else None
            if not isinstance(text, str):
                runs.append(part)
            elif (is_image or after_image) and runs and isinstance(runs[-1], _Run):
                runs[-1].append(text)
            else:
                runs.append(_Run([text]))
            after_image = is_image
        parts = [{"text": "".join(run)} if isinstance(run, _Run) else run for run in runs]
        return {**message, "content": parts}

    return [*map(marked, messages)], sources


class _Run(list[str]):
    """Texts and marks that make one part of a message."""


def _is_image(part: Any) -> bool:
    """vLLM lets a part go without its type."""
    if not isinstance(part, Mapping):
        return False
    if (kind := part.get("type")) is None:
        return "image_url" in part or "image_pil" in part
    return kind in _IMAGE_TYPES


def _source(part: Mapping[str, Any]) -> Any:
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
        form = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}'
        raise InvalidRequestError(f"An image has no URL. Send it as {form}.", "messages")
    return source


class ImageWriter:
    """Writes images into the prompts of one model.

    A template that knows images gets those of a user's turn as parts, and writes their
    placeholders. Core writes the others itself, since templates drop or refuse them.
    """

    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer, render: Render) -> None:
        """`render` applies the chat template, to find out whether it knows images."""
        self._tokenizer, self._placeholder = tokenizer, tokenizer.token_text(processor.placeholder)
        self._before, self._after = (as_text(each, tokenizer) for each in processor.frame)
        self.markers = (self._placeholder, tokenizer.token_text(processor.image_token))
        """The tokens that a client's text must not become."""
        try:
            message = {"role": "user", "content": _as_parts(f"Probe0x{_mark(0)}", [])}
            prompt = render(Fitted([message], None, None))
        except Exception:  # a template may raise anything about what it is given
            prompt = ""
        self._takes_parts = prompt.count(self._placeholder) == 1 and "Probe0x" in prompt

    def render(self, fitted: Fitted, render: Render) -> str:
        """Apply the template, and return a prompt that has a mark in place of each placeholder."""
        marks: list[str] = []

        def with_parts(message: dict[str, Any]) -> dict[str, Any]:
            if not self._takes_parts or message["role"] != "user":
                return message
            content = message["content"]
            text = content if isinstance(content, str) else content[0]["text"]
            return message | {"content": _as_parts(text, marks)} if _PREFIX in text else message

        prompt = render(fitted._replace(messages=[*map(with_parts, fitted.messages)]))
        framed = _MARK.sub(lambda found: self._before + found[0] + self._after, prompt)
        first, *rest = framed.split(self._placeholder)
        if len(rest) != len(marks):
            raise ValueError(f"it wrote {self._placeholder} {len(rest)} times, not {len(marks)}")
        return first + "".join(mark + after for mark, after in zip(marks, rest, strict=True))

    def expand(self, prompt: str, images: Sequence[ProcessedImage]) -> tuple[str, list[Any]]:
        """Return the prompt with its images' tokens, and the images in the order that it has."""
        pieces = _MARK.split(prompt)
        numbers = [int(mark.removeprefix(_PREFIX)) for mark in pieces[1::2]]
        if missing := set(range(len(images))).difference(numbers):
            problem = f"The chat template does not show the message with image {min(missing) + 1}."
            raise InvalidRequestError(problem, "messages")
        shown = [images[number] for number in numbers]
        pieces[1::2] = [as_text(image.expansion, self._tokenizer) for image in shown]
        return "".join(pieces), shown


def _as_parts(text: str, marks: list[str]) -> list[dict[str, str]]:
    """Split a message's text at its marks, which are added to `marks`."""
    pieces = _MARK.split(text)
    marks += pieces[1::2]
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]
