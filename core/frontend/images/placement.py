"""Expands a prompt's placeholders into its images' tokens, and finds where each tile lies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from core.errors import InvalidRequestError
from core.frontend.control_tokens import ChatPrompt
from core.frontend.images.loader import ImageLoader, ProcessedImage
from core.frontend.tokenizer import Tokenizer
from core.messages import ImageSpan

_PARAM = "multi_modal_data"


def as_text(pieces: Iterable[int | str], tokenizer: Tokenizer) -> str:
    return "".join(each if isinstance(each, str) else tokenizer.token_text(each) for each in pieces)


class PromptImages:
    """The images of one prompt."""

    def __init__(
        self, loader: ImageLoader, images: Sequence[ProcessedImage], expanded: bool = False
    ) -> None:
        loader.check_count(len(images), "prompt")
        assert loader.processor
        self._processor, self._images, self._expanded = loader.processor, images, expanded
        self._tokens = sum(image.tokens for image in images)

    @classmethod
    def of(cls, prompt: Mapping[str, Any], loader: ImageLoader) -> "PromptImages | None":
        """Take the images of a rendered chat, or else load a prompt's `multi_modal_data`."""
        if isinstance(text := prompt.get("prompt"), ChatPrompt) and text.images:
            return cls(loader, text.images, expanded=True)
        if (data := prompt.get(_PARAM)) is None:
            return None
        if not isinstance(data, Mapping) or data.keys() - {"image"}:
            message = f'{_PARAM} takes only "image". Audio and video are not supported.'
            raise InvalidRequestError(message, _PARAM)
        given = data.get("image")
        sources = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return cls(loader, loader.load(sources, _PARAM)) if sources else None

    def expand_text(self, text: str, tokenizer: Tokenizer) -> str:
        """Text is expanded before it is tokenised, since it may merge with an image's own text."""
        image_token = tokenizer.token_text(self._processor.image_token)
        if self._expanded or text.count(image_token) == self._tokens:
            return text
        placeholder = tokenizer.token_text(self._processor.placeholder)
        first, *rest = text.split(placeholder)
        self._check_placeholders(len(rest), placeholder)
        expansions = (as_text(image.expansion, tokenizer) for image in self._images)
        return first + "".join(image + after for image, after in zip(expansions, rest, strict=True))

    def expand_tokens(self, tokens: list[int], encode: Callable[[str], list[int]]) -> list[int]:
        """Tokens that are expanded already, as by transformers' processor, stay as they are."""
        if self._expanded or tokens.count(self._processor.image_token) == self._tokens:
            return tokens
        placeholder, images, expanded = self._processor.placeholder, iter(self._images), []
        self._check_placeholders(tokens.count(placeholder), f"the id {placeholder}")
        for token in tokens:
            for piece in next(images).expansion if token == placeholder else (token,):
                expanded += encode(piece) if isinstance(piece, str) else [piece]
        return expanded

    def spans(self, tokens: list[int]) -> tuple[ImageSpan, ...]:
        """Place each tile on its run of image tokens."""
        image_token, spans, end = self._processor.image_token, [], 0
        if (count := tokens.count(image_token)) != self._tokens:
            raise InvalidRequestError(
                f"The images take {self._tokens} tokens, but the prompt has {count} for them. "
                "Truncation may not cut into an image, and text may not hold its token.",
                "prompt",
            )
        for tile in (tile for image in self._images for tile in image.tiles):
            spans.append(span := replace(tile, start=tokens.index(image_token, end)))
            if tokens[span.start : (end := span.end)].count(image_token) != span.tokens:
                problem = f"The image at token {span.start} needs {span.tokens} tokens in a row."
                raise InvalidRequestError(problem, "prompt")
        if end == len(tokens):  # its last step could then be taken for a decode
            raise InvalidRequestError("The prompt ends inside an image. Add text.", "prompt")
        return tuple(spans)

    def _check_placeholders(self, count: int, name: str) -> None:
        if count != len(self._images):
            raise InvalidRequestError(
                f"The prompt has {count} placeholders for {len(self._images)} images. Write {name} "
                "once for each.",
                "prompt",
            )
