"""Decodes an image into the upright RGB picture that a person would see. It needs Pillow."""

import contextlib
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from core.errors import printable, summarize
from core.frontend.images.sources import ImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows many more, and reads some of them by running other programs."""
_MAX_SIDE = 65535


def decode(source: Any, max_pixels: int) -> Image.Image:
    """Takes a file's bytes, a Pillow image, or an array of bytes [height, width, colours].

    The size in a file's header is checked before any pixel is decoded.
    """
    try:
        image = _open(source)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        if not 0 < min(image.size) <= max(image.size) <= _MAX_SIDE:
            raise ImageError(f"is {image.width} by {image.height}. A side is 1 to {_MAX_SIDE}.")
        image.load()  # of an animation, the first frame
        with contextlib.suppress(Exception):  # damaged metadata does not spoil the pixels
            image = ImageOps.exif_transpose(image)
        return _to_rgb(image)
    except ImageError:
        raise
    except Image.DecompressionBombError:
        limit = f"--max-image-pixels, {max_pixels}"
        raise ImageError(f"has more pixels than {limit}. Scale it down.") from None
    except UnidentifiedImageError:
        raise ImageError(f"is in none of the formats {', '.join(_FORMATS)}.") from None
    except Exception as error:  # a decoder may raise anything about a damaged file
        raise ImageError(f"cannot be decoded: {printable(summarize(error)[:200])}.") from None


def _open(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if isinstance(source, np.ndarray) and source.dtype == np.uint8:
        return Image.fromarray(source)
    kinds = "a URL, a file's bytes, a Pillow image or a NumPy array of bytes"
    raise ImageError(f"should be {kinds}, not a {type(source).__name__}.")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    # Under a transparent pixel lies any colour, and often that of the drawing itself.
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
