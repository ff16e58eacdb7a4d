from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, request after request. Every tensor is int32 and on the device."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each is cached: page * page_size + offset
    query_starts: Tensor  # [requests + 1], each request's first token in the above
    context_lens: Tensor  # [requests], tokens cached once this step's are
    rows: Tensor  # [requests], each request's row of the page table
    page_table: Tensor  # [rows, pages]
