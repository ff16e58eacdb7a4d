"""Load balancing that takes the prefix caches into account."""

from collections import OrderedDict
from collections.abc import Sequence

from core.messages import EngineRequest
from core.step.images import page_key

_REQUEST_COST_TOKENS = 128
"""Each request that a scheduler already has costs as much as this many uncached prompt tokens."""
_EXTRA_REQUESTS, _EXTRA_SHARE = 4, 0.25
"""However long its prefix hit, a scheduler is passed over once it has this many requests, plus this
share, more than the least loaded one."""


class ReplicaRouter:
    """Chooses each prompt's scheduler: of those with few requests, the one with the longest hit.

    It estimates each prefix cache from the prompts that it has sent there. A wrong estimate only
    costs time.
    """

    def __init__(self, pages: Sequence[int], page_size: int, prefix_caching: bool) -> None:
        self._pages, self._page_size = pages, page_size
        self._prefixes = [OrderedDict[int, None]() for _ in pages]
        self._tracks_prefixes = prefix_caching and len(pages) > 1

    def choose(
        self, request: EngineRequest, request_counts: Sequence[int], candidates: Sequence[int]
    ) -> int:
        """Return the index of a scheduler, which is one of the `candidates`."""
        hashes = self._hashes(request) if self._tracks_prefixes else []
        fewest = min(request_counts[each] for each in candidates)
        too_many = fewest * (1 + _EXTRA_SHARE) + _EXTRA_REQUESTS

        def cost(scheduler: int) -> tuple[int, int]:
            cached = self._prefixes[scheduler]
            hits = next((i for i, each in enumerate(hashes) if each not in cached), len(hashes))
            load = request_counts[scheduler] * _REQUEST_COST_TOKENS
            return load - hits * self._page_size, len(cached)

        best = min((each for each in candidates if request_counts[each] < too_many), key=cost)
        cached = self._prefixes[best]
        for each in reversed(hashes):  # like the real cache, evict a prompt's end first
            cached[each] = None
            cached.move_to_end(each)
        while len(cached) > self._pages[best]:
            cached.popitem(last=False)
        return best

    def forget(self, scheduler: int) -> None:
        """Take note that a scheduler has lost its cache."""
        self._prefixes[scheduler].clear()

    def _hashes(self, request: EngineRequest) -> list[int]:
        chain, size = [hash(request.salt)], self._page_size
        for end in range(size, len(request.prompt), size):
            images = page_key(request.images, end - size, end) if request.images else b""
            chain.append(hash((chain[-1], images, *request.prompt[end - size : end])))
        return chain[1:]
