"""How many pages the cache gets, and so how long a request may be. Decided before weights load."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from core.errors import StartupError
from core.log import size
from core.settings import EngineSettings
from core.settings.base import flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Budget:
    """In bytes."""

    total: int
    available: int
    weights: int
    workspace: int
    page: int
    default_cache: Callable[[int], int]
    """The platform's share of the spare memory."""
    graphs: int = 0
    """How much of the workspace is for captured steps."""

    @property
    def spare(self) -> int:
        return self.available - self.weights - self.workspace


def size_cache(
    settings: EngineSettings, budget: Budget, model_limit: int, max_num_seqs: int
) -> tuple[int, int]:
    """Returns the number of pages and the longest request."""
    page_size, fixed = settings.block_size, budget.weights + budget.workspace
    spare = budget.spare
    if spare < budget.page:
        raise StartupError(
            f"A device needs {size(budget.weights)} for weights and {size(budget.workspace)} to "
            f"work in, but {size(budget.available)} of {size(budget.total)} is available."
        )
    wanted = settings.max_model_len or model_limit
    wanted_pages = -(-wanted // page_size)
    cause = _cause(settings)

    if settings.num_gpu_blocks_override:
        pages = settings.num_gpu_blocks_override
    elif settings.kv_cache_memory_bytes:
        pages = settings.kv_cache_memory_bytes // budget.page
    elif share := settings.gpu_memory_utilization:
        allowed = min(int(budget.total * share) - fixed, spare)
        pages = max(0, allowed) // budget.page
    else:
        pages = budget.default_cache(spare) // budget.page
        pages = min(pages, max_num_seqs * wanted_pages)
        if settings.max_model_len:  # a length that was asked for outranks modesty
            pages = max(pages, min(wanted_pages, spare // budget.page))

    if pages * budget.page > spare:
        raise StartupError(
            f"{cause} asks for a cache of {size(pages * budget.page)}, but only {size(spare)} is "
            "left beside the model. Lower it."
        )
    if not pages:
        raise StartupError(
            f"There is no room for one page of the cache ({size(budget.page)}) beside the "
            f"model's {size(fixed)}. Raise {cause}."
        )
    fits = pages * page_size
    if fits < wanted and settings.max_model_len:
        remedy = f"raise {cause}" if wanted_pages * budget.page <= spare else "free some memory"
        raise StartupError(
            f"--max-model-len {wanted} needs a cache of {size(wanted_pages * budget.page)}, but "
            f"it gets {size(pages * budget.page)}. Use --max-model-len {fits}, or {remedy}."
        )
    return pages, min(wanted, fits)


def explain_length(settings: EngineSettings, max_len: int, model_limit: int) -> None:
    if max_len < (settings.max_model_len or model_limit):
        log.warning(
            "--max-model-len is %d, which is what fits the cache, and not the model's %d. "
            "For more, raise %s.",
            *(max_len, model_limit, _cause(settings)),
        )


def _cause(settings: EngineSettings) -> str:
    """The flag that decides the size of the cache."""
    given = (
        name
        for name in ("num_gpu_blocks_override", "kv_cache_memory_bytes")
        if getattr(settings, name)
    )
    return flag(next(given, "gpu_memory_utilization"))
