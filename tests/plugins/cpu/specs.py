"""Short ways to write the specs of ops that have a cache."""

from core.attention import (
    AttentionSpec,
    CacheSpec,
    ConvSpec,
    DeltaRuleSpec,
    LatentSpec,
    ScanSpec,
)

F32 = "float32"


def attention_spec(heads, kv_heads, width, dtype, page_size=16, window=None, **options):
    cache = CacheSpec((("k", kv_heads, width), ("v", kv_heads, width)), dtype, page_size, window)
    return AttentionSpec(F32, heads, kv_heads, width, width**-0.5, cache, **options)


def latent_spec(heads, latent, rope, dtype, sparse=False):
    cache = CacheSpec((("latent", 1, latent), ("rope", 1, rope)), dtype, 7)
    return LatentSpec(F32, heads, latent, rope, 0.11, sparse, cache)


def _state(rows, width):
    return CacheSpec((("state", rows, width),), F32, page_size=1, per_request=True)


def conv_spec(channels, kernel_size, bias):
    return ConvSpec(F32, channels, kernel_size, bias, _state(kernel_size - 1, channels))


def delta_rule_spec(key_heads, value_heads, key_dim, value_dim):
    state = _state(value_heads, key_dim * value_dim)
    return DeltaRuleSpec(F32, key_heads, value_heads, key_dim, value_dim, state)


def scan_spec(groups, heads, state_dim, head_dim):
    return ScanSpec(F32, groups, heads, state_dim, head_dim, _state(heads, state_dim * head_dim))
