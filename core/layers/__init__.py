"""What models are made of.

A layer is built from its dimensions alone and holds no memory. The loader then calls `plan`, where
it checks its tensors and names the ops it needs, and, once kernels are chosen, `load`.
"""

from core.attention import Batch
from core.layers.attention import Attention
from core.layers.caching import CachingLayer
from core.layers.decoder import Block, Decoder, GatedMLP
from core.layers.experts import Experts, Router
from core.layers.latent import LatentAttention, SparseIndex
from core.layers.layer import Context, Layer
from core.layers.linear import ColumnLinear, Linear, OutputLinear, QKVLinear, QueryLinear, RowLinear
from core.layers.model import Model, ModelConfig
from core.layers.recurrent import GatedDeltaNet, Mamba2
from core.layers.rotary import Rotary, yarn_magnitude
from core.layers.rowwise import Activation, LayerNorm, RMSNorm
from core.layers.stack import Stack
from core.layers.vocabulary import Embedding, LMHead

__all__ = [
    "Activation",
    "Attention",
    "Batch",
    "Block",
    "CachingLayer",
    "ColumnLinear",
    "Context",
    "Decoder",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "LMHead",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "Model",
    "ModelConfig",
    "OutputLinear",
    "QKVLinear",
    "QueryLinear",
    "RMSNorm",
    "Rotary",
    "Router",
    "RowLinear",
    "SparseIndex",
    "Stack",
    "yarn_magnitude",
]
