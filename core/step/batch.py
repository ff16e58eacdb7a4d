from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from core.step.cache_group import CacheGroup


class Prefill(NamedTuple):
    """The lengths of one request's chunk of a prompt, as the host knows them."""

    tokens: int
    context_len: int
    """Its length, including this step's tokens."""


class ImageEmbeddings(NamedTuple):
    """The tokens of a step that stand for images, and the embeddings that they take."""

    indices: Tensor  # [count], int64
    values: Tensor  # [count, hidden]


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of one step, request after request. Every tensor is int32 and on the device.

    `slots` and `page_table` belong to one cache group. A `CachingLayer` is always called with the
    batch of its own group.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each is cached: page * page_size + offset
    query_starts: Tensor  # [requests + 1], each request's first token in the above
    context_lens: Tensor  # [requests], each one's length, including this step's tokens
    rows: Tensor  # [requests], each request's row of the page table
    page_table: Tensor  # [rows, pages]
    initial_slots: Tensor | None = None  # [requests], for recurrent state: the slot to start from
    groups: Mapping[CacheGroup, "Batch"] = field(default_factory=dict)  # the other groups' batches
    prefills: tuple[Prefill, ...] | None = None
    """The last requests of the batch, which run prompts. Those before them decode, all with the
    same number of tokens, and only the device knows their lengths. None if nothing is known.

    A backend may depend on them, since its call is not captured. One that sets `splits_itself` may
    read them only within `outside_graph`.
    """

    rope_positions: Tensor | None = None
    """For multimodal rope: each token's row of the rope table [tokens], in place of `positions`."""
    span_ends: Tensor | None = None
    """For layers that are `two_way`: the end of each token's image [tokens], or 0 for text. A token
    sees the positions before that, as well as those up to its own. None if all are text."""
    images: ImageEmbeddings | None = None
    """None in a step with no images. A step that has them is never captured."""

    def with_images(self, embeddings: Tensor) -> Tensor:
        """Return the tokens' embeddings, with those of images in place of their placeholders'."""
        if self.images is None:
            return embeddings
        return embeddings.index_copy(0, self.images.indices, self.images.values)

    def outside_graph(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(batch, *args)`. If a step with prefills is being captured, the call
        stays outside the graph, and each replay makes it with the batch of its own step."""
        return function(self, *args)

    def split(self) -> "tuple[Batch | None, Batch | None]":
        """Return the decodes and the prefills as batches of their own, or None for a kind that is
        absent. Requests of an unknown kind count as decodes."""
        if not self.prefills:
            return self, None
        count = len(self.rows) - len(self.prefills)
        if not count:
            return None, self
        tokens = len(self.slots) - sum(each.tokens for each in self.prefills)
        decodes = self._part(slice(count), slice(tokens), self.query_starts[: count + 1], ())
        starts = self.query_starts[count:] - tokens
        return decodes, self._part(slice(count, None), slice(tokens, None), starts, self.prefills)

    def _part(
        self, requests: slice, tokens: slice, starts: Tensor, prefills: tuple[Prefill, ...]
    ) -> "Batch":
        return Batch(
            *(self.token_ids[tokens], self.positions[tokens], self.slots[tokens], starts),
            *(self.context_lens[requests], self.rows[requests], self.page_table),
            initial_slots=None if self.initial_slots is None else self.initial_slots[requests],
            prefills=prefills,
            span_ends=None if self.span_ends is None else self.span_ends[tokens],
        )


def find_prefills(counts: Sequence[int], lengths: Sequence[int]) -> tuple[Prefill, ...]:
    """Return `Batch.prefills` for requests with those tokens and context lengths. Leading requests
    with one token count as decodes, and their lengths are not read."""
    first = next((index for index, count in enumerate(counts) if count > 1), len(counts))
    return tuple(map(Prefill, counts[first:], lengths[first:]))
