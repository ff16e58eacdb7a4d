"""The collectives, which every rank of a group calls together."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from core.ipc import heartbeat
from core.ops.op import Samples, Spec, op
from core.parallel import Group


class CollectiveSpec(Spec, frozen=True):
    """The spec of a collective on rows of `width` values."""

    width: int


def _try_collective(collective: Any, spec: CollectiveSpec, samples: Samples) -> Iterator[Tensor]:
    """A trial has one process, so this shows only that the library works on the device. A real
    sum is checked at start-up, by `check_all_reduce`."""
    group = samples.group()
    for tokens in samples.token_counts(5):
        if spec.dtype == "int32":
            yield collective(samples.integers(2**31 - 1, tokens, spec.width), group)
        else:
            yield collective(samples.normal(tokens, spec.width), group)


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

    It sums in rank order, because a ring's order depends on a row's place in the batch.
    """
    return _sum_in_order(all_gather(x, group))


def _try_all_to_all(exchange: Any, spec: CollectiveSpec, samples: Samples) -> Iterator[Tensor]:
    return _try_collective(lambda x, group: exchange(x, group, [len(x)], [len(x)]), spec, samples)


@op(CollectiveSpec, _try_all_to_all, capturable=False)
def all_to_all(x: Tensor, group: Group, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Send each rank r the next `sent[r]` rows of x. Returns those `received`, in rank order."""
    out = x.new_empty(sum(received), *x.shape[1:])
    heartbeat.tick()
    if not x.is_meta:
        group.backend.alltoall_base(out, x.contiguous(), received, sent).wait()
    return out


@op(CollectiveSpec, _try_collective, capturable=False)
def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    """This rank's equal share of the rows of the sum of every rank's x, summed in rank order."""
    counts = [len(x) // group.size] * group.size
    return _sum_in_order(all_to_all(x, group, counts, counts).unflatten(0, (group.size, -1)))


def _sum_in_order(parts: Tensor) -> Tensor:
    total, *others = parts.float()
    for other in others:
        total += other
    return total.to(parts.dtype)
