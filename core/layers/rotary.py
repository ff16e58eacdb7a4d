"""The table of rotary angles, with the scalings that stretch it over longer contexts."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from core import ops
from core.errors import StartupError
from core.layers.layer import Context, Layer

Parameters = Mapping[str, Any]


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    """Return YaRN's scale of attention (`mscale`) for a context stretched by `factor`."""
    return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1


def _interpolate(frequencies: Tensor, share: Tensor, factor: float) -> Tensor:
    """Blend each frequency with one `factor` times lower, which gets the weight `share`."""
    share = share.clamp(0, 1)
    return frequencies / factor * share + frequencies * (1 - share)


def _llama3(frequencies: Tensor, p: Parameters) -> tuple[Tensor, float]:
    turns = frequencies * p["original_max_position_embeddings"] / math.tau
    fast, slow = p["high_freq_factor"], p["low_freq_factor"]
    return _interpolate(frequencies, (fast - turns) / (fast - slow), p["factor"]), 1


def _yarn(frequencies: Tensor, p: Parameters) -> tuple[Tensor, float]:
    pairs, factor = len(frequencies), p["factor"]

    def correction_dim(turns: float) -> float:
        """Return the index of the pair that turns that often within the original context."""
        inverse = p["original_max_position_embeddings"] / (turns * math.tau)
        return pairs * math.log(inverse, p["rope_theta"])

    first, last = (
        correction_dim(p.get("beta_fast") or 32),
        correction_dim(p.get("beta_slow") or 1),
    )
    if p.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (torch.arange(pairs, device="cpu") - first) / (last - first or 1e-3)

    if p.get("attention_factor") is not None:
        magnitude = p["attention_factor"]
    elif p.get("mscale") and p.get("mscale_all_dim"):
        magnitude = yarn_magnitude(factor, p["mscale"]) / yarn_magnitude(
            factor, p["mscale_all_dim"]
        )
    else:
        magnitude = yarn_magnitude(factor)
    return _interpolate(frequencies, share, factor), magnitude


def _proportional(frequencies: Tensor, p: Parameters) -> tuple[Tensor, float]:
    """The table spans the whole head, but only the first pairs rotate."""
    rotating = int(p.get("partial_rotary_factor", 1) * len(frequencies))
    return pad(frequencies[:rotating], (0, len(frequencies) - rotating)) / p.get("factor", 1), 1


def _dynamic(frequencies: Tensor, p: Parameters) -> tuple[Tensor, float]:
    """NTK scaling for the whole stretched context, as in vLLM.

    transformers changes the base as a sequence grows, which would spoil the keys in the cache.
    """
    pairs, factor = len(frequencies), p["factor"]
    exponents = torch.arange(pairs, device="cpu") / (pairs - 1)
    return frequencies / (factor * factor - factor + 1) ** exponents, 1


def _longrope(frequencies: Tensor, p: Parameters) -> tuple[Tensor, float]:
    """Each frequency has a divisor of its own."""
    if p["short_factor"] != p["long_factor"] or p.get("attention_factor") is None:
        raise StartupError(
            "The rope scaling 'longrope' is supported only with equal short and long factors and "
            "a stated attention_factor. Try --model-impl transformers."
        )
    return frequencies / torch.tensor(p["long_factor"], device="cpu"), p["attention_factor"]


_SCALINGS: dict[str, Callable[[Tensor, Parameters], tuple[Tensor, float]]] = {
    "default": lambda frequencies, p: (frequencies, 1),
    "dynamic": _dynamic,
    "linear": lambda frequencies, p: (frequencies / p["factor"], 1),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}


class Rotary(Layer):
    """The table of rotary embeddings. Build one from the config's `rope_parameters`, and pass it to
    every `Attention` that uses them."""

    axes: tuple[int, ...] = ()
    """A vision tower sets this for multimodal rope, from `VisionTower.rope_axes`. Tokens then find
    their rows by `Batch.rope_positions`, and the table ends with a spare row for each token of a
    step."""

    def __init__(self, head_dim: int, parameters: Parameters, *, interleaved: bool = False) -> None:
        super().__init__()
        kind = parameters.get("rope_type", "default")
        fraction = 1 if kind == "proportional" else parameters.get("partial_rotary_factor", 1)
        self.width, self.interleaved = int(head_dim * fraction), interleaved
        if kind not in _SCALINGS:
            raise StartupError(
                f"The rope scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}."
            )
        # fp32, as in training: angles computed more exactly are not the ones the model knows.
        exponents = torch.arange(0, self.width, 2, dtype=torch.float32, device="cpu") / self.width
        unscaled = 1 / parameters["rope_theta"] ** exponents
        self.frequencies, self.magnitude = _SCALINGS[kind](unscaled, parameters)

    def site(self, context: Context, heads: int, kv_heads: int, head_dim: int) -> ops.Site:
        spec = ops.RopeSpec(context.dtype, heads, kv_heads, head_dim, self.width, self.interleaved)
        return context.site(ops.rope, spec)

    def nbytes(self, context: Context) -> int:
        return self._rows(context) * self.width * 4

    def load(self, context: Context) -> None:
        self.first_spare_row = context.max_model_len
        angles = torch.outer(torch.arange(self._rows(context)).float(), self.frequencies)
        table = torch.cat([angles.cos(), angles.sin()], dim=-1) * self.magnitude
        self.table = table.to(context.platform.device)

    def _rows(self, context: Context) -> int:
        return context.max_model_len + (context.max_tokens if self.axes else 0)
