"""The self-check, which needs no weights.

A few tokens go through the model as transformers runs it, and again as Core would. Every matrix
answers with the same noise both times and compares what it is given, so rounding does not build up
and a difference shows where it arises.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from core_models_common.fallback.admission import UnfitError
from core_models_common.fallback.hollow import (
    ExpertsPlaceholder,
    Hollow,
    Placeholder,
    attention_function,
)

_TOKENS = 8
_TOLERANCE = 2e-4
_MASKED = "core_probe"
_HARMLESS = {"scaling", "sliding_window", "position_ids", "is_causal", "return_dict"}
_LACKED = {"softcap": "soft-caps its scores", "s_aux": "has sinks", "position_bias": "has a bias"}


@dataclass(frozen=True, eq=False)
class _Mask:
    sees: Callable[..., Tensor]


AttentionInterface.register(_MASKED, attention_function)
AttentionMaskInterface.register(_MASKED, lambda mask_function, **_: _Mask(mask_function))


@dataclass(frozen=True)
class AttentionCall:
    module: str
    heads: int
    kv_heads: int
    width: int
    """Of the wider of keys and values."""
    scale: float
    window: int | None


class _LongCache(DynamicCache):  # type: ignore[misc]
    """Keeps nothing, and claims a long past. Core gives no cache, so that must change nothing."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 1 << 20


