"""What models are made of.

A layer is built from its dimensions alone and holds no memory. The loader then calls `plan`, where
it checks its tensors and names the ops it needs, and, once kernels are chosen, `load`.
"""

from core.attention import Batch
from core.layers.attention import Attention, SharedKVAttention
from core.layers.block_index import BlockIndex
from core.layers.caching import CachingLayer
from core.layers.compressed import CompressedAttention, Compressor
from core.layers.decoder import Block, Decoder
from core.layers.encoder import EncoderAttention
from core.layers.experts import Experts, StackedLayout
from core.layers.latent import LatentAttention, SparseIndex
from core.layers.layer import Context, Layer
from core.layers.linear import ColumnLinear, Linear, OutputLinear, QKVLinear, QueryLinear, RowLinear
from core.layers.mlp import MLP, GatedMLP
from core.layers.model import Model, ModelConfig
from core.layers.norm_pair import NormPair
from core.layers.pooler import Dense
from core.layers.qk_norm import QKNorm
from core.layers.recurrent import GatedDeltaNet, Mamba2
from core.layers.rotary import Rotary, yarn_magnitude
from core.layers.router import HashRouter, Router, SharedExpertGate
from core.layers.rowwise import Activation, Gate, LayerNorm, RMSNorm
from core.layers.stack import Handoff, Stack
from core.layers.streams import HyperConnection
from core.layers.vision import VisionTower
from core.layers.vocabulary import Embedding, LMHead

__all__ = [
    "MLP",
    "Activation",
    "Attention",
    "Batch",
    "Block",
    "BlockIndex",
    "CachingLayer",
    "ColumnLinear",
    "CompressedAttention",
    "Compressor",
    "Context",
    "Decoder",
    "Dense",
    "Embedding",
    "EncoderAttention",
    "Experts",
    "Gate",
    "GatedDeltaNet",
    "GatedMLP",
    "Handoff",
    "HashRouter",
    "HyperConnection",
    "LMHead",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "Model",
    "ModelConfig",
    "NormPair",
    "OutputLinear",
    "QKNorm",
    "QKVLinear",
    "QueryLinear",
    "RMSNorm",
    "Rotary",
    "Router",
    "RowLinear",
    "SharedExpertGate",
    "SharedKVAttention",
    "SparseIndex",
    "Stack",
    "StackedLayout",
    "VisionTower",
    "yarn_magnitude",
]
