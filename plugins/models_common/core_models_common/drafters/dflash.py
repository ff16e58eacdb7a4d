"""DFlash: a few layers that fill in a block of masked tokens in one pass.

Their cache holds no states of their own. For every token so far, it holds each layer's keys and
values of one mix of the target's states.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from core.errors import StartupError
from core.layers import (
    Attention,
    Batch,
    Block,
    Context,
    Linear,
    Model,
    ModelConfig,
    OutputLinear,
    QKVLinear,
    Stack,
)
from core.parallel import Share
from core.speculation import DraftContext, Drafter, DraftStep, TargetStates
from core_models_common.drafters.common import TrainedDrafter


class KVLinear(Linear):
    """The fused key and value projection, sharded by heads. The context needs no queries."""

    def __init__(self, inputs: int, heads: int, kv_heads: int, head_dim: int, bias: bool) -> None:
        width = kv_heads * head_dim
        super().__init__(inputs, {"k_proj": width, "v_proj": width}, bias=bias)
        self.heads, self.head_dim = (heads, kv_heads), head_dim

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        return [context.split_heads(*self.heads)[1] * self.head_dim]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(x).view(len(x), -1, self.head_dim).chunk(2, dim=1)


class BlockAttention(nn.Module):
    """Attention of a block's tokens over the context and over each other."""

    ends_with = "o_proj"

    def __init__(self, model: TrainedDrafter, index: int) -> None:
        super().__init__()
        c, window = model.config, model.window(index)
        hidden, bias = c.hidden_size, c.get("attention_bias", False)
        shape = (c.num_attention_heads, c.num_key_value_heads, c.head_dim)
        self.q_proj = QKVLinear(hidden, *shape, parts=("q_proj",), bias=bias)
        self.kv_proj = KVLinear(hidden, *shape, bias)
        self.q_norm, self.k_norm = model.rms_norm(c.head_dim), model.rms_norm(c.head_dim)
        self.attn = Attention(*shape, rotary=model.rotary, window=window, write_only=True)
        self.attn.two_way = not c.get("causal_windows" if window else "causal_layers")
        self.o_proj = OutputLinear(*shape, hidden, bias=bias)

    def store(self, context: Tensor, batch: Batch) -> None:
        self.attn(None, *self._keys_and_values(context), batch)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        (q,) = self.q_proj(x)
        return self.o_proj(self.attn(self.q_norm(q)[0], *self._keys_and_values(x), batch))

    def _keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.kv_proj(x)
        return self.k_norm(k)[0], v


class DFlash(TrainedDrafter):
    """The model of a DFlash checkpoint."""

    def __init__(self, config: ModelConfig, target: Model) -> None:
        super().__init__(config, target)
        c, hidden = config, config.hidden_size
        self.states = TargetStates(target, c.target_depths)
        self.fc = Linear(len(c.target_depths) * c.target_hidden_size, hidden)
        self.hidden_norm = self.rms_norm(hidden)
        self._attentions = [BlockAttention(self, index) for index in range(c.num_hidden_layers)]
        blocks = (Block(hidden, c.rms_norm_eps, each, self.mlp()) for each in self._attentions)
        self.layers = Stack(blocks, hidden)

    def store(self, batch: Batch) -> None:
        """Cache the context for the tokens of the target's last step."""
        context = self.hidden_norm(self.fc(self.states(len(batch.slots)).flatten(1)))[0]
        for attention in self._attentions:
            attention.store(context, batch)

    def forward(self, batch: Batch) -> Tensor:
        x, scale = self.embed_tokens(batch.token_ids), self.config.get("input_embedding_scale", 1)
        return self.norm(*self.layers(x * scale if scale != 1 else x, None, batch))[0]


class DFlashDrafter(Drafter):
    """Drafts a block at once. It is the newest token, or anchor, and then mask tokens.

    Each mask predicts its own position. With `sample_from_anchor`, every token predicts the next.
    """

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        config = self.model.config
        self._mask, self._scale = config.mask_token_id, config.get("output_multiplier", 1)
        self._first = int(not config.get("sample_from_anchor"))  # that gives a draft
        self._width = self._first + self.max_drafts
        if self._width > (block := config.get("block_size", 16)):
            raise StartupError(
                f"This DFlash drafter was trained on blocks of {block}. In --speculative-config, "
                f"set num_speculative_tokens to at most {block - self._first}."
            )

    @property
    def counts(self) -> Sequence[int]:
        return [self.max_drafts]

    def passes(self, count: int) -> Sequence[int]:
        return [self._width]

    def ingest(self, batch: Batch, hidden: Tensor) -> None:
        self.model.store(batch)

    def propose(self, step: DraftStep, count: int) -> None:
        step.sample(step.run(self._logits, step.batch(0, self._width, two_way=True)))

    def _logits(self, batch: Batch) -> Tensor:
        batch.token_ids.view(-1, self._width)[:, 1:].fill_(self._mask)
        hidden = self.model(batch).unflatten(0, (-1, self._width))[:, self._first :]
        logits = self.model.logits(hidden.flatten(0, 1).contiguous())
        return logits * self._scale if self._scale != 1 else logits
