from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from core.step.cache_group import CacheGroup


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
