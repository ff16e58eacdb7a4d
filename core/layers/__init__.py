"""What models are made of.

A layer is built from its dimensions alone and holds no memory. The loader then calls `plan`, where
it checks its tensors and names the ops it needs, and, once kernels are chosen, `load`.
"""

from core.attention import Batch
from core.layers.attention import Attention, CachingLayer
from core.layers.layer import Context, Layer
from core.layers.linear import ColumnLinear, Embedding, Linear, LMHead, QKVLinear, RowLinear
from core.layers.model import Model, ModelConfig
from core.layers.rotary import Rotary
from core.layers.rowwise import Activation, LayerNorm, RMSNorm

__all__ = [
    "Activation",
    "Attention",
    "Batch",
    "CachingLayer",
    "ColumnLinear",
    "Context",
    "Embedding",
    "LMHead",
    "Layer",
    "LayerNorm",
    "Linear",
    "Model",
    "ModelConfig",
    "QKVLinear",
    "RMSNorm",
    "Rotary",
    "RowLinear",
]
