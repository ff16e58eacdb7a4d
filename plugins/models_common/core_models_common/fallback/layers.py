"""Core's layers, as transformers' code needs them: every rank gets the whole of each result."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from core import ops
from core.layers import Attention, Batch, Context, Experts, Linear
from core.parallel import Share
from core.weights import Part


class GatheredLinear(Linear):
    """A projection whose outputs are split among ranks and then gathered on all of them."""

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        return [context.split(outputs)]

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        self.gather = context.collective(ops.all_gather, self.matrices[0].outputs)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        out = super().forward(x)
        if not self.gather:
            return out
        return self.gather(out).movedim(0, 1).flatten(1)[:, : self.outputs].contiguous()


class GatheredAttention(Attention):
    """Attention that takes every head and caches this rank's. It zero-pads narrower heads."""

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        self.queries, self.keys = context.split_heads(self.heads, self.kv_heads)
        self.sum = context.collective(ops.all_reduce, self.heads * self.head_dim)
        self.dtype = getattr(torch, context.dtype)

    def forward(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, selected: Tensor | None = None
    ) -> Tensor:
        """Takes each as [tokens, heads, 1, width], and returns [tokens, 1, heads, width]."""
        own = self._own(q, self.queries), self._own(k, self.keys), self._own(v, self.keys)
        out = super().forward(*own, batch, selected)
        if self.sum:
            columns, width = self.queries * self.head_dim, self.heads * self.head_dim
            out = self.sum(pad(out[:, : len(columns)], (columns.start, width - columns.stop)))
        return out.view(len(q), 1, self.heads, -1)[..., : v.shape[3]].to(q.dtype).contiguous()

    def _own(self, x: Tensor, heads: Share) -> Tensor:
        x = x[:, heads.span, 0].to(self.dtype)
        missing = (0, self.head_dim - x.shape[2], 0, heads.width - len(heads))
        return pad(x, missing) if any(missing) else x.contiguous()


class RenamedExperts(Experts):
    """Stacked experts whose two tensors the checkpoint may keep under any names."""

    tensors: tuple[str, str]

    def locate(self, name: str, expert: int, projection: int, like: Part) -> Part:
        part = super().locate(name, expert, projection, like)
        return replace(part, slab=(self.tensors[projection == 2], expert, self.count))
