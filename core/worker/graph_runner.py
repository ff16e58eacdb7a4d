"""The model's forward pass: eager, or replayed from a capture when every request decodes."""

import bisect
import logging
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from torch import Tensor

from core.attention import Batch
from core.layers import CachingLayer, Model, Stack
from core.platforms import CaptureError, Capturer

log = logging.getLogger(__name__)

Outputs = tuple[Tensor, Tensor | None]
"""Hidden states and, from a captured step, the logits of all of them."""


class _Capture(NamedTuple):
    outputs: Outputs
    replay: Callable[[], None]


class GraphRunner:
    def __init__(self, model: Model, capturer: Capturer | None, max_requests: int) -> None:
        self.model = model
        self._capturer = capturer
        most = max_requests if model.max_captured is None else min(max_requests, model.max_captured)
        self._sizes = capturer.sizes(most) if capturer and most else []
        self._captures: dict[tuple[int, int], _Capture] = {}  # by requests, tokens per request
        layers = (layer for layer in model.modules() if isinstance(layer, CachingLayer))
        self._backends = list(dict.fromkeys(layer.backend for layer in layers))
        stacks = (each for each in model.modules() if isinstance(each, Stack))
        self._stack = next((each for each in stacks if each.stages.size > 1), None)
        self.pipelined = self._stack is not None
        self.last_stage = self._stack is None or self._stack.stages.last

    def shapes_to_warm(self, lookahead: int) -> list[tuple[int, int]]:
        """Requests, and drafts for each. Largest first, so that the rest fit in its memory."""
        if not self._capturer or self._capturer.lazy:
            return [(1, 0)]
        return list(product(self._sizes, range(lookahead + 1)))[::-1]

    def captured_size(self, requests: int) -> int | None:
        """What to pad so many decodes to, or None if they run eagerly."""
        index = bisect.bisect_left(self._sizes, requests)
        return self._sizes[index] if index < len(self._sizes) else None

    def forward(self, batch: Batch, captured: bool) -> Outputs:
        """Captured steps of one size must all come in the same tensors."""
        if self._stack is not None:
            self._stack.receive(len(batch.slots))
        outputs = self._replay(batch) if captured else self._run(batch)
        if self._stack is not None:
            self._stack.send(len(batch.slots))
        return outputs

    def _run(self, batch: Batch) -> Outputs:
        self.prepare(batch)
        return self.model(batch), None

    def _replay(self, batch: Batch) -> Outputs:
        key = (batch.rows.numel(), batch.slots.numel() // batch.rows.numel())
        if key not in self._captures:
            return self._capture(key, batch)
        outputs, replay = self._captures[key]
        self.prepare(batch)
        replay()
        return outputs

    def _capture(self, key: tuple[int, int], batch: Batch) -> Outputs:
        def step() -> Outputs:
            hidden = self.model(batch)
            return hidden, self.model.logits(hidden).float() if self.last_stage else None

        assert self._capturer
        self.prepare(batch)
        try:
            outputs, replay = self._capturer.capture(step)
        except CaptureError as error:
            log.warning("Steps cannot be captured, and will run slower: the model %s.", error)
            self._sizes = []
            return self._run(batch)  # a forward pass can be repeated: it writes the same slots
        self._captures[key] = _Capture(outputs, replay)
        return outputs

    def prepare(self, batch: Batch) -> None:
        for backend in self._backends:
            backend.prepare(batch)
