"""Load balancing that takes the prefix caches into account."""

from collections import OrderedDict
from collections.abc import Sequence

from core.messages import EngineRequest

_REQUEST_COST_TOKENS = 128
"""Each request that a scheduler already has costs as much as this many uncached prompt tokens."""


class ReplicaRouter:
    """Chooses a scheduler for each request: the one with the fewest requests and the longest hit.

    It estimates each prefix cache from the prompts that it has sent there. A wrong estimate only
    costs time.
    """

    def __init__(self, pages: Sequence[int], page_size: int, prefix_caching: bool) -> None:
        self._pages, self._page_size = pages, page_size
        self._prefixes = [OrderedDict[int, None]() for _ in pages]
        self._tracks_prefixes = prefix_caching and len(pages) > 1

    def choose(
        self, request: EngineRequest, request_counts: Sequence[int], ready: Sequence[bool]
    ) -> int:
        """Return the scheduler's index. One that is not ready is chosen only if none is."""
        hashes = self._hashes(request) if self._tracks_prefixes else []

        def cost(scheduler: int) -> tuple[bool, int, int]:
            cached = self._prefixes[scheduler]
            hits = next((i for i, each in enumerate(hashes) if each not in cached), len(hashes))
            return (
                not ready[scheduler],
                request_counts[scheduler] * _REQUEST_COST_TOKENS - hits * self._page_size,
                len(cached),
            )

        best = min(range(len(request_counts)), key=cost)
        cached = self._prefixes[best]
        for each in reversed(hashes):  # like the real cache, evict a prompt's end first
            cached[each] = None
            cached.move_to_end(each)
        while len(cached) > self._pages[best]:
            cached.popitem(last=False)
        return best

    def _hashes(self, request: EngineRequest) -> list[int]:
        chain, size = [hash(request.salt)], self._page_size
        for end in range(size, len(request.prompt), size):
            chain.append(hash((chain[-1], *request.prompt[end - size : end])))
        return chain[1:]
