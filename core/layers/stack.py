"""A model's sequence of blocks, and its division into pipeline stages."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from core.attention import Batch
from core.errors import StartupError
from core.ipc import heartbeat
from core.layers.attention import SharedKVAttention
from core.layers.fused_sums import pair_sums_with_norms
from core.layers.layer import Context, Layer
from core.parallel import Group

_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class Handoff:
    """The description of a tensor [tokens, *shape] that a block passes to the next block."""

    shape: tuple[int, ...]
    dtype: str | None = None
    """Its name in torch. The default is the compute dtype."""


class _StageBuffer:
    """The tensors that cross one boundary between stages, packed into a row of bytes a token.

    The buffer never moves, so a captured step can use it while transfers stay outside the capture.
    """

    def __init__(self, handoffs: Sequence[Handoff | None], compute_dtype: str) -> None:
        self._fields: list[tuple[slice, torch.dtype, tuple[int, ...]] | None] = []
        self.row_bytes = 0
        for handoff in handoffs:
            if handoff is None:
                self._fields.append(None)
                continue
            dtype = getattr(torch, handoff.dtype or compute_dtype)
            end = self.row_bytes + math.prod(handoff.shape) * dtype.itemsize
            self._fields.append((slice(self.row_bytes, end), dtype, tuple(handoff.shape)))
            self.row_bytes = -(-end // _ALIGNMENT) * _ALIGNMENT

    def allocate(self, context: Context) -> None:
        self.rows = context.platform.zeros((context.max_tokens, self.row_bytes), torch.uint8)
        self._views = [
            field and self.rows[:, field[0]].view(field[1]).view(-1, *field[2])
            for field in self._fields
        ]

    def read(self, tokens: int) -> list[Any]:
        return [None if view is None else view[:tokens].clone() for view in self._views]

    def write(self, tensors: Sequence[Tensor | None]) -> None:
        found, declared = (
            [None if x is None else (list(x.shape[1:]), x.dtype) for x in each]
            for each in (tensors, self._views)
        )
        if found != declared:
            raise StartupError(
                f"The last block of a pipeline stage returns {found} for each token, but its "
                f"`hands_on` declares {declared}. Correct the model, or use -tp in place of -pp."
            )
        for view, tensor in zip(self._views, tensors, strict=True):
            if view is not None and tensor is not None:
                view[: len(tensor)].copy_(tensor)


class Stack(nn.ModuleList, Layer):
    """The blocks of a model, of which each pipeline stage keeps a contiguous range.

    A block is called as `block(x, residual, batch, *extras)` and returns `(x, residual, *extras)`.
    Unless those results are two tensors [tokens, width], its attribute `hands_on` describes them
    all: a `Handoff` for each, or None for a result that is None.

    Under tensor parallelism, a norm's kernel can also do the all-reduce before it. For that, a
    block names its parts in order in `sequence`, and its attention and MLP each name, in
    `ends_with`, the submodule whose result they return unchanged. Both count only in the class that
    defines `forward`.

    A block that is appended later, for drafting, belongs to the last stage and is not run here.
    """

    def __init__(self, blocks: Iterable[nn.Module], width: int) -> None:
        super().__init__(blocks)
        self.depth, self.width = len(self), width
        self.stages, self._local_blocks = Group(), list(self)
        self._received: Sequence[Handoff | None] = ()
        self._sent: Sequence[Handoff | None] = ()
        self._pending_send: Any = None

    @property
    def first(self) -> bool:
        """Whether this is the first stage. Later ones ignore the tensors passed to `forward`."""
        return self.stages.rank == 0

    def keep(self, stages: Group) -> None:
        """Drop the blocks of other stages. Called before planning."""
        start, end = self._stage_bounds(stages.size)[stages.rank : stages.rank + 2]
        default = (Handoff((self.width,)),) * 2
        if start:
            self._received = getattr(self[start - 1], "hands_on", default)
        if not stages.last:
            self._sent = getattr(self[end - 1], "hands_on", default)
        self.stages, self._local_blocks = stages, self._local_blocks[start:end]
        for index in range(len(self)):
            if not (start <= index < end or (stages.last and index >= end)):
                self[index] = nn.Identity()

    def _stage_bounds(self, count: int) -> list[int]:
        """Return each stage's first block, and then the depth.

        Stages are as even as possible, and the last, which also has the LM head, is rounded down.
        Layers that share a KV cache stay in one stage.
        """
        if count > self.depth:
            raise StartupError(f"-pp {count} is more than the {self.depth} layers. Lower it.")
        blocks = self._local_blocks
        depths = {layer: depth for depth, block in enumerate(blocks) for layer in block.modules()}
        spans = [
            (depths.get(layer.source, depth), depth)
            for layer, depth in depths.items()
            if isinstance(layer, SharedKVAttention)
        ]
        cuts = [cut for cut in range(1, self.depth) if not any(a < cut <= b for a, b in spans)]
        if count > len(cuts) + 1:
            raise StartupError(
                f"-pp {count} would separate layers that share a KV cache. This model allows at "
                f"most -pp {len(cuts) + 1}."
            )
        bounds = [0]
        for stage in range(1, count):
            even, spare = -(-self.depth * stage // count), count - 1 - stage
            allowed = [cut for cut in cuts[: len(cuts) - spare] if cut > bounds[-1]]
            bounds.append(min((abs(cut - even), cut) for cut in allowed)[1])
        return [*bounds, self.depth]

    def plan(self, context: Context, name: str) -> None:
        pair_sums_with_norms(self._local_blocks)
        for drafting in list(self)[self.depth :]:
            pair_sums_with_norms([drafting])

    def nbytes(self, context: Context) -> int:
        buffers = (_StageBuffer(each, context.dtype) for each in (self._received, self._sent))
        return context.max_tokens * sum(buffer.row_bytes for buffer in buffers)

    def load(self, context: Context) -> None:
        self._inbox = _StageBuffer(self._received, context.dtype)
        self._outbox = _StageBuffer(self._sent, context.dtype)
        for buffer in (self._inbox, self._outbox):
            if buffer.row_bytes:
                buffer.allocate(context)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, *extras: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run this stage's blocks, and return the last one's x and residual."""
        return self.run(x, residual, batch, *extras)[:2]

    def run(
        self, x: Tensor, residual: Tensor | None, batch: Batch, *extras: Tensor | None
    ) -> tuple[Any, ...]:
        """Like `forward`, but it returns the last block's extras too."""
        state: Sequence[Any] = (x, residual, *extras) if self.first else self._inbox.read(len(x))
        for block in self._local_blocks:
            state = block(state[0], state[1], batch, *state[2:])
            heartbeat.tick()
        if not self.stages.last:
            self._outbox.write(state)
        return tuple(state)

    def receive(self, tokens: int) -> None:
        if not self.first and self.stages.backend:
            self.stages.backend.recv([self._inbox.rows[:tokens]], self.stages.rank - 1, 0).wait()

    def send(self, tokens: int) -> None:
        """Start sending. It waits only for the previous send, so this stage can go on."""
        if not self.stages.last and self.stages.backend:
            if self._pending_send:
                self._pending_send.wait()
            self._in_flight = self._outbox.rows[:tokens].clone()
            self._pending_send = self.stages.backend.send(
                [self._in_flight], self.stages.rank + 1, 0
            )
