"""EAGLE-3: a Llama layer that continues from the target's early, middle and late states."""

import torch
from torch import Tensor, nn

from core.layers import Batch, Block, Linear, Model, ModelConfig, QKVLinear, RMSNorm
from core.speculation import HiddenStateDrafter, TargetStates
from core_models_common.drafters.common import TrainedDrafter
from core_models_common.llama import SelfAttention


class FirstBlock(nn.Module):
    """A block whose attention takes a token's embedding and a hidden state side by side."""

    def __init__(self, c: ModelConfig, attention: SelfAttention, mlp: nn.Module) -> None:
        super().__init__()
        hidden, eps = c.hidden_size, c.rms_norm_eps
        heads = (c.num_attention_heads, c.num_key_value_heads, c.head_dim)
        attention.qkv_proj = QKVLinear(2 * hidden, *heads, bias=c.get("attention_bias", False))
        self.input_layernorm, self.hidden_norm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.self_attn, self.mlp = attention, mlp
        self.post_attention_layernorm = RMSNorm(hidden, eps, feeds=mlp)
        self.norm_before_residual = c.norm_before_residual

    def forward(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(hidden)[0]
        x = self.self_attn(torch.cat([self.input_layernorm(embedded)[0], normed], dim=-1), batch)
        residual = normed if self.norm_before_residual else hidden
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual


class Eagle3(TrainedDrafter):
    """The model of an EAGLE-3 checkpoint. A few read only the target's output, and have no `fc`."""

    other_names = ((r"^layers\.0\.", "midlayer."),)

    def __init__(self, config: ModelConfig, target: Model) -> None:
        super().__init__(config, target)
        c, count, width = config, len(config.target_depths), config.target_hidden_size
        self.states = TargetStates(target, c.target_depths) if count else None
        if count:
            self.input_norm = self.rms_norm(count * width) if c.get("norm_before_fc") else None
            norms = [self.rms_norm(width) for _ in range(count)] if c.get("fc_norm") else []
            self.fc_norm = nn.ModuleList(norms)
            self.fc = Linear(count * width, c.hidden_size)
        self.layers = nn.ModuleList(map(self.block, range(c.num_hidden_layers)))
        self.norm_output = c.get("norm_output", False)

    def block(self, index: int) -> nn.Module:
        c, window = self.config, self.window(index)
        norms = (self.rms_norm(c.head_dim), self.rms_norm(c.head_dim)) if c.head_norms else None
        attention = SelfAttention(c, self.rotary, head_norms=norms, window=window)
        if index:
            return Block(c.hidden_size, c.rms_norm_eps, attention, self.mlp())
        return FirstBlock(c, attention, self.mlp())

    def features(self, output: Tensor) -> Tensor:
        """Reduce the target's states, in the step that gave `output`, to one for each token."""
        if self.states is None:
            return output
        x = self.states(len(output)).flatten(1)
        if self.input_norm:
            x = self.input_norm(x)[0]
        if self.fc_norm:
            parts = zip(self.fc_norm, x.chunk(len(self.fc_norm), dim=-1), strict=True)
            x = torch.cat([norm(part.contiguous())[0] for norm, part in parts], dim=-1)
        return self.fc(x)

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:  # type: ignore[override]
        x, residual = self.embed_tokens(batch.token_ids), hidden
        for block in self.layers:
            x, residual = block(x, residual, batch)
        return self.norm(x, residual)[0] if self.norm_output else x + residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden if self.norm_output else self.norm(hidden)[0])


class Eagle3Drafter(HiddenStateDrafter):
    """Drafts a token at a time, with a pass of `Eagle3` for each."""

    def ingest(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self.model(batch, self.model.features(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)
