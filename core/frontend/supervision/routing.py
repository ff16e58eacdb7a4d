"""Which cache a request goes to: the one where it waits least and has least to compute."""

from collections import OrderedDict
from collections.abc import Sequence

from core.messages import EngineRequest

_REQUEST_COST = 128
"""A request that is already there counts as so many prompt tokens."""


class ReplicaRouter:
    """Guesses at each cache from the prompts that it sent there. A wrong guess costs only time."""

    def __init__(self, pages: Sequence[int], page_size: int, prefix_caching: bool) -> None:
        self._pages, self._page_size = pages, page_size
        self._prefixes = [OrderedDict[int, None]() for _ in pages]
        self._remembers = prefix_caching and len(pages) > 1

    def choose(self, request: EngineRequest, loads: Sequence[int], ready: Sequence[bool]) -> int:
        hashes = self._hashes(request) if self._remembers else []

        def cost(cache: int) -> tuple[bool, int, int]:
            known = self._prefixes[cache]
            hits = next((i for i, each in enumerate(hashes) if each not in known), len(hashes))
            return (
                not ready[cache],
                loads[cache] * _REQUEST_COST - hits * self._page_size,
                len(known),
            )

        best = min(range(len(loads)), key=cost)
        known = self._prefixes[best]
        for each in reversed(hashes):  # as the cache evicts: a prompt's end before its beginning
            known[each] = None
            known.move_to_end(each)
        while len(known) > self._pages[best]:
            known.popitem(last=False)
        return best

    def _hashes(self, request: EngineRequest) -> list[int]:
        chain, size = [hash(request.salt)], self._page_size
        for end in range(size, len(request.prompt), size):
            chain.append(hash((chain[-1], *request.prompt[end - size : end])))
        return chain[1:]
