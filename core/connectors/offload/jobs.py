"""What the scheduler's half of the offloading connector asks of every rank.

A job that is answered gets a byte for each of its pages: 1 if it succeeded there, and otherwise 0.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from core.connectors import Page

Key = tuple[int, bytes]
"""A cache group's number and a page's hash."""

_RUN_BYTES = 32 << 20


class Keep(Struct, tag=True):
    """Copy pages from the device to host memory, after freeing others there. Not answered."""

    pages: list[Page]
    dropped: list[Key]


class Save(Struct, tag=True):
    """Write pages to disk. One that is not on the device is in host memory."""

    pages: list[Page]


class Touch(Struct, tag=True):
    """Mark pages on disk as just used. It fails for those that are not there."""

    pages: list[Page]


class Restore(Struct, tag=True):
    """Fill pages on the device, from host memory or else from disk."""

    pages: list[Page]


Job = Keep | Save | Touch | Restore


def key_of(page: Page) -> Key:
    return page.group, page.digest


def runs(pages: Iterable[Page], page_bytes: Sequence[int]) -> Iterator[list[Page]]:
    """Split pages into the lists that are copied at once: of one group, and of a bounded size."""
    by_group: dict[int, list[Page]] = {}
    for each in pages:
        by_group.setdefault(each.group, []).append(each)
    for group, own in by_group.items():
        count = max(1, _RUN_BYTES // max(1, page_bytes[group]))
        yield from (own[start : start + count] for start in range(0, len(own), count))


def succeeded(pages: Sequence[Page], replies: Sequence[bytes]) -> tuple[list[Page], list[Page]]:
    """Split a job's pages into those that succeeded on every rank, and the others."""
    good, bad = list[Page](), list[Page]()
    for each, *verdicts in zip(pages, *replies, strict=True):
        (good if all(verdicts) else bad).append(each)
    return good, bad
