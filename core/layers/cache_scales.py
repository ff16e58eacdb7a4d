"""Where checkpoints keep the scales of an fp8 KV cache."""

import math

from core.errors import StartupError
from core.weights import Checkpoint

_NAME_PATTERNS = (
    "{}_scale",
    "attn.{}_scale",
    "{}_proj.{}_scale",
    "{}_proj.output_scale",
    "kv_scale",
)


def find_cache_scale(checkpoint: Checkpoint, module: str, tensor: str, needed: bool) -> str | None:
    """Return the name of the scale for `tensor`, "k" or "v", of the attention block `module`."""
    for pattern in _NAME_PATTERNS:
        name = f"{module}.{pattern.format(tensor, tensor)}"
        if name in checkpoint:
            shapes = [(), (1,)] if needed else [checkpoint.describe(name)[1]]
            checkpoint.expect(name, *shapes)
            return name if needed else None
    return None


def read_cache_scale(checkpoint: Checkpoint, name: str | None, dtype: str) -> float:
    scale = checkpoint.read(name).item() if name else 1.0
    if not 0 < scale < math.inf:
        raise StartupError(
            f"{name} is {scale}, but a scale must be positive. Drop --kv-cache-dtype fp8."
        )
    # Scales are made for e4m3fn, whose range is twice that of e4m3fnuz.
    return scale * 2 if dtype.endswith("fnuz") else scale
