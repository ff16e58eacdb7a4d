"""The ops in which the ranks of a group meet."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from core.ipc import heartbeat
from core.ops.op import Samples, Spec, op
from core.parallel import Group


class CollectiveSpec(Spec, frozen=True):
    width: int


def _try_collective(collective: Any, spec: CollectiveSpec, samples: Samples) -> Iterator[Tensor]:
    """A trial has one process, so this shows only that the library works on the device. Ranks
    check their sums when they meet."""
    yield collective(samples.normal(5, spec.width), samples.group())


@op(CollectiveSpec, _try_collective, capturable=False)
def all_gather(x: Tensor, group: Group) -> Tensor:
    """Every rank's x, stacked in rank order."""
    gathered = x.new_empty(group.size, *x.shape)
    heartbeat.tick()
    if not x.is_meta:
        group.backend.allgather([list(gathered)], [x.contiguous()]).wait()
    return gathered


@op(CollectiveSpec, _try_collective, capturable=False)
def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of every rank's x, which may be overwritten.

    Summed in rank order. A ring sums each row in an order that depends on its place in the batch.
    """
    total, *others = all_gather(x, group).float()
    for other in others:
        total += other
    return total.to(x.dtype)
