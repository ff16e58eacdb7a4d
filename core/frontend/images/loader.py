"""Turns a request's images into tiles, within the server's limits."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from core.errors import ContextLengthError, InvalidRequestError, printable
from core.frontend.images.sources import Fetcher, ImageError, check_size, is_remote, read_data_url
from core.loading.image_processor import ImageProcessor
from core.loading.source import ModelSource
from core.messages import ImageSpan
from core.settings import EngineSettings

_CACHE_BYTES = 512 << 20
_MAX_DECODES = 8
"""How many images may be decoded at once. The largest take about a gigabyte each."""


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """An image as its model takes it."""

    tiles: tuple[ImageSpan, ...]
    """They have no place in a prompt yet."""
    expansion: tuple[int | str, ...]
    """The token ids and text that replace its placeholder."""

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)

    @property
    def nbytes(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


class ImageLoader:
    """Fetches, decodes and resizes images. Any thread may call it.

    A conversation sends its images again with every turn, so the latest results are kept.
    """

    def __init__(
        self, source: ModelSource, processor: ImageProcessor | None, settings: EngineSettings
    ) -> None:
        self.processor, self._settings = processor, settings
        self.refusal = source.vision if isinstance(source.vision, str) else ""
        """Why the model takes no images, or nothing if it takes them."""
        self._max_tokens = source.max_len
        self._cache: OrderedDict[bytes, ProcessedImage] = OrderedDict()  # by the file's hash
        self._cached_bytes, self._lock = 0, threading.Lock()
        self._decoding = threading.Semaphore(min(_MAX_DECODES, os.cpu_count() or 1))

    def on_engine_start(self, max_model_len: int, refusal: str) -> None:
        """Take note of what only the ranks could find out."""
        self._max_tokens, self.refusal = max_model_len, self.refusal or refusal

    def check_count(self, count: int, param: str) -> None:
        if self.refusal:
            raise InvalidRequestError(f"This model takes only text. {self.refusal}", param)
        if count > (limit := self._settings.max_images):
            message = f"The prompt has {count} images, and --limit-mm-per-prompt allows {limit}."
            raise InvalidRequestError(message, param)

    def load(self, sources: Sequence[Any], param: str) -> list[ProcessedImage]:
        """Each source is a URL, or what `decode` takes. An error names the request's `param`."""
        self.check_count(len(sources), param)
        settings, images, tokens = self._settings, list[ProcessedImage](), 0
        remote = [(number, each) for number, each in enumerate(sources) if is_remote(each)]
        try:
            fetcher = Fetcher(settings.allowed_media_domains, settings.max_image_bytes)
            fetched = fetcher.fetch(remote) if remote else {}
            for source in sources:
                images.append(self._load(fetched[source] if is_remote(source) else source))
                if (tokens := tokens + images[-1].tokens) > self._max_tokens:
                    problem = f"The images alone have {tokens} or more. Send fewer or smaller ones."
                    raise ContextLengthError(problem, param, tokens, self._max_tokens)
        except ImageError as error:
            number = (error.number or len(images)) + 1
            raise InvalidRequestError(f"Image {number} {error}", param) from None
        return images

    def _load(self, source: Any) -> ProcessedImage:
        if isinstance(source, str):
            source = read_data_url(source, self._settings.max_image_bytes)
        if not isinstance(source, bytes):
            return self._process(source)
        check_size(len(source), self._settings.max_image_bytes)
        key = hashlib.sha256(source).digest()
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        image = self._process(source)
        with self._lock:
            if self._cache.setdefault(key, image) is image:
                self._cached_bytes += image.nbytes
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return image

    def _process(self, source: Any) -> ProcessedImage:
        from core.frontend.images.decoding import decode

        assert self.processor
        with self._decoding:
            try:
                picture = decode(source, self._settings.max_image_pixels)
                tiles, expansion = self.processor.process(picture)
            except ValueError as error:
                raise ImageError(f"does not suit the model: {printable(str(error))}.") from None
        # The digest is that of the pixels that the model sees, whatever file they came from.
        pixels = [tile.pixels.tobytes() for tile in tiles]
        whole = hashlib.sha256(repr([(t.pixels.shape, t.grid) for t in tiles]).encode())
        for each in pixels:
            whole.update(each)
        digest, two_way = whole.digest(), self.processor.two_way
        spans = (
            ImageSpan(0, digest + index.to_bytes(2), tile.grid, tile.pixels.shape, own, two_way)
            for index, (tile, own) in enumerate(zip(tiles, pixels, strict=True))
        )
        return ProcessedImage(tuple(spans), tuple(expansion))
