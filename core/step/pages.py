"""Arithmetic that the scheduler and the cache's sizing share."""


def cdiv(dividend: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-dividend // divisor)
