"""Describes a call to transformers' attention interface in the terms of Core's `Attention`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from core_models_common.fallback.checks import FallbackError

_KNOWN_OPTIONS = {
    *("scaling", "softcap", "s_aux"),
    *("sliding_window", "position_ids", "is_causal", "return_dict"),  # the mask has these
}


@dataclass(frozen=True, eq=False)
class Mask:
    """One of transformers' masks, as the function that it would be built from."""

    visible: Callable[..., Tensor]
    """Given indices of a batch row, a head, a query and a key, whether the query sees the key."""


@dataclass(frozen=True)
class AttentionCall:
    """The shape and options of one layer's attention."""

    module: str
    heads: int
    kv_heads: int
    head_dim: int
    """The larger of the keys' and the values'."""
    scale: float
    soft_cap: float | None
    sinks: Tensor | None
    window: int | None
    chunked: bool

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """What Core's attention computes, if the tokens are those of one request."""
        k, v = (each[:, :, 0].repeat_interleave(self.heads // self.kv_heads, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[:, :, 0], k) * self.scale
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        positions = torch.arange(len(q))
        visible = _visible(positions[:, None], positions, self.window or len(q), self.chunked)
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)[:, None].contiguous()


def describe_call(
    name: str,
    module: nn.Module,
    inputs: tuple[Tensor, Tensor, Tensor],
    window: tuple[int | None, bool],
    options: dict[str, Any],
) -> AttentionCall:
    """Raises FallbackError for a call that Core's attention cannot serve."""
    q, k, v = inputs
    for key, value in options.items():
        if key not in _KNOWN_OPTIONS and (isinstance(value, Tensor) or value):
            raise FallbackError(f"its attention takes {key}, and Core's cannot")
    if q.shape[2] != 1 or k.shape[:3] != v.shape[:3] or k.shape[::2] != q.shape[::2]:
        raise FallbackError("it attends to more than its own tokens")
    sinks, scale = options.get("s_aux"), options.get("scaling")
    if sinks is not None and sinks is not getattr(module, "sinks", None):
        raise FallbackError("its attention sinks are not simply its parameter `sinks`")
    shape = (q.shape[1], k.shape[1], max(k.shape[3], v.shape[3]))
    scale = float(q.shape[3] ** -0.5 if scale is None else scale)
    return AttentionCall(name, *shape, scale, options.get("softcap"), sinks, *window)


def find_window(mask: Any, max_len: int) -> tuple[int | None, bool]:
    """The mask's window, or None if it is plainly causal, and whether the window is a chunk."""
    if not isinstance(mask, Mask):
        raise FallbackError("its attention is not given one of transformers' causal masks")
    positions, zero = torch.arange(max_len), torch.tensor(0)
    window = int(mask.visible(zero, zero, positions, zero).expand(max_len).sum())
    queries = {0, 1, window - 1, window, window + 1, max_len // 3, max_len // 2, max_len - 1}
    patterns = {False, True}  # sliding, chunked
    for query in (torch.tensor(each) for each in queries if 0 <= each < max_len):
        seen = mask.visible(zero, zero, query, positions).expand(max_len)
        if seen[query + 1 :].any():
            raise FallbackError("its attention is bidirectional", "Choose a causal model.")
        patterns = {c for c in patterns if seen.equal(_visible(query, positions, window or 1, c))}
    if not patterns:
        raise FallbackError("its attention mask is not causal, sliding or chunked")
    return (window, min(patterns)) if window < max_len else (None, False)


def _visible(queries: Tensor, keys: Tensor, window: int, chunked: bool) -> Tensor:
    first = queries // window * window if chunked else queries - window + 1
    return (keys >= first) & (keys <= queries)
