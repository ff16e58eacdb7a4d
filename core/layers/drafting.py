"""The layers through which a drafter's model uses its target's. They are built after the target
has been planned."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core.errors import StartupError
from core.layers.fused_sums import keep_sum
from core.layers.layer import Context, Layer
from core.layers.model import Model
from core.layers.stack import Handoff, Stack
from core.layers.vocabulary import Embedding, LMHead

IMPOSSIBLE = -1e9
"""The logit of a token that a drafter does not know. It is finite, so that some token can be
sampled even if a request allows only such tokens."""


def _is_stored(context: Context, module: str) -> bool:
    tensors = ("weight", "weight_packed", "qweight")
    return any(f"{module}.{tensor}" in context.checkpoint for tensor in tensors)


class TargetStates(Layer):
    """The target's residual stream at chosen depths, which each of its steps leaves in a buffer."""

    def __init__(self, target: Model, depths: Sequence[int]) -> None:
        """Depth i is the input of the target's layer i, so 0 is its embedding."""
        super().__init__()
        stacks = [each for each in target.modules() if isinstance(each, Stack)]
        if len(stacks) != 1:
            raise StartupError(
                "It reads the target's layers, which needs them in one core.layers.Stack, and the "
                'transformers fallback has none. Use "method": "draft_model" or "ngram".'
            )
        (stack,) = stacks
        self._shape = (len(depths), stack.width)
        stream = (Handoff((stack.width,)),) * 2
        for column, depth in enumerate(depths):
            if not 0 <= depth <= stack.depth:
                raise StartupError(f"It reads depth {depth} of a target of {stack.depth} layers.")
            block = stack[max(depth - 1, 0)]
            if tuple(getattr(block, "hands_on", stream))[:2] != stream:
                raise StartupError(
                    "It reads the target's residual stream, and this target has several. Use "
                    '"method": "mtp" or "draft_model".'
                )
            if not depth:
                block.register_forward_pre_hook(partial(self._keep, column))
                continue
            block.register_forward_hook(partial(self._keep, column))
            keep_sum(block, stack)

    def nbytes(self, context: Context) -> int:
        values = context.max_tokens * self._shape[0] * self._shape[1]
        return values * getattr(torch, context.dtype).itemsize

    def load(self, context: Context) -> None:
        shape = (context.max_tokens, *self._shape)
        self._states = context.platform.zeros(shape, getattr(torch, context.dtype))

    def forward(self, tokens: int) -> Tensor:
        """Return the states [tokens, depths, width] of the target's last step."""
        return self._states[:tokens]

    def _keep(self, column: int, *call: Any) -> None:
        """A hook, whose last argument is what a block was given or what it returned."""
        x, residual, *_ = call[-1]
        self._states[: len(x), column].copy_(x if residual is None else x + residual)


class DraftEmbedding(Embedding):
    """A drafter's embedding. If its checkpoint has none, it is the target's, without any scale."""

    def __init__(self, target: Model, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)
        tables = (each for each in target.modules() if isinstance(each, Embedding))
        self._shared = [e for e in tables if (e.vocabulary, e.width) == (vocabulary, width)][:1]

    def plan(self, context: Context, name: str) -> None:
        if self._shared and not _is_stored(context, name):
            self.held = False
        else:
            super().plan(context, name)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) if self.held else self._shared[0]._look_up(ids)


class DraftHead(LMHead):
    """A drafter's head, whose logits span the target's vocabulary. If its checkpoint has none, it
    is the target's.

    With fewer `rows` than the vocabulary, row i is the token i + d2t[i], by the checkpoint's `d2t`.
    """

    def __init__(self, target: Model, inputs: int, vocabulary: int, rows: int) -> None:
        super().__init__(inputs, rows)
        self._target, self._target_vocabulary = [target], vocabulary  # not a submodule
        heads = (each for each in target.modules() if isinstance(each, LMHead))
        self._shared = [h for h in heads if (h.inputs, h.vocabulary) == (inputs, rows)][:1]
        self._token_ids: Tensor | None = None

    def plan(self, context: Context, name: str) -> None:
        if self._shared and not _is_stored(context, name):
            self.matrices, self.sites, self._quantizers = [], [], []
            return
        self._shared = []
        super().plan(context, name)
        if self.vocabulary < self._target_vocabulary:
            context.checkpoint.expect("d2t", (self.vocabulary,))

    def work(self, tokens: int) -> tuple[float, float]:
        return self._shared[0].work(tokens) if self._shared else super().work(tokens)

    def load(self, context: Context) -> None:
        super().load(context)
        if self.vocabulary == self._target_vocabulary:
            return
        ids = torch.arange(self.vocabulary)
        if not context.checkpoint.synthetic:
            ids += context.checkpoint.read("d2t").long()
        if ids.min() < 0 or ids.max() >= self._target_vocabulary:
            raise StartupError(
                f"The drafter's d2t leads outside the target's {self._target_vocabulary} tokens. "
                "It should hold each token's id less its row. Use the drafter made for this model."
            )
        self._token_ids = ids.to(context.platform.device)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self._shared:
            return self._target[0].logits(x)
        logits = super().forward(x)
        if self._token_ids is None:
            return logits
        spread = logits.new_full((len(x), self._target_vocabulary), IMPOSSIBLE, dtype=torch.float32)
        return spread.index_copy_(1, self._token_ids, logits.float())
