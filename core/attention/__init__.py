"""Paged attention: the step's batch, what a layer caches, and the backends that compute it."""

from core.attention.backend import AttentionBackend, Cache, CacheSpec
from core.attention.batch import Batch
from core.attention.grouped import AttentionSpec, attention

__all__ = ["AttentionBackend", "AttentionSpec", "Batch", "Cache", "CacheSpec", "attention"]
