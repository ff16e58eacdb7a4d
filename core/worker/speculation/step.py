"""What a drafter sees of a step, and how it runs its model and hands in its drafts."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from core.step.batch import Batch
from core.worker.input_builder import InputBuilder, SampledRequests
from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler


class DraftStep:
    """A step whose tokens have been sampled. Its requests may be followed by padding."""

    def __init__(
        self,
        requests: SampledRequests,
        states: Tensor | None,
        history: Tensor,
        table: RequestTable,
        inputs: InputBuilder,
        sampler: Sampler,
        run: Callable[..., Tensor],
    ) -> None:
        self.rows: Tensor = requests.rows
        """Each request's row of `history`."""
        self.history: Tensor = history
        """The tokens of every row."""
        self._requests, self._states, self._run = requests, states, run
        self._table, self._inputs, self._sampler = table, inputs, sampler

    @cached_property
    def newest(self) -> Tensor:
        """The position of each request's newest token, which the target has not run yet."""
        return self._table.computed[self.rows]

    @property
    def hidden(self) -> Tensor:
        """What `Drafter.ingest` returned for each request's position before its newest."""
        assert self._states is not None
        return self._states[self._requests.last_accepted]

    def batch(
        self, offset: int, width: int = 1, *, shifted: bool = False, two_way: bool = False
    ) -> Batch:
        """A batch of `width` positions for each request, from `offset` beyond its newest token.

        If `shifted`, each position has the token that follows it. If `two_way`, a request's
        positions all see each other in layers that are so. The batch lasts until the next.
        """
        starts = self._table.computed + offset
        batch = self._inputs.draft_batch(
            self.rows, starts.clamp(min=0) if offset < 0 else starts, width
        )
        if shifted:
            self._inputs.shift(batch, self.rows)
        return self._inputs.two_way(batch) if two_way else batch

    def run(self, layers: Callable[..., Tensor], batch: Batch, *inputs: Tensor) -> Tensor:
        """Return `layers(batch, *inputs)`, which lasts until the next call.

        Graphs are kept by `layers`, so it must be a module or a method, and not a new closure.
        """
        return self._run(layers, batch, *inputs)

    def sample(self, logits: Tensor, done: int = 0) -> None:
        """Sample the drafts that follow the first `done`, from logits over the target's vocabulary.

        `logits` has the same number of consecutive rows for each request. A request's own noise
        and processors are used, which makes a draft likeliest to equal the target's sample.
        """
        rows, parameters = self.rows, self._requests.parameters
        count = len(logits) // len(rows)
        if count > 1 and not self._sampler.plain:  # processors read the drafts before each one
            for index, own in enumerate(logits.view(len(rows), count, -1).unbind(1)):
                self.sample(own, done + index)
            return
        after = self.newest + done if done else self.newest
        positions = after + 1
        if count > 1:
            ahead = torch.arange(count, dtype=torch.int32, device=rows.device)
            positions = (positions[:, None] + ahead).flatten()
            rows, *repeated = (each.repeat_interleave(count) for each in (rows, *parameters))
            parameters = tuple(repeated)
        drafts = self._sampler.sample(logits.float(), rows, positions, parameters).view(-1, count)
        self._table.write_drafts(self.rows, after, drafts, torch.full_like(after, done + count))

    def write(self, drafts: Tensor, counts: Tensor) -> None:
        """Hand in `drafts` [requests, n], of which each request has its first `counts`."""
        self._table.write_drafts(self.rows, self.newest, drafts, counts)
