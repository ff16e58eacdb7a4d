"""Decides whether a kernel may be offered a spec, and at which sizes it is then tried.

A kernel's `check` accepts by default, so an older kernel would accept a spec with a newer field and
silently ignore it. Each spec's original fields are therefore listed here, and any other field that
is set must be named in `Kernel.supports`. Never add a field to an existing entry.
"""

from collections.abc import Iterator

from msgspec import Struct, structs

from core.errors import summarize
from core.ops import Spec
from core.platforms import Platform
from core.plugins import Kernel
from core.plugins.faults import FAILURES
from core.weights import Activations, Packing

_ORIGINAL_FIELDS = {
    # API 1
    "Spec": "dtype",
    "ActivationQuantizeSpec": "kind gated",
    "ActivationSpec": "kind width gated",
    "Activations": "element group scale",
    "AdvanceSpec": "page_size",
    "AttentionSpec": "heads kv_heads head_dim scale cache rotary_dim interleaved",
    "CacheSpec": "tensors dtype page_size window",
    "CollectiveSpec": "width",
    "EmbeddingSpec": "vocabulary width packing",
    "ExpertsSpec": "width inner experts top_k kind gate_up down partial",
    "HeadLinearSpec": "heads outputs inputs packing",
    "IndexSpec": "heads head_dim top_k cache",
    "LatentSpec": "heads latent_dim rope_dim scale sparse cache interleaved",
    "LinearSpec": "outputs inputs packing bias rounded",
    "LogitsSpec": "vocabulary",
    "LookupSpec": "shortest longest drafts",
    "MixtureSpec": "width experts top_k",
    "NormSpec": "width bias heads",
    "Packing": "element scale block activations",
    "QuantizeSpec": "width scheme",
    "RopeSpec": "heads kv_heads head_dim rotary_dim interleaved",
    "RouteSpec": "experts top_k scoring bias groups top_groups group_best norm scale",
    # Introduced whole by API 2, so no older kernel can meet them.
    "AllReduceNormSpec": "width ranks scheme fp32_weight",
    "BlockIndexSpec": "heads head_dim block_size top_blocks local_blocks cache",
    "CompressSpec": "width ratio overlap cache cache.per_request",
    "CompressedSpec": "heads head_dim rotary_dim scale cache entries entries.ratio top_k",
    "ConvSpec": "channels kernel_size bias cache cache.per_request",
    "DeltaRuleSpec": "key_heads value_heads key_dim value_dim cache cache.per_request",
    "EncoderAttentionSpec": "heads kv_heads head_dim",
    "GateSpec": "kind width per",
    "GatedNormSpec": "groups width gate_first",
    "Heads": "count width normed weighted ratio",
    "LoraSpec": "inputs sections rank weight_dtype matrices top_k",
    "NormRopeSpec": "tensors rotary_dim eps",
    "NormPairSpec": "first second fp32_weight scheme",
    "QKNormSpec": "widths counts",
    "PagedSlotsSpec": "page_size ratio",
    "PoolSpec": "width mode",
    "ScanSpec": "groups heads state_dim head_dim cache cache.per_request",
    "SoftCapSpec": "width",
    "StreamsSpec": "streams width rounds eps norm_eps scheme",
    "StateSlotsSpec": "page_size working",
    "Swiglu": "limit alpha offset",
}

_HINTS = {"LatentSpec": "key_dim value_dim"}
"""Newer fields that a kernel may ignore, since they change neither its inputs nor its result."""

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
_ORIGINAL_VALUES: dict[tuple[str, str], tuple[str | None, ...]] = {
    ("ActivationQuantizeSpec", "kind"): _ACTIVATIONS,
    ("ActivationSpec", "kind"): _ACTIVATIONS,
    ("Activations", "scale"): ("dynamic", "static", "power_of_two", "e8m0"),
    ("ExpertsSpec", "kind"): _ACTIVATIONS,
    ("GateSpec", "kind"): (*_ACTIVATIONS, "relu2", "sigmoid", "identity"),
    ("Packing", "scale"): (None, "float32", "float16", "e8m0"),
    ("RouteSpec", "scoring"): ("softmax", "sigmoid"),
}

_DEFAULT_TOKEN_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 2048)


def newer_features(struct: Struct) -> Iterator[str]:
    """Yield the names that a kernel must have in `supports` to be offered this spec."""
    classes = [cls for cls in type(struct).__mro__ if cls.__module__.startswith("core.")]
    original = {name for cls in classes for name in _ORIGINAL_FIELDS.get(cls.__name__, "").split()}
    original |= {name for cls in classes for name in _HINTS.get(cls.__name__, "").split()}
    ours = {name for cls in classes for name in getattr(cls, "__struct_fields__", ())}
    packing = struct.packing if isinstance(struct, Activations) else struct
    if isinstance(packing, Packing) and packing.integer:
        yield "integer"
    for field in structs.fields(struct):
        name, value = field.name, getattr(struct, field.name)
        # The fields of a plugin's own spec are that plugin's business.
        if name in ours and name not in original and value != field.default:
            yield name
        for cls in classes:
            if value not in _ORIGINAL_VALUES.get((cls.__name__, name), (value,)):
                yield f"{name}={value}"
        for nested in value if isinstance(value, tuple) else (value,):
            if isinstance(nested, Struct):
                paths = (f"{name}.{feature}" for feature in newer_features(nested))
                yield from (path for path in paths if path not in original)


def unsupported_reason(kernel: Kernel, spec: Spec, platform: Platform) -> str | None:
    """Return why the kernel cannot serve the spec, or None if it may be tried."""
    if unknown := [name for name in newer_features(spec) if name not in kernel.supports]:
        return f"its `supports` does not list {', '.join(unknown)}"
    try:
        reason = kernel.check(spec, platform)
        if not reason:
            trial_sizes(kernel, spec, platform)
    except FAILURES as error:
        return f"its check raised {summarize(error)}"
    return reason


def trial_sizes(kernel: Kernel, spec: Spec, platform: Platform) -> tuple[int, ...]:
    """Return the sizes at which the kernel is tried, beyond its op's usual ones.

    On an accelerator, a matrix or attention kernel that declares none is assumed to change its
    path at every power of two.
    """
    declared = kernel.trial_sizes
    if declared is not None:
        sizes = declared(spec, platform) if callable(declared) else declared
        return tuple(sorted({size for size in sizes if size > 0}))
    if not platform.compiles or platform.settings.emulate:
        return ()
    if hasattr(spec, "cache"):
        most = platform.settings.max_num_seqs or platform.max_num_seqs
        return (*(size for size in (16, 64) if size < most), most)
    return _DEFAULT_TOKEN_COUNTS if kernel.op in ("linear", "grouped_linear", "experts") else ()
