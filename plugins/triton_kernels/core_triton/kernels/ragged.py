"""Finding a program's request in a batch whose requests have different numbers of tokens."""

import math

import triton
import triton.language as tl


def block_count(tokens: int, requests: int, rows: int, block: int) -> int:
    """An upper bound on a batch's blocks, if each token has `rows` rows and no block spans two
    requests. A request's first block is this bound for the requests before it."""
    return (tokens * rows + requests * (block - math.gcd(rows, block))) // block


@triton.jit
def find_request(
    query_starts: tl.tensor,
    requests: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SLACK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's request, that request's first token and token count, and the block's first row.

    It counts over one wide load, because a binary search would wait for memory at every step.
    """
    request = -1
    for chunk in range(0, requests, 256):
        index = chunk + tl.arange(0, 256)
        starts = tl.load(query_starts + index, index < requests, 0)
        begun = (index < requests) & ((starts * ROWS + index * SLACK) // BLOCK <= block)
        request += tl.sum(begun.to(tl.int32), 0)
    first = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - first
    return request, first, count, (block - (first * ROWS + request * SLACK) // BLOCK) * BLOCK
