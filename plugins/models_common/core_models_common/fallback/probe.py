"""The self-check, which needs no weights.

A few tokens go through the model as transformers runs it, and again as Core would. Every matrix
returns the same noise both times and compares its inputs, so rounding does not build up
and a difference shows where it arises.
"""

import inspect
from collections import Counter
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from core_models_common.fallback.attention import AttentionCall, Mask, describe_call, find_window
from core_models_common.fallback.checks import FallbackError
from core_models_common.fallback.experts import ExpertsPlaceholder
from core_models_common.fallback.skeleton import (
    MatrixPlaceholder,
    Skeleton,
    attention_function,
)

_TOKENS = 8
_TOLERANCE = 2e-4
_MASKED = "core_probe"

AttentionInterface.register(_MASKED, attention_function)
AttentionMaskInterface.register(_MASKED, lambda mask_function, **_: Mask(mask_function))


class _LongCache(DynamicCache):  # type: ignore[misc]
    """A cache that stores nothing and reports a long history, which must change no result."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 1 << 20


class Probe:
    """The self-check of one model, which also records the layers that the model calls."""

    def __init__(self, skeleton: Skeleton, max_len: int) -> None:
        """Raises FallbackError. The skeleton must be in fp32, and is of no use after."""
        self.attention: list[AttentionCall] = []
        self.top_k: dict[str, int] = {}
        self.used: set[str] = set()
        self._skeleton, self._max_len = skeleton, max_len
        self._names = {module: name for name, module in skeleton.model.named_modules()}
        self._expected: dict[tuple[str, int], Tensor] = {}
        self._calls: Counter[str] = Counter()
        self._recording = True
        self._window = cache(partial(find_window, max_len=max_len))
        self._noise = cache(_noise)
        self._fill()
        with torch.no_grad():
            self._compare_runs()

    def _fill(self) -> None:
        for small in self._skeleton.small_tensors:
            shape = small.like.shape
            if small.like.is_floating_point():
                noise = self._noise(small.like.numel(), 0).view(shape)
                value = noise * shape[-1] ** -0.5 if len(shape) == 2 else 1 + noise / 8
                for name in small.names:
                    self._skeleton.set(name, value)
        for matrix in self._skeleton.matrices:
            matrix.run = partial(self._matrix, matrix)
        for experts in self._skeleton.experts:
            experts.run = partial(self._experts, experts)

    def _compare_runs(self) -> None:
        skeleton, count = self._skeleton, min(_TOKENS, self._max_len)
        vocabulary = skeleton.model.config.get_text_config().vocab_size
        ids = (vocabulary // 2 + 3 * torch.arange(count + 1)) % vocabulary
        logits = skeleton.model(input_ids=ids[None, :count], use_cache=False).logits[0]
        if logits.shape != (count, vocabulary):
            raise FallbackError(
                f"it gives {logits.shape[-1]} logits for a vocabulary of {vocabulary}"
            )
        self._compare("the logits", logits)
        self._recording, calls = False, self._calls

        # With one more token, as from another request, at the last position that may be served.
        positions = torch.tensor([*range(count), self._max_len - 1])

        def run(attend: Any, **more: Any) -> None:
            self._calls = Counter()
            hidden = skeleton.hidden(ids, positions, attend, **more)
            self._compare("the logits", skeleton.logits(hidden))
            if self._calls != calls:
                raise FallbackError("the layers that it runs depend on the length of the sequence")

        skeleton.split(_MASKED)
        run(self._record_attention)
        if not self.attention:
            raise FallbackError("it never calls transformers' attention interface")
        skeleton.split()
        parameters = inspect.signature(skeleton.model.forward).parameters
        key, known = "cache" if "cache" in parameters else "past_key_values", iter(self.attention)
        run(lambda _, q, k, v, *__, **___: next(known).reference(q, k, v), **{key: _LongCache()})

    def _record_attention(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> Tensor:
        window = self._window(attention_mask)  # the mask counts, whatever `sliding_window` says
        call = describe_call(self._names[module], module, (q, k, v), window, options)
        self.attention.append(call)
        return call.reference(q, k, v)

    def _matrix(self, matrix: MatrixPlaceholder, x: Tensor) -> Tensor:
        if matrix.lookup and not 0 <= x.min() <= x.max() < matrix.shape[0]:
            raise FallbackError(
                f"{matrix.name} has no row for position {self._max_len - 1}",
                "Lower --max-model-len.",
            )
        x = x[..., None] if matrix.lookup else x
        return self._noise_output(matrix.name, x, matrix.outputs)

    def _experts(
        self, experts: ExpertsPlaceholder, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        if ids.shape != weights.shape or ids.shape[:-1] != (len(x),) or ids.max() >= experts.count:
            raise FallbackError("its router does not choose a few of its experts for each token")
        self.top_k[experts.name] = ids.shape[1]
        self._compare(f"the routing of {experts.name}", weights * (1 + ids))
        return self._noise_output(experts.name, x, experts.hidden)

    def _noise_output(self, name: str, x: Tensor, outputs: int) -> Tensor:
        self.used.add(name)
        self._compare(f"the input of {name}", x)
        rows, start = x.shape[:-1].numel(), self._calls.total() % 1024
        noise = self._noise(1024 + rows * outputs, 0)[start : start + rows * outputs]
        return noise.view(*x.shape[:-1], outputs).clone()

    def _compare(self, what: str, x: Tensor) -> None:
        """Record a few random projections of each row, or check them against the first run's."""
        self._calls[what] += 1
        key, rows = (what, self._calls[what]), x.reshape(-1, x.shape[-1]).float()
        projections = rows @ self._noise(4 * rows.shape[1], 1).view(-1, 4)
        if self._recording:
            self._expected[key] = projections
        elif (expected := self._expected.get(key)) is not None:
            count = len(expected)
            limit = _TOLERANCE * rows[:count].norm(dim=1, keepdim=True)
            if len(rows) < count or not ((projections[:count] - expected).abs() <= limit).all():
                raise FallbackError(
                    f"in its self-check, {what} differs from transformers'. Outside its "
                    "attention, it mixes tokens or reads positions or lengths in its own way"
                )


def _noise(count: int, seed: int) -> Tensor:
    """A longer run begins with the values of a shorter one."""
    return torch.rand(count, generator=torch.Generator().manual_seed(seed)) * 3.4 - 1.7
