"""Ops. Each is a plain PyTorch function: the specification, the test oracle and the last fallback.

An op's *spec* holds what is fixed for one layer, such as widths and dtypes. Kernels are chosen per
spec, and a *site* holds the winner for the layers that share it.
"""

from core.ops.linear import EmbeddingSpec, LinearSpec, embedding, linear
from core.ops.op import Op, Samples, Site, Spec, op
from core.ops.rowwise import (
    ActivationSpec,
    NormSpec,
    RopeSpec,
    activation,
    layer_norm,
    rms_norm,
    rope,
)
from core.ops.sampling import LogitsSpec, logprobs, penalize, sample

__all__ = [
    "ActivationSpec",
    "EmbeddingSpec",
    "LinearSpec",
    "LogitsSpec",
    "NormSpec",
    "Op",
    "RopeSpec",
    "Samples",
    "Site",
    "Spec",
    "activation",
    "embedding",
    "layer_norm",
    "linear",
    "logprobs",
    "op",
    "penalize",
    "rms_norm",
    "rope",
    "sample",
]
