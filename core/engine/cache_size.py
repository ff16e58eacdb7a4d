"""How much memory the cache gets, and so how long and how many requests may be.

It is decided before the weights load. What was asked for and cannot fit is refused here.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from msgspec import Struct

from core.engine.cache_split import STATE, UNLIMITED, CacheSplit, Pages, RequestLimits
from core.errors import StartupError
from core.log import size
from core.settings import EngineSettings, flag
from core.step.cache_group import CacheGroup
from core.step.pages import cdiv

log = logging.getLogger(__name__)

_KIND_ORDER = ("full", "window", "compressed", "state")


@dataclass(frozen=True)
class MemoryBudget:
    """One device's memory, in bytes."""

    total: int
    available: int
    weights: int
    workspace: int
    page_bytes: Mapping[CacheGroup, int]
    """The size of one page of each group, over all of this rank's layers."""
    default_cache: Callable[[int], int]
    """The platform's share of the spare memory."""
    graphs: int = 0
    """How much of the workspace is for captured steps."""
    on_host: bool = False
    """Whether other programs need this memory too."""

    @property
    def spare(self) -> int:
        return self.available - self.weights - self.workspace

    @property
    def model_fits(self) -> bool:
        """Whether the weights leave room for any cache at all."""
        return self.spare >= sum(self.page_bytes.values())

    def nbytes(self, pages: Mapping[CacheGroup, int]) -> int:
        return sum(count * self.page_bytes.get(group, 0) for group, count in pages.items())


class CacheSize(Struct, frozen=True):
    """The outcome of sizing the cache."""

    groups: tuple[tuple[CacheGroup, int], ...]
    """Each group with its pages, not counting the null page."""
    max_len: int
    max_seqs: int

    @property
    def pages(self) -> Pages:
        return dict(self.groups)

    def tokens(self, page_size: int) -> int:
        """How many tokens it holds: those of the growing groups or, with none, of the first."""
        growing = [each for each in self.groups if each[0].grows] or self.groups[:1]
        return min(pages * group.tokens_per_page(page_size) for group, pages in growing)


def common_cache_size(sizes: Iterable[CacheSize], page_size: int) -> CacheSize:
    """The size that suits every rank of a replica, whose stages may have different groups.

    The first group is always a full or window one, since the model's own `Batch` describes it.
    """
    sizes, pages = list(sizes), Pages()
    for group, count in (item for each in sizes for item in each.groups):
        pages[group] = min(count, pages.get(group, count))
    max_len, max_seqs = min(each.max_len for each in sizes), min(each.max_seqs for each in sizes)
    if not any(group.kind in ("full", "window") for group in pages):
        # No layer uses this group, so it takes no memory.
        pages[CacheGroup()] = max_seqs * cdiv(max_len, page_size)
    order = sorted(pages, key=lambda g: (_KIND_ORDER.index(g.kind), g.window, g.ratio))
    return CacheSize(tuple((group, pages[group]) for group in order), max_len, max_seqs)


