"""Finding a program's request in a batch whose requests have different numbers of tokens."""

import math

import triton
import triton.language as tl


def block_count(tokens: int, requests: int, rows: int, block: int) -> int:
    """Enough blocks for any batch of that size, if a token has `rows` and no block has two
    requests. Request i begins at the block that this gives for the requests before it."""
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
    """The request, its first token, its number of tokens, and the block's first row within it.

    One wide load and a count, where a bisection would wait for memory at each of its steps.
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
