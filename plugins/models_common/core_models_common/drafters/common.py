"""What the models of EAGLE-3 and DFlash share."""

from torch import nn

from core.layers import GatedMLP, Model, ModelConfig, RMSNorm, Rotary
from core.speculation import DraftEmbedding, DraftHead


class TrainedDrafter(Model):
    """A few layers, between an embedding and a head that may both be the target's."""

    unused_tensors = (*Model.unused_tensors, "d2t", "t2d", "verifier_*")

    def __init__(self, config: ModelConfig, target: Model) -> None:
        super().__init__(config)
        self.config = c = config
        self.rotary = Rotary(c.head_dim, c.rope_parameters)
        self.embed_tokens = DraftEmbedding(target, c.vocab_size, c.hidden_size)
        self.norm = self.rms_norm(c.hidden_size)
        self.lm_head = DraftHead(target, c.hidden_size, c.vocab_size, c.draft_vocab_size)

    def rms_norm(self, width: int) -> RMSNorm:
        return RMSNorm(width, self.config.rms_norm_eps)

    def window(self, index: int) -> int | None:
        slides = self.config.layer_types[index] == "sliding_attention"
        return self.config.sliding_window if slides else None

    def mlp(self) -> nn.Module:
        c = self.config
        bias = c.get("mlp_bias", False)
        return GatedMLP(c.hidden_size, c.intermediate_size, c.hidden_act, bias=bias)
