"""Finds the sums over ranks that go straight into a norm, so that one kernel can do both.

Modules say where that holds, with two attributes:

- `ends_with` names the submodule whose result the module returns unchanged.
- A block's `sequence` names its submodules in order, where each is given the result of the one
  before, and the block returns that of the last.

They count only in the class that defines `forward`, so a subclass that overrides it is left alone.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import nn

from core.layers.experts import Experts
from core.layers.linear import RowLinear
from core.layers.rowwise import RMSNorm


def pair_sums_with_norms(blocks: Iterable[nn.Module]) -> None:
    """Tell each norm of these consecutive blocks which layer's sum it may take over."""
    steps: list[nn.Module] = []
    for block in blocks:
        steps += [getattr(block, name) for name in _declared(block, "sequence") or ()] or [block]
    for module, norm in pairwise(steps):
        while name := _declared(module, "ends_with"):
            module = getattr(module, name)
        if _forward_class(norm) is RMSNorm and _forward_class(module) in (RowLinear, Experts):
            norm._offer_sum(module)  # type: ignore[operator]


def keep_sum(block: nn.Module, blocks: nn.Module) -> None:
    """Undo the pairing after a planned block of `blocks`, whose result has another reader too."""
    own = set(block.modules())
    for norm in set(blocks.modules()) - own:
        if isinstance(norm, RMSNorm) and own.intersection(norm._summands):
            norm._summands, norm._with_sum = [], None


def _forward_class(module: nn.Module) -> type:
    return next(kind for kind in type(module).__mro__ if "forward" in vars(kind))


def _declared(module: nn.Module, attribute: str) -> Any:
    return getattr(module, attribute) if attribute in vars(_forward_class(module)) else None
