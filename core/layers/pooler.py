"""The layers that turn a prompt's hidden states into one vector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from core import ops
from core.attention import Batch
from core.layers.layer import Context, Layer
from core.layers.linear import Linear
from core.layers.rowwise import activation_kind
from core.settings.pooling import PoolingMode
from core.weights.formats import Role


class Dense(Linear):
    """A projection of pooled vectors, with its activation. Like a router, it computes in fp32 and
    is never quantised at load."""

    role: Role = "router"

    def __init__(
        self, name: str, inputs: int, outputs: int, *, bias: bool = True, activation: str = ""
    ) -> None:
        """`name` is the module's whole name in the checkpoint. `activation` is "tanh", or one that
        `Activation` takes."""
        super().__init__(inputs, outputs, bias=bias)
        self._name, self._width = name, outputs
        self._kind = activation if activation in ("", "tanh") else activation_kind(activation)

    def dtype(self, context: Context) -> str:
        return "float32"

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, self._name)
        if self._kind == "tanh":  # which is a soft cap of 1
            self._activation = context.site(ops.soft_cap, ops.SoftCapSpec("float32", self._width))
        elif self._kind:
            spec = ops.ActivationSpec("float32", self._kind, self._width, False)
            self._activation = context.site(ops.activation, spec)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        x = super().forward(x)
        if self._kind == "tanh":
            return self._activation.run(x, 1.0)
        return self._activation.run(x, self._kind, False) if self._kind else x


class TokenScore(Layer):
    """A reranker's score from its LM head: one token's logit, less that of any second token."""

    def __init__(self, logits: Callable[[Tensor], Tensor], tokens: Sequence[int]) -> None:
        super().__init__()
        self._logits, self._tokens = logits, tokens

    def plan(self, context: Context, name: str) -> None:
        self._dtype = getattr(torch, context.dtype)

    def forward(self, x: Tensor) -> Tensor:
        logits = self._logits(x.to(self._dtype))
        first, *second = (logits[:, token, None].float() for token in self._tokens)
        return first - second[0] if second else first


class Pooler(Layer):
    """Reduces each request's hidden states by one or more modes, and applies a head."""

    def __init__(self, width: int, modes: Sequence[PoolingMode], head: Sequence[nn.Module]) -> None:
        super().__init__()
        self._width, self._modes, self.head = width, modes, nn.Sequential(*head)

    def plan(self, context: Context, name: str) -> None:
        specs = (ops.PoolSpec(context.dtype, self._width, mode) for mode in self._modes)
        self._sites = [context.site(ops.pool_tokens, spec) for spec in specs]
        self._rows = context.platform.settings.max_num_seqs or context.platform.max_num_seqs

    def nbytes(self, context: Context) -> int:
        return len(self._modes) * self._rows * self._width * torch.float32.itemsize

    def load(self, context: Context) -> None:
        shape = (self._rows, self._width)
        self._states = [context.platform.zeros(shape, torch.float32) for _ in self._modes]

    def forward(self, hidden: Tensor, batch: Batch, count: int) -> Tensor:
        """Return a vector for each of the first `count` requests, as if its prompt ended here."""
        requests = (batch.rows[:count], batch.query_starts[: count + 1], batch.context_lens[:count])
        pooled = [
            site.run(hidden, state, *requests, mode)
            for site, state, mode in zip(self._sites, self._states, self._modes, strict=True)
        ]
        return self.head(torch.cat(pooled, dim=1))
