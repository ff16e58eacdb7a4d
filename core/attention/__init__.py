"""The ops with a cache (attention, MLA and recurrent state), and their backends' interface."""

from core.attention.backend import AttentionBackend, Cache, CacheSpec
from core.attention.blocks import BlockIndexSpec, block_indexer
from core.attention.compressed import CompressedSpec, compressed_attention
from core.attention.grouped import AttentionSpec, attention
from core.attention.latent import IndexSpec, LatentSpec, indexer, mla
from core.attention.pooling import CompressSpec, compress
from core.attention.recurrent import (
    ConvSpec,
    DeltaRuleSpec,
    GatedNormSpec,
    ScanSpec,
    causal_conv,
    gated_delta_rule,
    gated_rms_norm,
    ssm_scan,
)
from core.step.batch import Batch, Prefill
from core.step.inputs import (
    AdvanceSpec,
    PagedSlotsSpec,
    StateSlotsSpec,
    advance,
    paged_slots,
    state_slots,
)

__all__ = [
    "AdvanceSpec",
    "AttentionBackend",
    "AttentionSpec",
    "Batch",
    "BlockIndexSpec",
    "Cache",
    "CacheSpec",
    "CompressSpec",
    "CompressedSpec",
    "ConvSpec",
    "DeltaRuleSpec",
    "GatedNormSpec",
    "IndexSpec",
    "LatentSpec",
    "PagedSlotsSpec",
    "Prefill",
    "ScanSpec",
    "StateSlotsSpec",
    "advance",
    "attention",
    "block_indexer",
    "causal_conv",
    "compress",
    "compressed_attention",
    "gated_delta_rule",
    "gated_rms_norm",
    "indexer",
    "mla",
    "paged_slots",
    "ssm_scan",
    "state_slots",
]