class Probe:
    """Raises UnfitError, or else knows what the model calls."""

    def __init__(self, hollow: Hollow, max_len: int) -> None:
        """It uses up `hollow`, which must be in fp32."""
        self.attention: list[AttentionCall] = []
        self.top_k: dict[str, int] = {}
        self.used: set[str] = set()
        self._hollow, self._max_len = hollow, max_len
        self._names = {module: name for name, module in hollow.model.named_modules()}
        self._expected: dict[tuple[str, int], Tensor] = {}
        self._calls: Counter[str] = Counter()
        self._recording = True
        self._window = cache(partial(_window, max_len=max_len))
        self._noise = cache(_noise)
        self._fill()
        with torch.no_grad():
            self._compare_runs()

    def _fill(self) -> None:
        for plain in self._hollow.plain:
            shape = plain.like.shape
            if plain.like.is_floating_point():
                noise = self._noise(plain.like.numel(), 0).view(shape)
                value = noise * shape[-1] ** -0.5 if len(shape) == 2 else 1 + noise / 8
                for name in plain.names:
                    self._hollow.set(name, value)
        for matrix in self._hollow.matrices:
            matrix.run = partial(self._matrix, matrix)
        for experts in self._hollow.experts:
            experts.run = partial(self._experts, experts)

    def _compare_runs(self) -> None:
        hollow, count = self._hollow, min(_TOKENS, self._max_len)
        vocabulary = hollow.model.config.vocab_size
        ids = (vocabulary // 2 + 3 * torch.arange(count + 1)) % vocabulary
        logits = hollow.model(input_ids=ids[None, :count], use_cache=False).logits[0]
        if logits.shape != (count, vocabulary):
            raise UnfitError(f"it gives {logits.shape[-1]} logits for a vocabulary of {vocabulary}")
        self._see("the logits", logits)
        self._recording, calls = False, self._calls

        # With one more token, as from another request, at the last position that may be served.
        positions = torch.tensor([*range(count), self._max_len - 1])

        def run(attend: Any, **more: Any) -> None:
            self._calls = Counter()
            hidden = hollow.hidden(ids, positions, attend, **more)
            self._see("the logits", hollow.logits(hidden))
            if self._calls != calls:
                raise UnfitError("the layers that it runs depend on the length of the sequence")

        hollow.split(_MASKED)
        run(self._survey)
        if not self.attention:
            raise UnfitError("it never calls transformers' attention interface")
        hollow.split()
        parameters = inspect.signature(hollow.model.forward).parameters
        key, known = "cache" if "cache" in parameters else "past_key_values", iter(self.attention)
        run(lambda _, q, k, v, *__, **___: _attend(next(known), q, k, v), **{key: _LongCache()})

    def _survey(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> Tensor:
        for key, value in options.items():
            if key not in _HARMLESS and (isinstance(value, Tensor) or value):
                what = _LACKED.get(key, f"takes {key}")
                raise UnfitError(f"its attention {what}, and Core's cannot")
        if not isinstance(attention_mask, _Mask):
            raise UnfitError("its attention is not given one of transformers' causal masks")
        if q.shape[2] != 1 or k.shape[:3] != v.shape[:3] or k.shape[::2] != q.shape[::2]:
            raise UnfitError("it attends to more than its own tokens")
        scale = options.get("scaling")
        call = AttentionCall(
            self._names[module],
            *(q.shape[1], k.shape[1], max(k.shape[3], v.shape[3])),
            float(q.shape[3] ** -0.5 if scale is None else scale),
            self._window(attention_mask),  # the mask is what counts, whatever `sliding_window` says
        )
        self.attention.append(call)
        return _attend(call, q, k, v)

    def _matrix(self, matrix: Placeholder, x: Tensor) -> Tensor:
        if matrix.lookup and not 0 <= x.min() <= x.max() < matrix.shape[0]:
            raise UnfitError(
                f"{matrix.name} has no row for position {self._max_len - 1}",
                "Lower --max-model-len.",
            )
        x = x[..., None] if matrix.lookup else x
        return self._answer(matrix.name, x, matrix.outputs)

    def _experts(
        self, experts: ExpertsPlaceholder, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        if ids.shape != weights.shape or ids.shape[:-1] != (len(x),) or ids.max() >= experts.count:
            raise UnfitError("its router does not choose a few of its experts for each token")
        self.top_k[experts.name] = ids.shape[1]
        self._see(f"the routing of {experts.name}", weights * (1 + ids))
        return self._answer(experts.name, x, experts.hidden)

    def _answer(self, name: str, x: Tensor, outputs: int) -> Tensor:
        self.used.add(name)
        self._see(f"the input of {name}", x)
        rows, start = x.shape[:-1].numel(), self._calls.total() % 1024
        noise = self._noise(1024 + rows * outputs, 0)[start : start + rows * outputs]
        return noise.view(*x.shape[:-1], outputs).clone()

    def _see(self, what: str, x: Tensor) -> None:
        """Keeps only a few random projections of each row."""
        self._calls[what] += 1
        key, rows = (what, self._calls[what]), x.reshape(-1, x.shape[-1]).float()
        sketch = rows @ self._noise(4 * rows.shape[1], 1).view(-1, 4)
        if self._recording:
            self._expected[key] = sketch
        elif (expected := self._expected.get(key)) is not None:
            count = len(expected)
            limit = _TOLERANCE * rows[:count].norm(dim=1, keepdim=True)
            if len(rows) < count or not ((sketch[:count] - expected).abs() <= limit).all():
                raise UnfitError(
                    f"in a trial, {what} came out otherwise than in transformers. Outside its "
                    "attention, it mixes tokens or reads positions or lengths in its own way"
                )


def _noise(count: int, seed: int) -> Tensor:
    """A longer run begins with the values of a shorter one."""
    return torch.rand(count, generator=torch.Generator().manual_seed(seed)) * 3.4 - 1.7


def _window(mask: _Mask, max_len: int) -> int | None:
    """How many of the latest tokens a query sees, or None for all."""
    keys, zero = torch.arange(max_len), torch.tensor(0)

    def seen(query: int) -> Tensor:
        return mask.sees(zero, zero, torch.tensor(query), keys).expand(max_len)

    window = int(seen(max_len - 1).sum())
    for query in {0, 1, max_len // 3, max_len // 2, max_len - 2, max_len - 1}:
        if seen(query)[query + 1 :].any():
            raise UnfitError("its attention is bidirectional", "Choose a causal model.")
        if not seen(query).equal((keys <= query) & (keys > query - window)):
            raise UnfitError("its attention mask is neither causal nor a sliding window")
    return window if window < max_len else None


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """What Core's attention does, if the tokens are one request."""
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    out = scaled_dot_product_attention(
        q.transpose(0, 2),
        k.transpose(0, 2),
        v.transpose(0, 2),
        attn_mask=(age >= 0) & (age < (call.window or len(q))),
        scale=call.scale,
        enable_gqa=True,
    )
    return out.permute(2, 0, 1, 3).contiguous()
