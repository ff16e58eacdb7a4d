"""GLM-5 to 5.3: DeepSeek V3.2, in which most layers may reuse an earlier indexer's choice."""

from torch import Tensor, nn

from core.errors import UnsupportedModelError
from core.layers import Batch, Block, Handoff
from core_models_deepseek.attention import SelfAttention
from core_models_deepseek.model import DeepseekV32


class SharingBlock(Block):
    """A block that takes the positions that the last indexer selected, and hands them on.

    It hands on None if the next block has an indexer, so a pipeline cut there sends nothing more.
    """

    self_attn: SelfAttention
    sequence = Block.sequence

    def __init__(
        self, hidden: int, eps: float, attention: SelfAttention, mlp: nn.Module, handed_on: int
    ) -> None:
        """`handed_on` is the number of positions for each token, or 0."""
        super().__init__(hidden, eps, attention, mlp)
        self.shares = bool(handed_on)
        positions = Handoff((handed_on,), "int32") if handed_on else None
        self.hands_on = (Handoff((hidden,)), Handoff((hidden,)), positions)

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None, batch: Batch, selected: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        x, residual = self.input_layernorm(x, residual)
        x, selected = self.self_attn.attend(x, batch, selected)
        x, residual = self.post_attention_layernorm(x, residual)
        return getattr(self, self.mlp_name)(x), residual, selected if self.shares else None


class Glm5(DeepseekV32):
    """The decoder of GLM-5. A layer whose `indexer_types` entry is "shared" has no indexer."""

    interleaved_index_rope = True

    def _block(self, index: int) -> nn.Module:
        c = self.config
        types = c.get("indexer_types", ["full"] * c.num_hidden_layers)
        if len(types) < c.num_hidden_layers or types[0] != "full" or {*types} - {"full", "shared"}:
            raise UnsupportedModelError(
                f'indexer_types must have "full" or "shared" for each of the {c.num_hidden_layers} '
                'layers, and "full" first. Use the checkpoint\'s own config.json.'
            )
        index_rotary = self.index_rotary if types[index] == "full" else None
        attention = SelfAttention(c, self.rotary, index_rotary, sparse=True)
        reused = index + 1 < c.num_hidden_layers and types[index + 1] == "shared"
        handed_on = c.index_topk if reused else 0
        return SharingBlock(c.hidden_size, c.rms_norm_eps, attention, self._mlp(index), handed_on)
