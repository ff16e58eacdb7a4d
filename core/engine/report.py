"""What a rank decided while it started, in a form for people to read. Imports no torch."""

from itertools import groupby
from typing import TYPE_CHECKING, Self

from msgspec import Struct

if TYPE_CHECKING:
    from core.engine.cache_size import CacheSize, MemoryBudget
    from core.kernels.selection import KernelChoice


class MemoryReport(Struct, frozen=True):
    """How a rank divided its device's memory, in bytes."""

    total: int
    available: int
    """What other programs had left of it."""
    weights: int
    workspace: int
    cache: dict[str, int]
    """The size of each cache group."""

    @classmethod
    def of(cls, budget: "MemoryBudget", cache: "CacheSize") -> Self:
        groups = {str(group): budget.nbytes({group: pages}) for group, pages in cache.groups}
        return cls(budget.total, budget.available, budget.weights, budget.workspace, groups)


class KernelReport(Struct, frozen=True):
    """The kernel that serves one site, and why the others do not."""

    op: str
    spec: str
    provider: str
    by_size: list[str]
    """If several kernels share the site, the step sizes that each one serves."""
    rejected: dict[str, str]
    fell_back: bool

    @classmethod
    def of(cls, choice: "KernelChoice") -> Self:
        runs = groupby(choice.by_size, key=choice.by_size.__getitem__)
        by_size = [f"{kernel.provider} up to {[*sizes][-1]}" for kernel, sizes in runs]
        site, rejected = choice.site, dict(choice.rejected)
        if choice.kernel:
            rejected["reference"] = "it serves only when no kernel does"
        return cls(
            site.op.name, str(site.spec), choice.provider, by_size, rejected, choice.fell_back
        )


class RankReport(Struct, frozen=True):
    """A rank's memory plan and its kernels."""

    memory: MemoryReport
    kernels: list[KernelReport]
