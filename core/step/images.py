"""Where a prompt's images lie among its tokens, and what follows from that. Imports no torch."""

import bisect
from collections.abc import Sequence

from msgspec import Struct, structs

from core.messages import ImageSpan

Spans = Sequence[ImageSpan]
"""A prompt's images, in order."""


class VisionSpec(Struct, frozen=True):
    """What the ranks need to know of a model's image processor."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    """For each colour: the tower takes a pixel's byte times `scale`, plus `shift`."""
    largest_shape: tuple[int, ...]
    largest_grid: tuple[int, int]
    """The `ImageSpan.shape` and `ImageSpan.grid` of an image with the most tokens."""
    two_way: bool

    @property
    def max_tokens(self) -> int:
        return self.largest_grid[0] * self.largest_grid[1]


def overlapping(spans: Spans, start: int, end: int) -> Spans:
    """The images that have a token at any position from `start` up to `end`."""
    first = bisect.bisect_right(spans, start, key=lambda span: span.end)
    return spans[first : bisect.bisect_left(spans, end, key=lambda span: span.start)]


def page_key(spans: Spans, start: int, end: int) -> bytes:
    """What joins the hash of those tokens: every image has the same placeholder tokens."""
    return b"".join(each.digest + each.start.to_bytes(4) for each in overlapping(spans, start, end))


def two_way_span(spans: Spans, boundary: int) -> ImageSpan | None:
    """The image that forbids a chunk to end there, as its tokens must see those that follow."""
    inside = overlapping(spans, boundary, boundary)
    return inside[0] if inside and inside[0].two_way else None


def without_cached_pixels(spans: Spans, cached: int) -> list[ImageSpan]:
    """The spans of a request whose first `cached` tokens need not be computed."""
    return [structs.replace(each, pixels=b"") if each.end <= cached else each for each in spans]
