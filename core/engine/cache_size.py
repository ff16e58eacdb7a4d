"""How the cache's memory is divided among its groups, and so how long a request may be.

Recurrent state and windows are bounded by the number of requests, so they are sized first. The
groups that grow with a request's length get the rest.
"""

import bisect
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from msgspec import Struct

from core.errors import StartupError
from core.log import size
from core.scheduler.checkpoints import rolling_step
from core.settings import EngineSettings, flag
from core.step.cache_group import CacheGroup
from core.step.lookahead import decode_tokens, max_overrun

log = logging.getLogger(__name__)

Pages = dict[CacheGroup, int]

_STATE = CacheGroup("state")
_KIND_ORDER = ("full", "window", "compressed", "state")
_CHECKPOINTS_PER_REQUEST = 4  # its prompt's end, a branch point, and the last two of its answer
_FEWEST_PER_REQUEST = 2  # with fewer, running requests evict those of finished conversations
_SHORT_REQUEST = 2048  # tokens; windows get enough to fill the growing groups with such requests
_UNLIMITED = 1 << 40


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


@dataclass(frozen=True)
class Demand:
    """The limits on requests that a cache is sized for."""

    max_len: int
    max_seqs: int
    max_batched_tokens: int
    page_size: int
    lookahead: int = 0

    def request_pages(self, group: CacheGroup, length: int, chunk: int = 0) -> int:
        """The most pages that a request of `length` tokens holds, as it runs `chunk` more."""
        if group.kind == "state":
            return decode_tokens(self.lookahead)
        pages = -(-length // group.tokens_per_page(self.page_size))
        if group.grows:
            return pages
        in_reach = -(-(group.window + chunk + max_overrun(self.lookahead)) // self.page_size)
        return min(pages, in_reach + rolling_step(self.page_size) + 2)

    def fewest_pages(self, group: CacheGroup) -> int:
        """The pages with which one request of the greatest length can run alone."""
        return self.request_pages(group, self.max_len, self.max_batched_tokens)


class CacheSize(Struct, frozen=True):
    """The outcome of sizing the cache."""

    groups: tuple[tuple[CacheGroup, int], ...]
    """Each group with its pages, not counting the null page."""
    max_len: int
    max_seqs: int

    @property
    def pages(self) -> Pages:
        return dict(self.groups)


def smallest(sizes: Iterable[CacheSize], page_size: int) -> CacheSize:
    """The size that suits every rank of a replica, whose stages may have different groups.

    The first group is always a full or window one, since the model's own `Batch` describes it.
    """
    sizes, pages = list(sizes), Pages()
    for group, count in (item for each in sizes for item in each.groups):
        pages[group] = min(count, pages.get(group, count))
    max_len, max_seqs = min(each.max_len for each in sizes), min(each.max_seqs for each in sizes)
    if not any(group.kind in ("full", "window") for group in pages):  # it then takes no memory
        pages[CacheGroup()] = max_seqs * -(-max_len // page_size)
    order = sorted(pages, key=lambda g: (_KIND_ORDER.index(g.kind), g.window, g.ratio))
    return CacheSize(tuple((group, pages[group]) for group in order), max_len, max_seqs)


def size_cache(settings: EngineSettings, budget: MemoryBudget, demand: Demand) -> CacheSize:
    """Divide one rank's spare memory. Raises StartupError if what was asked for does not fit."""
    fixed, cause = budget.weights + budget.workspace, _deciding_flag(settings)
    if not budget.model_fits:
        raise StartupError(
            f"A device needs {size(budget.weights)} for weights and {size(budget.workspace)} to "
            f"work in, but {size(budget.available)} of {size(budget.total)} is available."
        )
    one_request = budget.nbytes({group: demand.fewest_pages(group) for group in budget.page_bytes})
    promised = _promised_bytes(settings, budget, demand)
    memory = _cache_memory(settings, budget, demand, promised)
    pages, max_seqs = _size_state(settings, budget, demand, memory, promised)
    rest = memory - budget.nbytes(pages)
    pages |= _size_paged(settings, budget, replace(demand, max_seqs=max_seqs), rest)

    if budget.nbytes(pages) > budget.spare:
        raise StartupError(
            f"{cause} asks for a cache of {size(budget.nbytes(pages))}, but only "
            f"{size(budget.spare)} is left beside the model. Lower it."
        )
    if (rest < 0 and not settings.num_gpu_blocks_override) or not all(pages.values()):
        raise StartupError(
            f"There is no room for one page of the cache ({size(sum(budget.page_bytes.values()))}) "
            f"beside the model's {size(fixed)}. Raise {cause}."
        )
    short = (g for g, count in pages.items() if g != _STATE and count < demand.fewest_pages(g))
    fits = min((pages[g] * g.tokens_per_page(demand.page_size) for g in short), default=_UNLIMITED)
    if fits < demand.max_len and settings.max_model_len:
        remedy = f"raise {cause}" if one_request <= budget.spare else "free some memory"
        raise StartupError(
            f"--max-model-len {demand.max_len} needs a cache of {size(one_request)}, but it gets "
            f"{size(budget.nbytes(pages))}. Use --max-model-len {fits}, or {remedy}."
        )
    return CacheSize(tuple(pages.items()), min(demand.max_len, fits), max_seqs)


def _promised_bytes(settings: EngineSettings, budget: MemoryBudget, demand: Demand) -> int:
    """What the paged groups must get, because of a length or a number of pages that was given."""
    if settings.num_gpu_blocks_override:
        return budget.nbytes(_size_paged(settings, budget, demand, budget.spare))
    paged = [group for group in budget.page_bytes if group != _STATE and settings.max_model_len]
    return budget.nbytes({group: demand.fewest_pages(group) for group in paged})


def _cache_memory(
    settings: EngineSettings, budget: MemoryBudget, demand: Demand, promised: int
) -> int:
    if not settings.num_gpu_blocks_override:
        if settings.kv_cache_memory_bytes:
            return settings.kv_cache_memory_bytes
        if share := settings.gpu_memory_utilization:
            allowed = int(budget.total * share) - budget.weights - budget.workspace
            return max(0, min(allowed, budget.spare))
    # The platform's default share is exceeded only as far as the limits that were given need.
    default, slots = budget.default_cache(budget.spare), 0
    if settings.max_num_seqs or promised:
        slots = (settings.max_num_seqs or 1) * demand.request_pages(_STATE, 1)
        slots += _CHECKPOINTS_PER_REQUEST * settings.enable_prefix_caching
    needed = budget.nbytes({_STATE: slots}) + (promised or default // 4)
    return max(default, min(needed, budget.spare))


def _size_state(
    settings: EngineSettings, budget: MemoryBudget, demand: Demand, memory: int, promised: int
) -> tuple[Pages, int]:
    """The slots of recurrent state, and how many requests they let run at once.

    They take at most three quarters of the memory, unless a given `--max-num-seqs` needs more.
    """
    if not (slot := budget.page_bytes.get(_STATE)):
        return {}, demand.max_seqs
    caching, working = settings.enable_prefix_caching, demand.request_pages(_STATE, 1)
    available = (memory - promised) // slot
    share = min(available, memory * 3 // 4 // slot)
    affordable = max(1, share // (working + _FEWEST_PER_REQUEST * caching))
    max_seqs = demand.max_seqs if settings.max_num_seqs else min(demand.max_seqs, affordable)
    if max_seqs * working > available:
        if settings.max_num_seqs and working <= available:
            raise StartupError(
                f"--max-num-seqs {max_seqs} needs {size(max_seqs * working * slot)} for recurrent "
                f"state, which leaves too little of the cache's {size(memory)}. Use --max-num-seqs "
                f"{affordable}, or raise {_deciding_flag(settings)}."
            )
        max_seqs = affordable  # not even one request fits, which the caller will explain
    running = max_seqs * working
    # A few checkpoints may go beyond the share, since without any there are no prefix hits.
    fewest = min(_CHECKPOINTS_PER_REQUEST, available - running - (0 if promised else 1))
    checkpoints = min(_CHECKPOINTS_PER_REQUEST * max(max_seqs, 8), max(share - running, fewest, 0))
    return {_STATE: running + checkpoints * caching}, max_seqs


def _size_paged(
    settings: EngineSettings, budget: MemoryBudget, demand: Demand, memory: int
) -> Pages:
    """The pages of the full, compressed and window groups. `n` counts the pages of a full one."""
    growing = [group for group in budget.page_bytes if group.grows]
    windows = [group for group in budget.page_bytes if group.kind == "window"]
    page_size, longest = demand.page_size, -(-demand.max_len // demand.page_size)

    def growing_pages(n: int) -> Pages:
        return {group: demand.request_pages(group, n * page_size) for group in growing}

    def window_pages(n: int) -> Pages:
        if not growing:  # the windows are then the whole prefix cache
            return dict.fromkeys(windows, n)
        requests = min(demand.max_seqs, n * page_size // min(_SHORT_REQUEST, demand.max_len))
        # Each request has the pages in its reach, and as many again for checkpoints.
        copies = requests * (2 if settings.enable_prefix_caching else 1)
        return {
            g: min(n, 2 * demand.fewest_pages(g) + copies * demand.request_pages(g, demand.max_len))
            for g in windows
        }

    def most(pages: Callable[[int], Pages], within: int, limit: int) -> int:
        return bisect.bisect_right(
            range(1, limit + 1), within, key=lambda n: budget.nbytes(pages(n))
        )

    def all_pages(n: int) -> Pages:
        return growing_pages(n) | window_pages(n)

    if settings.num_gpu_blocks_override:
        return all_pages(settings.num_gpu_blocks_override)
    chosen = settings.kv_cache_memory_bytes or settings.gpu_memory_utilization
    # A host's memory has other uses, so it gives no more than all requests together could fill.
    n = most(
        all_pages,
        memory,
        demand.max_seqs * longest if budget.on_host and not chosen else _UNLIMITED,
    )
    if n >= longest or not (growing and windows):
        return all_pages(n)

    # The longest request does not fit, so windows give up memory: down to half of the cache, or,
    # for a length that the user gave, down to what one request needs.
    def fewer_windows(m: int) -> Pages:
        return {
            g: max(demand.fewest_pages(g), min(m, count)) for g, count in window_pages(n).items()
        }

    floor = max(budget.nbytes(fewer_windows(0)), 0 if settings.max_model_len else memory // 2)
    if (longer := most(growing_pages, memory - floor, longest)) <= n:
        return all_pages(n)
    left = memory - budget.nbytes(growing_pages(longer))
    return growing_pages(longer) | fewer_windows(most(fewer_windows, left, n))


def warn_of_lowered_limits(settings: EngineSettings, cache: CacheSize, demand: Demand) -> None:
    cause = _deciding_flag(settings)
    if cache.max_len < demand.max_len:
        log.warning(
            "--max-model-len is %d, which is what fits the cache, and not the model's %d. "
            "For more, raise %s.",
            *(cache.max_len, demand.max_len, cause),
        )
    working = cache.max_seqs * demand.request_pages(_STATE, 1)
    if settings.enable_prefix_caching and cache.pages.get(_STATE) == working:
        log.warning(
            "There is no room for checkpoints of the recurrent state, so no prefix will be reused. "
            "Lower --max-model-len or --max-num-seqs, or raise %s.",
            cause,
        )
    if cache.max_seqs < demand.max_seqs:
        log.warning(
            "--max-num-seqs is %d, and not the platform's %d, since each request has a recurrent "
            "state. For more, set it, or raise %s.",
            *(cache.max_seqs, demand.max_seqs, cause),
        )


def _deciding_flag(settings: EngineSettings) -> str:
    """The flag that decides the size of the cache."""
    names = ("num_gpu_blocks_override", "kv_cache_memory_bytes")
    return flag(next((name for name in names if getattr(settings, name)), "gpu_memory_utilization"))
