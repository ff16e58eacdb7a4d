"""How a dimension is sharded among ranks.

Every rank gets the same width, so that all run the same kernels. Where its range is shorter, the
rest is zeros, which add nothing to the sum over ranks.
"""

import math
from dataclasses import dataclass

from core.parallel.group import Group


@dataclass(frozen=True)
class Share:
    """One rank's shard of a dimension: from `start` to `stop`, padded with zeros to `width`.

    The unit is whatever was split: rows, heads or experts.
    """

    start: int
    stop: int
    width: int
    grid: int = 0
    """Every rank's range begins at a multiple of this."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def __len__(self) -> int:
        return self.stop - self.start

    def __bool__(self) -> bool:
        return True

    def __mul__(self, n: int) -> "Share":
        return Share(self.start * n, self.stop * n, self.width * n, self.grid * n)

    def __add__(self, n: int) -> "Share":
        return Share(self.start + n, self.stop + n, self.width, math.gcd(self.grid, n))


def whole(size: int) -> Share:
    return Share(0, size, size)


def split(size: int, unit: int, group: Group) -> Share:
    """This rank's shard of `size`, in whole multiples of `unit`."""
    if group.size == 1:
        return whole(size)
    width = -(-size // (unit * group.size)) * unit
    return Share(min(group.rank * width, size), min((group.rank + 1) * width, size), width, width)


def split_heads(heads: int, kv_heads: int, group: Group) -> tuple[Share, Share]:
    """This rank's query heads, and the KV heads that they read. With fewer KV heads than ranks,
    each is copied to several, which divide its query heads."""
    per_kv_head = heads // kv_heads
    if kv_heads >= group.size:
        kv = split(kv_heads, 1, group)
        return kv * per_kv_head, kv
    copies = group.size // kv_heads
    first = min(group.rank // copies, kv_heads)
    own = split(per_kv_head, 1, Group(group.rank % copies, copies))
    start, stop = (min(first * per_kv_head + end, heads) for end in (own.start, own.stop))
    queries = Share(start, stop, own.width, math.gcd(per_kv_head, own.grid))
    return queries, Share(first, min(first + 1, kv_heads), 1, 1)
