"""BERT and RoBERTa: encoders with learnt positions, and a LayerNorm after each residual add."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from core.errors import UnsupportedModelError
from core.layers import (
    Activation,
    Batch,
    ColumnLinear,
    Dense,
    Embedding,
    EncoderAttention,
    Handoff,
    LayerNorm,
    Model,
    ModelConfig,
    OutputLinear,
    QKVLinear,
    RowLinear,
    Stack,
)


class Table(nn.Module):
    """A small embedding table, which is neither sharded nor quantised."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)


class Embeddings(nn.Module):
    """The normalised sum of the embeddings of a token, its position and its segment."""

    def __init__(self, config: ModelConfig, first_position: int) -> None:
        super().__init__()
        self.vocabulary, self.first_position = config.vocab_size, first_position
        self.word_embeddings = Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = Table(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = Table(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps, bias=True)

    def forward(self, batch: Batch) -> Tensor:
        segments, tokens = batch.token_ids // self.vocabulary, batch.token_ids % self.vocabulary
        places = self.position_embeddings(batch.positions + self.first_position)
        places += self.token_type_embeddings(segments)
        return self.LayerNorm(self.word_embeddings(tokens), places)[0]


class Output(nn.Module):
    """The end of a sublayer: its last projection, the residual add and the norm."""

    def __init__(self, config: ModelConfig, dense: nn.Module) -> None:
        super().__init__()
        self.dense = dense
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps, bias=True)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x), residual)[0]


class SelfAttention(nn.Module):
    """Two-way multi-head attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        shape = (heads, heads, hidden // heads)
        qkv = QKVLinear(hidden, *shape, parts=("query", "key", "value"), bias=True)
        self.self = nn.ModuleDict({"qkv": qkv})
        self.attn = EncoderAttention(*shape)
        self.output = Output(config, OutputLinear(*shape, hidden, bias=True))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.attn(*self.self["qkv"](x), batch), x)


class Block(nn.Module):
    """A post-norm block, which therefore hands on no separate residual."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.intermediate_size
        self.hands_on = (Handoff((hidden,)), None)
        self.attention = SelfAttention(config)
        self.intermediate = nn.ModuleDict({"dense": ColumnLinear(hidden, width, bias=True)})
        self.output = Output(config, RowLinear(width, hidden, bias=True))
        self.act = Activation(config.hidden_act, width, feeds=self.output.dense)

    def forward(self, x: Tensor, residual: None, batch: Batch) -> tuple[Tensor, None]:
        x = self.attention(x, batch)
        return self.output(self.act(self.intermediate["dense"](x)), x), None


class Encoder(nn.Module):
    """The embeddings and the blocks."""

    def __init__(self, config: ModelConfig, first_position: int) -> None:
        super().__init__()
        stated = config.get("dropped_keys", {}) | config.to_dict()
        for key, usual in (("position_embedding_type", "absolute"), ("is_decoder", False)):
            if (stated.get(key) or usual) != usual:
                raise UnsupportedModelError(
                    f"The config has {key} = {stated[key]!r}, and Core's BERT has only {usual!r}."
                )
        blocks = (Block(config) for _ in range(config.num_hidden_layers))
        self.embeddings = Embeddings(config, first_position)
        self.encoder = nn.ModuleDict({"layer": Stack(blocks, config.hidden_size)})

    def forward(self, batch: Batch) -> Tensor:
        return self.encoder["layer"](self.embeddings(batch), None, batch)[0]


class Bert(Model):
    """The BERT encoder."""

    optional_prefix = "bert."
    unused_tensors: tuple[str, ...] = (
        *("*.position_ids", "*.token_type_ids", "*pooler.dense.*"),
        *("classifier.*", "cls.*", "lm_head.*"),
    )
    other_names = ((r"Norm\.weight$", "Norm.gamma"), (r"Norm\.bias$", "Norm.beta"))

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.bert = Encoder(config, first_position=0)

    def forward(self, batch: Batch) -> Tensor:
        return self.bert(batch)

    def classifier(self, hidden: int, labels: int) -> Sequence[Dense]:
        pooler = Dense("bert.pooler.dense", hidden, hidden, activation="tanh")
        return pooler, Dense("classifier", hidden, labels)


class Roberta(Model):
    """RoBERTa, XLM-RoBERTa and CamemBERT, whose positions begin after the padding token's id."""

    optional_prefix = "roberta."
    unused_tensors = Bert.unused_tensors

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.roberta = Encoder(config, first_position=config.pad_token_id + 1)

    def forward(self, batch: Batch) -> Tensor:
        return self.roberta(batch)

    def classifier(self, hidden: int, labels: int) -> Sequence[Dense]:
        dense = Dense("classifier.dense", hidden, hidden, activation="tanh")
        return dense, Dense("classifier.out_proj", hidden, labels)
