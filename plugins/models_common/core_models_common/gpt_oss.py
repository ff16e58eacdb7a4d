"""gpt-oss: alternating window and full attention with sinks, and experts with biases."""

from torch import Tensor, nn

from core.layers import Experts, ModelConfig, Router, StackedLayout
from core.ops import Swiglu
from core_models_common.llama import SelfAttention
from core_models_common.mistral import Mistral


class MoE(nn.Module):
    """A mixture of experts whose activation is (up + 1) · gate · sigmoid(alpha · gate), clamped."""

    ends_with = "experts"

    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        experts, top_k = c.num_local_experts, c.num_experts_per_tok
        # A softmax over the top k logits equals a softmax over all of them, renormalised.
        self.router = Router(c.hidden_size, experts, top_k, linear_bias=True, norm=1)
        self.experts = Experts(
            c.hidden_size,
            c.intermediate_size,
            experts,
            top_k,
            bias=True,
            swiglu=Swiglu(c.get("swiglu_limit", 7.0), c.get("swiglu_alpha", 1.702), offset=1.0),
            stacked=StackedLayout(transposed=True, interleaved=True),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.router(x))


class GptOss(Mistral):
    """The decoder of gpt-oss-20b and gpt-oss-120b."""

    def attention(self, index: int) -> nn.Module:
        return SelfAttention(self.config, self.rotary, window=self.window(index), sinks=True)

    def mlp(self, index: int) -> nn.Module:
        return MoE(self.config)