def size_cache(settings: EngineSettings, budget: MemoryBudget, limits: RequestLimits) -> CacheSize:
    """Size one rank's cache. Raises StartupError if what was asked for does not fit."""
    if not budget.model_fits:
        raise StartupError(
            f"A device needs {size(budget.weights)} for weights and {size(budget.workspace)} to "
            f"work in, but {size(budget.available)} of {size(budget.total)} is available."
        )
    split = CacheSplit(
        budget.page_bytes, limits, settings.enable_prefix_caching, settings.max_num_seqs or 1
    )
    if given_pages := settings.num_gpu_blocks_override:
        memory = _default_memory(budget, split.nbytes(split.minimum(given_pages)))
        pages, max_seqs = split.around(given_pages, memory)
    else:
        if (given_bytes := _given_memory(settings, budget)) is not None:
            memory = given_bytes
        else:
            needed = split.nbytes(split.minimum(split.longest if settings.max_model_len else 0))
            if not settings.max_model_len:  # leave room for tokens beside the requests' state
                needed += budget.default_cache(budget.spare) // 4
            memory = _default_memory(budget, needed)
            if budget.on_host:  # its memory has other uses than what no request could fill
                split = replace(split, max_full_pages=limits.max_seqs * split.longest)
        _check_room(settings, budget, split, memory)
        pages, max_seqs = split.divide(memory, length_is_required=bool(settings.max_model_len))

    cause = _deciding_flag(settings)
    if split.nbytes(pages) > budget.spare:
        raise StartupError(
            f"{cause} asks for a cache of {size(split.nbytes(pages))}, but only "
            f"{size(budget.spare)} is left beside the model. Lower it."
        )
    short = [g for g, count in pages.items() if g != STATE and count < limits.min_pages(g)]
    fits = min((pages[g] * g.tokens_per_page(limits.page_size) for g in short), default=UNLIMITED)
    if fits < limits.max_len and settings.max_model_len:
        needed = split.nbytes(split.minimum(split.longest))
        remedy = f"raise {cause}" if needed <= budget.spare else "free some memory"
        raise StartupError(
            f"--max-model-len {limits.max_len} needs a cache of {size(needed)}, but it gets "
            f"{size(split.nbytes(pages))}. Use --max-model-len {fits}, or {remedy}."
        )
    return CacheSize(tuple(pages.items()), min(limits.max_len, fits), max_seqs)


def _given_memory(settings: EngineSettings, budget: MemoryBudget) -> int | None:
    """The cache's bytes by --kv-cache-memory-bytes or --gpu-memory-utilization, if one is set."""
    if settings.kv_cache_memory_bytes:
        return settings.kv_cache_memory_bytes
    if share := settings.gpu_memory_utilization:
        allowed = int(budget.total * share) - budget.weights - budget.workspace
        return max(0, min(allowed, budget.spare))
    return None


def _default_memory(budget: MemoryBudget, needed: int) -> int:
    """The platform's default share, which is exceeded only as far as the given limits need."""
    return max(budget.default_cache(budget.spare), min(needed, budget.spare))


def _check_room(
    settings: EngineSettings, budget: MemoryBudget, split: CacheSplit, memory: int
) -> None:
    """Refuse a cache that could not hold one page of tokens beside the recurrent state."""
    if split.nbytes(split.minimum(1)) <= memory:
        return
    alone, cause = replace(split, min_seqs=1), _deciding_flag(settings)
    if (needed := alone.nbytes(alone.minimum(1))) > memory:
        raise StartupError(
            f"There is no room for one page of the cache ({size(needed)}) beside the model's "
            f"{size(budget.weights + budget.workspace)}. Raise {cause}."
        )
    state = split.minimum(1)[STATE] * split.page_bytes[STATE]
    _, affordable = alone.divide(memory, length_is_required=bool(settings.max_model_len))
    raise StartupError(
        f"--max-num-seqs {split.min_seqs} needs {size(state)} for recurrent state, but the whole "
        f"cache is {size(memory)}. Use --max-num-seqs {affordable}, or raise {cause}."
    )


def warn_of_lowered_limits(
    settings: EngineSettings, cache: CacheSize, limits: RequestLimits
) -> None:
    cause = _deciding_flag(settings)
    if cache.max_len < limits.max_len:
        log.warning(
            "--max-model-len is %d, which is what fits the cache, and not the model's %d. "
            "For more, raise %s.",
            *(cache.max_len, limits.max_len, cause),
        )
    if cache.max_seqs < limits.max_seqs:
        log.warning(
            "--max-num-seqs is %d, and not the platform's %d, since each request has a recurrent "
            "state. For more, set it, or raise %s.",
            *(cache.max_seqs, limits.max_seqs, cause),
        )


def _deciding_flag(settings: EngineSettings) -> str:
    """The flag that decides the size of the cache."""
    names = ("num_gpu_blocks_override", "kv_cache_memory_bytes")
    return flag(next((name for name in names if getattr(settings, name)), "gpu_memory_utilization"))
