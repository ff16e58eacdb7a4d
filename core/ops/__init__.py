"""Ops. Each is a plain PyTorch function: the specification, the test oracle and the last fallback.

An op's *spec* holds what is fixed for one layer, such as widths and dtypes. Kernels are chosen per
spec, and a *site* holds the winner for the layers that share it.
"""

from core.ops.experts import MixtureSpec, RouteSpec, combine, dispatch, grouped_linear, route
from core.ops.linear import (
    EmbeddingSpec,
    HeadLinearSpec,
    LinearSpec,
    embedding,
    head_linear,
    linear,
)
from core.ops.lookup import LookupSpec, lookup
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
    "HeadLinearSpec",
    "LinearSpec",
    "LogitsSpec",
    "LookupSpec",
    "MixtureSpec",
    "NormSpec",
    "Op",
    "RopeSpec",
    "RouteSpec",
    "Samples",
    "Site",
    "Spec",
    "activation",
    "combine",
    "dispatch",
    "embedding",
    "grouped_linear",
    "head_linear",
    "layer_norm",
    "linear",
    "logprobs",
    "lookup",
    "op",
    "penalize",
    "rms_norm",
    "rope",
    "route",
    "sample",
]
