"""Makes the `Context` in which a model's layers are planned and loaded."""

from dataclasses import replace

from core.layers import Context, Model
from core.layers.lora import LoraLayers
from core.loading.checkpoints import open_checkpoint
from core.loading.dummy import DummyFormat
from core.loading.older_formats import OriginalPackings
from core.loading.quantization import method_of, readers_of
from core.loading.source import ModelSource
from core.parallel.layout import Groups
from core.platforms import Platform
from core.plugins import Registry
from core.settings import EngineSettings
from core.weights import Checkpoint, Unquantized, WeightFormat


def open_context(
    source: ModelSource, model: Model, platform: Platform, registry: Registry, groups: Groups
) -> Context:
    """Choose the dtypes, and open the checkpoint and its format. No weight is read."""
    settings = platform.settings
    # A quantised checkpoint whose config names no dtype has its other tensors in bf16.
    stored = source.config.get("dtype") or ("bfloat16" if source.reader else "float32")
    precision = platform.precision(stored)
    if settings.kv_cache_dtype == "fp8":
        precision = replace(precision, cache=f"float8_{platform.quantization.fp8}")
    elif settings.kv_cache_dtype != "auto":
        precision = replace(precision, cache=settings.kv_cache_dtype)

    checkpoint = open_checkpoint(source, model, registry, stored)
    weights = open_format(source, checkpoint, settings, registry)
    max_len = settings.max_model_len or source.max_len
    return Context(platform, precision, checkpoint, weights, max_len, groups)


def open_format(
    source: ModelSource, checkpoint: Checkpoint, settings: EngineSettings, registry: Registry
) -> WeightFormat:
    """Return the format that reads a checkpoint's matrices, and quantises them if -q asks."""
    weights: WeightFormat = Unquantized(checkpoint)
    if source.reader:
        config = source.config["quantization_config"]
        earlier: list[WeightFormat] = []
        for entry in readers_of(str(method_of(config)), registry):
            weights = registry.load(str(entry.reads))(checkpoint, config, *earlier)
            earlier = [weights]
    if source.quantizer:
        quantizer = registry.load(source.quantizer)
        if source.reader and not getattr(quantizer, "knows_all_packings", False):
            weights = OriginalPackings(weights, str(settings.quantization))
        weights = quantizer(weights, settings)
    if checkpoint.synthetic:
        weights = DummyFormat(weights)
    return weights


def drafter_context(context: Context, target: Context) -> Context:
    """A drafter computes in its target's precision, and shares its kernels where it is loaded.
    It takes none of the target's adapters."""
    context = replace(context, lora=LoraLayers(allowed=False))
    sites = target.sites if target.groups.stages.last else {}
    return replace(
        context, precision=target.precision, max_model_len=target.max_model_len, sites=sites
    )
