"""Adds images to a step's batch: their embeddings, their rope, and their two-way attention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.layers import VisionTower
from core.messages import ImageSpan
from core.platforms import Platform, Stream
from core.step.batch import Batch, ImageEmbeddings
from core.step.images import Spans, overlapping
from core.step.schedule import SchedulerOutput
from core.worker.input_builder import StepInputs


class _Chunk(NamedTuple):
    """A request's tokens in one step, of which some belong to images."""

    row: int
    spans: Spans
    start: int
    end: int
    """The positions of the tokens in the request."""
    first: int
    """The index of the first in the batch."""

    def parts(self) -> Iterator[tuple[ImageSpan, slice, range]]:
        """Each image, with the tokens that the chunk has of it and their indices in the batch."""
        for span in overlapping(self.spans, self.start, self.end):
            start, end = max(span.start, self.start), min(span.end, self.end)
            shift = self.first - self.start
            yield (
                span,
                slice(start - span.start, end - span.start),
                range(start + shift, end + shift),
            )


def rope_offset(spans: Spans, position: int) -> int:
    """What multimodal rope adds to the position of a token of text. An image takes up only as many
    positions as its longer side has tokens."""
    return sum(max(span.grid) - span.tokens for span in spans if span.end <= position)


def rope_coordinates(spans: Spans, start: int, end: int) -> np.ndarray:
    """Return the positions [tokens, 3] of a request's tokens on the axes of multimodal rope."""
    positions = np.arange(start, end)
    coordinates = (positions + rope_offset(spans, start))[:, None].repeat(3, axis=1)
    for span in overlapping(spans, start, end):
        inside = (span.start <= positions) & (positions < span.end)
        rows, columns = np.divmod(positions[inside] - span.start, span.grid[1])
        origin = span.start + rope_offset(spans, span.start)
        coordinates[inside] = origin + np.stack([np.zeros_like(rows), rows, columns], axis=1)
        coordinates[positions >= span.end] += max(span.grid) - span.tokens
    return coordinates


class ImageInputs:
    """Keeps each running request's images until its prefill has passed them.

    An image is encoded in the step that first needs it, and that step runs eagerly. Steps with no
    image's tokens run from graphs as ever, whatever their requests' prompts held.
    """

    def __init__(self, tower: VisionTower, platform: Platform, stream: Stream, rows: int) -> None:
        self._tower, self._platform, self._stream = tower, platform, stream
        self._spans: dict[int, Spans] = {}  # by row
        self._rope_offsets = platform.zeros((rows,), torch.int32)
        self._host_offsets = [0] * rows

    @property
    def fill_rope_positions(self) -> Callable[[Batch], None] | None:
        """For multimodal rope: the function that gives every batch its `rope_positions`."""
        if not self._tower.rotary:
            return None
        site, offsets = self._tower.offset_site, self._rope_offsets
        return lambda batch: site.run(batch, offsets)

    def add_to(self, inputs: StepInputs, scheduled: SchedulerOutput) -> StepInputs:
        """Enter the step's new requests, and return its inputs with any images' tokens in place."""
        for new in scheduled.admissions:
            self._advance(new.row, new.images, new.computed)
        if not scheduled.image_chunks:
            return inputs
        rows, counts = scheduled.rows, scheduled.token_counts
        firsts = [0, *accumulate(counts)]
        chunks = [
            _Chunk(rows[i], self._spans[rows[i]], start, start + counts[i], firsts[i])
            for i, start in scheduled.image_chunks
        ]
        for chunk in chunks:
            self._advance(chunk.row, chunk.spans, chunk.end)

        batch, ends = inputs.batch, self._span_ends(chunks, len(inputs.batch.slots))
        groups = {group: replace(own, span_ends=ends) for group, own in batch.groups.items()}
        images = self._embeddings(chunks) if self._tower.held else None
        batch = replace(batch, images=images, span_ends=ends, groups=groups)

        def fill() -> None:
            inputs.fill()
            for chunk in chunks if self._tower.rotary else ():
                self._write_rope(chunk, batch)

        return inputs._replace(batch=batch, fill=fill)

    def profile_run(self) -> None:
        """Take as much memory as serving can: encode the largest image beside a full cache."""
        tower, spec = self._tower, self._tower.spec
        if tower.held:
            pixels = bytes(math.prod(spec.largest_shape))
            largest = ImageSpan(0, b"", spec.largest_grid, spec.largest_shape, pixels)
            width = tower.config.text_config["hidden_size"]
            cache = self._platform.zeros((tower.max_cached_tokens, width), tower.dtype)
            tower.embeddings(largest, self._stream)
            tower.cache.clear()
            del cache

    def _advance(self, row: int, spans: Spans, position: int) -> None:
        """Take note that a row's next token is at that position."""
        if spans and spans[-1].end > position:
            self._spans[row] = spans
        else:
            self._spans.pop(row, None)
        if (
            self._tower.rotary
            and (offset := rope_offset(spans, position)) != self._host_offsets[row]
        ):
            self._host_offsets[row] = offset
            self._rope_offsets[row].fill_(offset)

    def _embeddings(self, chunks: list[_Chunk]) -> ImageEmbeddings:
        parts = [part for chunk in chunks for part in chunk.parts()]
        values = [self._tower.embeddings(span, self._stream)[own] for span, own, _ in parts]
        indices = np.array([index for *_, indices in parts for index in indices], np.int64)
        return ImageEmbeddings(self._stream.upload(indices), torch.cat(values))

    def _span_ends(self, chunks: list[_Chunk], tokens: int) -> Tensor | None:
        if not self._tower.spec.two_way:
            return None
        ends = np.zeros(tokens, np.int32)
        for span, _, indices in (part for chunk in chunks for part in chunk.parts()):
            ends[indices.start : indices.stop] = span.end
        return self._stream.upload(ends)

    def _write_rope(self, chunk: _Chunk, batch: Batch) -> None:
        """No row of the rope table suits a token of an image, whose pairs turn by three different
        positions. So each token of the chunk gets a spare row, gathered from those three."""
        rotary, count = self._tower.rotary, chunk.end - chunk.start
        assert rotary
        assert batch.rope_positions is not None
        table, first = rotary.table, rotary.first_spare_row + chunk.first
        coordinates = rope_coordinates(chunk.spans, chunk.start, chunk.end)
        by_column = np.ascontiguousarray(coordinates[:, 2 * rotary.axes])  # cosines, then sines
        table[first : first + count] = table.gather(0, self._stream.upload(by_column))
        spare_rows = np.arange(first, first + count, dtype=np.int32)
        self._stream.upload_into(
            batch.rope_positions[chunk.first : chunk.first + count], spare_rows
        )
