"""A model's blocks, which is where a pipeline cuts it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from core.attention import Batch
from core.errors import StartupError
from core.ipc import heartbeat
from core.layers.layer import Context, Layer
from core.parallel import Group


class Stack(nn.ModuleList, Layer):
    """Each block takes and returns a branch and a residual, both [tokens, width].

    A block that is appended later, for drafting, belongs to the last stage and is not run here.
    """

    def __init__(self, blocks: Iterable[nn.Module], width: int) -> None:
        super().__init__(blocks)
        self.depth, self.width = len(self), width
        self.stages, self.own = Group(), list(self)
        self._sending: Any = None

    def keep(self, stages: Group) -> None:
        """Before planning: drop the blocks of other stages. The last has the head, so it gets no
        more than any other."""
        if stages.size > self.depth:
            raise StartupError(f"-pp {stages.size} is more than the {self.depth} layers. Lower it.")
        first, end = (-(-self.depth * n // stages.size) for n in (stages.rank, stages.rank + 1))
        self.stages, self.own = stages, self.own[first:end]
        for index in range(len(self)):
            if not (first <= index < end or index >= end == self.depth):
                self[index] = nn.Identity()

    def nbytes(self, context: Context) -> int:
        each = 2 * context.max_tokens * self.width * getattr(torch, context.dtype).itemsize
        return 2 * each * (self.stages.size > 1)

    def load(self, context: Context) -> None:
        if self.stages.size > 1:
            # Fixed, so that a captured step can read and write them, and transfers stay outside.
            shape = (2, context.max_tokens, 2, self.width)
            self.inbox, self.outbox = context.platform.zeros(shape, getattr(torch, context.dtype))

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.stages.rank:
            x, residual = (each.clone() for each in self.inbox[: len(x)].unbind(1))
        for block in self.own:
            x, residual = block(x, residual, batch)
            heartbeat.tick()
        assert residual is not None
        if not self.stages.last:
            torch.stack([x, residual], dim=1, out=self.outbox[: len(x)])
        return x, residual

    def receive(self, tokens: int) -> None:
        if self.stages.rank and self.stages.backend:
            self.stages.backend.recv([self.inbox[:tokens]], self.stages.rank - 1, 0).wait()

    def send(self, tokens: int) -> None:
        """Waits only for the send before, so that this stage can go on to its next batch."""
        if not self.stages.last and self.stages.backend:
            if self._sending:
                self._sending.wait()
            self._sent = self.outbox[:tokens].clone()
            self._sending = self.stages.backend.send([self._sent], self.stages.rank + 1, 0)
