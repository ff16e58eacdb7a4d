"""Kernels from AMD's aiter library. Its API changes between releases, so each module imports only
what its own kernel needs, and passes optional arguments by keyword."""

from typing import Any

# The head counts for which aiter has assembly that decodes one token a request with split keys.
_SPLIT_HEADS = {"gfx942": (8, 16, 32, 128), "gfx950": (8, 16, 32, 64, 128)}
_PERSISTENT_QUERIES = 4


def mla_mode(spec: Any, target: str, queries: int) -> str | None:
    """Which of aiter's MLA kernels take so many tokens a request: "split", "persistent" or None."""
    if queries == 1 and spec.cache.dtype == "bfloat16" and spec.heads in _SPLIT_HEADS[target]:
        return "split"
    fits = queries <= _PERSISTENT_QUERIES and spec.heads in range(16, 129, 16)
    return "persistent" if fits else None
