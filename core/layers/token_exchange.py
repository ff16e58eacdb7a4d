"""Under DP attention: takes each rank's tokens to the ranks that have their experts, and back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from core import ops
from core.layers.layer import Context

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes tokens, their experts' ids and their weights. Returns this rank's part of each result."""


class TokenExchange:
    """The dispatch and the combine around one layer's experts.

    In a decode step all ranks have the same number of tokens, and each is sent to every rank. No
    shape then depends on a value, so the step can be captured. In a step with a prefill, ranks have
    only their real tokens, and an all-to-all sends each to the ranks that it needs.

    On the reference collectives both add the ranks' parts in rank order, and give the same bits.
    """

    def __init__(self, context: Context, hidden: int, top_k: int, experts_per_rank: int) -> None:
        """`experts_per_rank` is 0 if every rank has a slice of every expert."""
        self._group, self._step = context.groups.attention, context.dp_step
        self._experts_per_rank = experts_per_rank

        def site(op: ops.Op, dtype: str, width: int) -> ops.Site:
            return context.site(op, ops.CollectiveSpec(dtype, width))

        tokens = partial(site, dtype=context.dtype, width=hidden)
        integers = partial(site, dtype="int32", width=2 * top_k)
        self._gather, self._gather_integers = tokens(ops.all_gather), integers(ops.all_gather)
        self._send, self._send_integers = tokens(ops.all_to_all), integers(ops.all_to_all)
        self._reduce_scatter = tokens(ops.reduce_scatter)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, run: RunExperts) -> Tensor:
        # The weights are viewed as int32, so that one collective moves them with the ids.
        routing, group = torch.cat([ids, weights.view(torch.int32)], dim=1), self._group
        if self._step.ragged and not x.is_meta:
            return self._all_to_all(x, routing, self._destinations(ids), run)
        routing = self._gather_integers.run(routing, group).flatten(0, 1)
        tokens = self._gather.run(x, group).flatten(0, 1)
        return self._reduce_scatter.run(run(tokens, *_unpack(routing)), group)

    def _destinations(self, ids: Tensor) -> Tensor:
        """Whether each rank needs each token, as [ranks, tokens]."""
        if not self._experts_per_rank:
            return ids.new_ones(self._group.size, len(ids), dtype=torch.bool)
        ranks = torch.arange(self._group.size, device=ids.device)[:, None, None]
        return (ids // self._experts_per_rank == ranks).any(2)

    def _all_to_all(self, x: Tensor, routing: Tensor, needed: Tensor, run: RunExperts) -> Tensor:
        group = self._group
        # The host waits for the device here, once a layer, since these counts shape what follows.
        counts = self._gather_integers.run(needed.sum(1, dtype=torch.int32), group).tolist()
        sent, received = counts[group.rank], [each[group.rank] for each in counts]
        order = (~needed).flatten().argsort(stable=True)[: sum(sent)] % len(x)  # rank after rank

        routing = self._send_integers.run(routing[order], group, sent, received)
        rows = self._send.run(x[order], group, sent, received)
        if len(rows):
            rows = run(rows, *_unpack(routing))
        parts = self._send.run(rows, group, received, sent)

        total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        for tokens, part in zip(order.split(sent), parts.split(sent), strict=True):
            total.index_add_(0, tokens, part.float())
        return total.to(x.dtype)


def _unpack(routing: Tensor) -> tuple[Tensor, Tensor]:
    ids, weights = (each.contiguous() for each in routing.chunk(2, dim=1))
    return ids, weights.view(torch.float32)
