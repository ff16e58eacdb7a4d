"""Works out which bytes of which prefill ranks make up one decode rank's pages.

The servers may differ in TP and PP size. Tensors are matched by their layers' names. Where TP
shards them differently, a page is cut along the one axis whose length differs, which is the heads'.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np
from msgspec import Struct

from core.connectors.nixl.agent import AgentAddress, TransferError
from core.parallel.shares import Share


class TensorLayout(Struct, frozen=True, array_like=True):
    """One cache tensor of one rank."""

    group: int
    format: str
    """Its backend's layout, its dtype and its scale, on which the two servers must agree."""
    shape: tuple[int, ...]
    """The shape of one page."""
    itemsize: int
    shares: tuple[Share, ...] | None
    """As `CachingLayer.cache_shares`."""
    address: int

    @property
    def page_bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class RankLayout(Struct, frozen=True):
    """All the cache tensors of one rank, by the names of their layers and their own."""

    agent: AgentAddress
    tp_rank: int
    tp_size: int
    tensors: dict[str, TensorLayout]


@dataclass(frozen=True)
class ReadPlan:
    """How to read pages of one cache group into a buffer.

    The buffer holds each tensor's pages together, tensor after tensor, so that pages which are
    neighbours on the prefiller move as one run.
    """

    tensor_bytes: list[int]
    """The size of a page of each of this rank's tensors."""
    pieces: dict[int, np.ndarray]
    """By prefill rank, a row for each contiguous piece of a page: its address in the prefiller's
    page 0 and the size of such a page; the bytes in a page of all our earlier tensors; its offset
    in our page and the size of ours; and its length."""

    @property
    def has_padding(self) -> bool:
        """Whether some bytes, those of heads that only pad a shard, come from nowhere."""
        return sum(each[:, -1].sum() for each in self.pieces.values()) < sum(self.tensor_bytes)

    def runs(self, rank: int, pages: Sequence[int], buffer: int) -> np.ndarray:
        """Rows of a remote address, a local address and a length, for the prefiller's `pages`."""
        first, remote_size, earlier, offset, size, length = self.pieces[rank].T[:, :, None]
        remote = (first + remote_size * np.array(pages)).ravel()
        local = (buffer + earlier * len(pages) + offset + size * np.arange(len(pages))).ravel()
        lengths = length.repeat(len(pages))
        joined = (np.diff(remote) == lengths[:-1]) & (np.diff(local) == lengths[:-1])
        starts = np.flatnonzero(np.r_[True, ~joined])
        return np.stack([remote[starts], local[starts], np.add.reduceat(lengths, starts)], axis=1)


def plan_reads(own: RankLayout, remote: Sequence[RankLayout], group: int) -> ReadPlan:
    """Raises TransferError if the prefiller's pages cannot serve this rank."""
    tensors = {name: each for name, each in own.tensors.items() if each.group == group}
    sizes = [each.page_bytes for each in tensors.values()]
    # Where several ranks have the same bytes, each of ours prefers another, to spread the load.
    ranks = sorted(enumerate(remote), key=lambda r: (r[1].tp_rank - own.tp_rank) % r[1].tp_size)
    pieces = defaultdict(list)
    for (name, ours), earlier in zip(tensors.items(), accumulate(sizes, initial=0), strict=False):
        theirs = {number: rank.tensors[name] for number, rank in ranks if name in rank.tensors}
        _check_formats(name, ours, [*theirs.values()])
        if ours.shares is None and remote[0].tp_size != own.tp_size:
            raise TransferError(f"{name} does not say how TP shards it, so -tp must be equal")
        for number, source, offset, length in _pieces(name, ours, theirs):
            there = (theirs[number].address + source, theirs[number].page_bytes)
            pieces[number].append((*there, earlier, offset, ours.page_bytes, length))
    return ReadPlan(sizes, {number: np.array(rows, np.int64) for number, rows in pieces.items()})


def _check_formats(name: str, ours: TensorLayout, theirs: list[TensorLayout]) -> None:
    if not theirs:
        raise TransferError(f"it has no cache for {name}, so give both the same drafter")
    for each in theirs:
        if (each.group, each.format) != (ours.group, ours.format):
            raise TransferError(
                f"it stores {name} as {each.format} and this server as {ours.format}, so give both "
                "the same platform, --kernel and --kv-cache-dtype"
            )


def _pieces(
    name: str, ours: TensorLayout, theirs: dict[int, TensorLayout]
) -> Iterator[tuple[int, int, int, int]]:
    """Yield a prefill rank, an offset in its page, an offset in ours and a length, in bytes."""
    for number, each in theirs.items():
        if (each.shape, _spans(each)) == (ours.shape, _spans(ours)):
            yield number, 0, 0, ours.page_bytes
            return
    if ours.shares and not _spans(ours):  # all its heads are padding
        return
    sample = next(iter(theirs.values()))
    axis = _sharded_axis(name, ours, sample)
    unit = math.prod(ours.shape[axis + 1 :]) * ours.itemsize
    sources = [(number, span) for number, each in theirs.items() for span in _spans(each)]
    for outer, (start, stop, place) in product(range(math.prod(ours.shape[:axis])), _spans(ours)):
        while start < stop:
            found = next(((n, span) for n, span in sources if span[0] <= start < span[1]), None)
            if not found:
                raise TransferError(f"none of its ranks has part {start} of {name}")
            number, (first, last, their_place) = found
            count = min(stop, last) - start
            source = outer * sample.shape[axis] + their_place + start - first
            yield number, source * unit, (outer * ours.shape[axis] + place) * unit, count * unit
            start, place = start + count, place + count


def _spans(tensor: TensorLayout) -> list[tuple[int, int, int]]:
    """Each range of the sharded dimension that a tensor holds, and where along its axis."""
    shares = tensor.shares or ()
    places = accumulate((share.width for share in shares), initial=0)
    return [(s.start, s.stop, place) for s, place in zip(shares, places, strict=False) if len(s)]


def _sharded_axis(name: str, ours: TensorLayout, theirs: TensorLayout) -> int:
    widths = tuple(sum(share.width for share in each.shares or ()) for each in (ours, theirs))
    if len(ours.shape) == len(theirs.shape):
        lengths: list[tuple[int, ...]] = [*zip(ours.shape, theirs.shape, strict=True)]
        if [pair for pair in lengths if pair[0] != pair[1]] == [widths]:
            return lengths.index(widths)
    raise TransferError(
        f"its pages of {name} have the shape {theirs.shape} and this server's {ours.shape}, so "
        "give both the same kind of device, --block-size and -tp"
    )
