"""The ranges of step sizes that each get their own choice of kernel, and the dispatch among them.

A matmul that wins at one token seldom wins at a thousand, so rivals are timed in each class.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache
from core.kernels.messages import SizeClass
from core.ops import Op
from core.platforms import Platform
from core.weights import Quantized

_TOKENS = (4, 16, 32, 64, 128, 256, 1024)
_DECODES = (4, 32, 128)
_PREFILL_TOKENS = (512,)


def size_classes(op: Op, platform: Platform) -> tuple[SizeClass, ...]:
    """An op's classes, ascending. One with a cache has classes of decodes and then of prefills."""
    settings = platform.settings
    tokens = settings.max_num_batched_tokens or platform.max_num_batched_tokens
    requests = settings.max_num_seqs or platform.max_num_seqs

    def up_to(most: int, limits: Sequence[int], decoding: bool) -> tuple[SizeClass, ...]:
        return tuple(SizeClass(n, decoding) for n in (*(n for n in limits if n < most), most))

    if not op.stateful:
        return up_to(tokens, _TOKENS, False)
    return up_to(requests, _DECODES, True) + up_to(tokens, _PREFILL_TOKENS, False)


class ClassTable:
    """A lookup from a step's size to what serves its class. A step larger than every class, as
    when ranks gather their tokens, belongs to the last."""

    def __init__(self, members: Mapping[SizeClass, Any]) -> None:
        self._by_phase = {}
        for decoding in (False, True):
            own = {size: each for size, each in members.items() if size.decoding == decoding}
            own = own or dict(members)
            self._by_phase[decoding] = [size.limit for size in own][:-1], [*own.values()]

    def find(self, size: int, decoding: bool = False) -> Any:
        limits, members = self._by_phase[decoding]
        return members[bisect.bisect_left(limits, size)]


def function_by_size(functions: Mapping[SizeClass, Callable[..., Any]]) -> Callable[..., Any]:
    """Return a function that passes each call on, by the rows of its first argument."""
    table = ClassTable(functions)

    def call(x: Tensor | Quantized, *args: Any, **options: Any) -> Any:
        rows = len(x.codes) if isinstance(x, Quantized) else x.numel() // x.shape[-1]
        return table.find(rows)(x, *args, **options)

    return call


class BackendBySize(AttentionBackend):
    """A backend that passes each step to one of several, which all have the same `layout`."""

    def __init__(self, backends: Mapping[SizeClass, AttentionBackend]) -> None:
        self._first = first = next(iter(backends.values()))
        super().__init__(first.spec)
        self._table = ClassTable(backends)
        self.rotates, self.absorbs, self.layout = first.rotates, first.absorbs, first.layout
        self.captures_prepare = all(each.captures_prepare for each in backends.values())
        self.splits_itself = all(each.splits_itself for each in backends.values())

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        return self._first.page_shapes()

    def prepare(self, batch: Batch) -> None:
        """The choice depends only on what every replay of a captured step shares."""
        tokens, requests = len(batch.slots), len(batch.rows)
        decoding = tokens == requests if batch.prefills is None else not batch.prefills
        self._chosen: AttentionBackend = self._table.find(
            requests if decoding else tokens, decoding
        )
        self._chosen.prepare(batch)

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        return self._chosen(batch, cache, *inputs)
