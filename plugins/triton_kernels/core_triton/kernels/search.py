"""Finding where a top-k or top-p cut falls, without sorting."""

import triton
import triton.language as tl


@triton.jit
def cutoff(
    values: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    maximum: tl.tensor,
    target: tl.tensor,
    inverse_temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest bound, from `low` up, at or above which the values weigh `target` or more.

    A value weighs exp((value - maximum) * inverse_temperature). With an inverse temperature of 0,
    the target is therefore a count. Each pass halves the interval and then shrinks it to values
    that occur, so about ten passes are needed.
    """
    high = maximum
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        weight = tl.full((BLOCK,), 0, tl.float32)
        above = tl.full((BLOCK,), float("inf"), tl.float32)
        below = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, count, BLOCK):
            index = start + tl.arange(0, BLOCK)
            x = tl.load(values + index, index < count, float("-inf"))
            kept = x >= pivot
            weight += tl.where(
                kept, tl.exp((tl.maximum(x, pivot) - maximum) * inverse_temperature), 0.0
            )
            above = tl.where(kept, tl.minimum(above, x), above)
            below = tl.where(x < pivot, tl.maximum(below, x), below)
        if tl.sum(weight, 0) >= target:
            low = tl.minimum(tl.min(above, 0), high)
        else:
            high = tl.max(below, 0)
    return low
