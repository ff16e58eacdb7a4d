"""Whether a model fits its devices, and if not, which flags would make it."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from core.engine.cache_size import CacheSize, size_cache
from core.engine.meta_model import MetaModel
from core.errors import StartupError
from core.kernels.selection import presume_kernels
from core.loading.source import ModelSource, with_formats
from core.parallel.layout import ParallelLayout
from core.parallel.shared_experts import FITS_IF_SHARED, could_share
from core.platforms import Memory, Platform
from core.plugins import Registry

_FLAGS = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "quantization": "-q"}


def build_stages(source: ModelSource, platform: Platform, registry: Registry) -> list[MetaModel]:
    """Build a `MetaModel` for each pipeline stage, with no kernel trials. The ranks of a stage all
    need the same memory."""
    layout, meta_models = ParallelLayout.of(platform.settings), []
    for stage in range(layout.stages):
        meta_model = MetaModel.build(
            source, platform, registry, layout.groups(stage * layout.tensor)
        )
        presume_kernels(meta_model.sites, registry, platform)
        meta_models.append(meta_model)
    return meta_models


def check_fit(meta_model: MetaModel, registry: Registry, memory: Memory) -> CacheSize:
    """Size the cache, or raise StartupError, with advice if the model itself is too large."""
    budget = meta_model.budget(memory)
    try:
        return size_cache(meta_model.platform.settings, budget, meta_model.limits)
    except StartupError as error:
        if budget.model_fits:
            raise
        shared = {"enable_dp_attention": True}
        if could_share(meta_model.platform.settings) and _fits(
            meta_model, registry, memory, shared
        ):
            raise StartupError(f"{error} {FITS_IF_SHARED}") from None
        advice = "; or ".join(remedies(meta_model, registry, memory))
        fallback = "Free some memory, lower --max-num-batched-tokens, or choose a smaller model."
        raise StartupError(f"{error} {f'It fits with {advice}.' if advice else fallback}") from None


def remedies(meta_model: MetaModel, registry: Registry, memory: Memory) -> list[str]:
    """The flags for the fewest devices that would fit, and for the most precise weight format that
    would fit the present ones."""
    fits = partial(_fits, meta_model, registry, memory)
    platform, settings = meta_model.platform, meta_model.platform.settings
    weights = meta_model.budget(memory).weights
    ranked = [each for each in registry.quant_formats.values() if each.fit_priority is not None]
    ranked.sort(key=lambda each: each.fit_priority or 0, reverse=True)
    formats = ({"quantization": each.name} for each in ranked if each.name != settings.quantization)
    searches: list[Iterator[dict[str, Any]]] = (
        [formats]
        if platform.device.type == "cpu"
        else [_more_ranks(platform, weights, memory), formats]
    )
    found = (next((c for c in candidates if fits(c)), None) for candidates in searches)
    return [" ".join(f"{_FLAGS[k]} {v}" for k, v in each.items()) for each in found if each]


def _fits(
    meta_model: MetaModel, registry: Registry, memory: Memory, changes: dict[str, Any]
) -> bool:
    platform = copy(meta_model.platform)
    platform.settings = platform.settings.model_copy(update=changes)
    with suppress(StartupError):
        source = with_formats(meta_model.source, platform.settings, registry)
        stages = build_stages(source, platform, registry)
        return all(size_cache(platform.settings, s.budget(memory), s.limits) for s in stages)
    return False


def _more_ranks(platform: Platform, weights: int, memory: Memory) -> Iterator[dict[str, int]]:
    """Larger layouts to try: tensor parallelism up to the eight devices of a host, then stages."""
    settings = platform.settings
    tensor, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    total = weights * tensor * stages
    while tensor * stages < 128:
        if tensor < 8 or settings.enable_dp_attention:
            tensor = 1 << tensor.bit_length()
        else:
            stages += 1
        if total / (tensor * stages) < memory.available:
            yield {"tensor_parallel_size": tensor} | (
                {"pipeline_parallel_size": stages} if stages > 1 else {}
            )
