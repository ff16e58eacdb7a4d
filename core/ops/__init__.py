"""Ops. Each is a plain PyTorch function: the specification, the test oracle and the last fallback.

An op's *spec* holds what is fixed for one layer, such as widths and dtypes. Kernels are chosen per
spec, and a *site* holds the chosen kernel for the layers that share it.
"""

from core.ops.all_reduce_norm import AllReduceNormSpec, all_reduce_rms_norm
from core.ops.collectives import CollectiveSpec, all_gather, all_reduce, all_to_all, reduce_scatter
from core.ops.encoder import EncoderAttentionSpec, PoolSpec, encoder_attention, pool_tokens
from core.ops.experts import (
    ExpertsSpec,
    MixtureSpec,
    RouteSpec,
    combine,
    dispatch,
    experts,
    grouped_linear,
    route,
)
from core.ops.fusions import NormPairSpec, linear_fp32, local_experts, rms_norm_pair
from core.ops.gating import GateSpec, SoftCapSpec, gated_mul, soft_cap
from core.ops.linear import (
    EmbeddingSpec,
    HeadLinearSpec,
    LinearSpec,
    embedding,
    head_linear,
    linear,
)
from core.ops.logits import (
    LogitsBatch,
    LogitsRow,
    ban_sequences,
    bias_logits,
    exclude_top_choices,
    limit_thinking,
    logits_processor,
    mask_logits,
    penalize_repeats,
)
from core.ops.lookup import LookupSpec, lookup
from core.ops.lora import LoraSpec, LoraWeight, lora
from core.ops.norm_rope import Heads, NormRopeSpec, norm_rope
from core.ops.op import Op, Samples, Site, Spec, op
from core.ops.qk_norm import QKNormSpec, qk_norm, square_sums
from core.ops.quantize import (
    ActivationQuantizeSpec,
    NormQuantizeSpec,
    QuantizeSpec,
    activation_quantize,
    quantize,
    rms_norm_quantize,
)
from core.ops.rowwise import (
    ActivationSpec,
    NormSpec,
    RopeSpec,
    Swiglu,
    activation,
    layer_norm,
    rms_norm,
    rope,
)
from core.ops.sampling import LogitsSpec, logprobs, penalize, sample
from core.ops.streams import StreamsSpec, StreamWeights, mix_streams

__all__ = [
    "ActivationQuantizeSpec",
    "ActivationSpec",
    "AllReduceNormSpec",
    "CollectiveSpec",
    "EmbeddingSpec",
    "EncoderAttentionSpec",
    "ExpertsSpec",
    "GateSpec",
    "HeadLinearSpec",
    "Heads",
    "LinearSpec",
    "LogitsBatch",
    "LogitsRow",
    "LogitsSpec",
    "LookupSpec",
    "LoraSpec",
    "LoraWeight",
    "MixtureSpec",
    "NormPairSpec",
    "NormQuantizeSpec",
    "NormRopeSpec",
    "NormSpec",
    "Op",
    "PoolSpec",
    "QKNormSpec",
    "QuantizeSpec",
    "RopeSpec",
    "RouteSpec",
    "Samples",
    "Site",
    "SoftCapSpec",
    "Spec",
    "StreamWeights",
    "StreamsSpec",
    "Swiglu",
    "activation",
    "activation_quantize",
    "all_gather",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "ban_sequences",
    "bias_logits",
    "combine",
    "dispatch",
    "embedding",
    "encoder_attention",
    "exclude_top_choices",
    "experts",
    "gated_mul",
    "grouped_linear",
    "head_linear",
    "layer_norm",
    "limit_thinking",
    "linear",
    "linear_fp32",
    "local_experts",
    "logits_processor",
    "logprobs",
    "lookup",
    "lora",
    "mask_logits",
    "mix_streams",
    "norm_rope",
    "op",
    "penalize",
    "penalize_repeats",
    "pool_tokens",
    "qk_norm",
    "quantize",
    "reduce_scatter",
    "rms_norm",
    "rms_norm_pair",
    "rms_norm_quantize",
    "rope",
    "route",
    "sample",
    "soft_cap",
    "square_sums",
]
