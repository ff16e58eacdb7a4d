"""The model's forward pass: eager, or replayed from a captured graph when every request decodes."""

import bisect
import logging
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from core.layers import CachingLayer, Model, Stack
from core.layers.caching import cache_group
from core.platforms import CaptureError, Capturer
from core.step.batch import Batch
from core.step.lookahead import decode_tokens
from core.worker.input_builder import DecodeShape

log = logging.getLogger(__name__)

Outputs = tuple[Tensor, Tensor | None]
"""The hidden states and, from a captured step, the logits of all of them."""

SyncCaptureFailure = Callable[[str | None], str | None]
"""Takes this rank's capture error or None, and returns the first error of its stage's ranks."""


class _Graph(NamedTuple):
    """A captured step, and the tensors that its replays write."""

    outputs: Outputs
    replay: Callable[[], None]


class GraphRunner:
    """Runs the model, and keeps a captured graph for each shape of decode step."""

    def __init__(
        self,
        model: Model,
        capturer: Capturer | None,
        max_requests: int,
        sync_failure: SyncCaptureFailure | None = None,
    ) -> None:
        self.model = model
        self._capturer, self._sync_failure = capturer, sync_failure
        most = max_requests if model.max_captured is None else min(max_requests, model.max_captured)
        self._sizes = capturer.sizes(most) if capturer and most else []
        self._captures: dict[DecodeShape, _Graph] = {}
        self._capturing = bool(self._sizes)
        layers = (layer for layer in model.modules() if isinstance(layer, CachingLayer))
        self._backends = {layer.backend: cache_group(layer) for layer in layers}
        stacks = (each for each in model.modules() if isinstance(each, Stack))
        self._stack = next((each for each in stacks if each.stages.size > 1), None)
        self.pipelined = self._stack is not None
        self.last_stage = self._stack is None or self._stack.stages.last

    def shapes_to_warm(self, lookahead: int, token_budget: int) -> list[DecodeShape]:
        """Every shape that a step can be padded to. The largest is first, so that the rest fit in
        its memory. A lazy capturer warms only one, and captures the others on first use."""
        if not self._capturer or self._capturer.lazy:
            return [(1, 1)]
        # A shape is kept if the smallest batch that is padded to it fits the token budget.
        fewest = [1, *(size + 1 for size in self._sizes)]
        return [
            (size, width)
            for size, requests in zip(self._sizes, fewest, strict=False)
            for width in range(1, decode_tokens(lookahead) + 1)
            if requests * width <= token_budget
        ][::-1]

    def end_warm_up(self) -> None:
        """Stop capturing new shapes, unless the capturer is lazy."""
        self._capturing &= bool(self._capturer and self._capturer.lazy)

    def padded_size(self, requests: int) -> int | None:
        """What to pad a step of `requests` decodes to, or None if they run eagerly."""
        index = bisect.bisect_left(self._sizes, requests)
        return self._sizes[index] if index < len(self._sizes) else None

    def will_capture(self, shape: DecodeShape) -> bool:
        return self._capturing and shape not in self._captures

    def forward(self, batch: Batch, shape: DecodeShape | None) -> Outputs:
        """Run the model: replay or capture a graph if a `shape` is given, or else run eagerly."""
        if self._stack is not None:
            self._stack.receive(len(batch.slots))
        self.prepare(batch)
        if shape and (graph := self._captures.get(shape)):
            graph.replay()
            outputs = graph.outputs
        else:
            captured = self.capture(batch, shape) if shape and self._capturing else None
            outputs = captured or (self.model(batch), None)
        if self._stack is not None:
            self._stack.send(len(batch.slots))
        return outputs

    def prepare(self, batch: Batch) -> None:
        """Let each backend compute what its layers share in this step."""
        for backend, group in self._backends.items():
            backend.prepare(batch.groups.get(group, batch) if batch.groups else batch)

    def capture(self, batch: Batch, shape: DecodeShape) -> Outputs | None:
        """Capture the step of a prepared batch, which may run it twice.

        Returns None if it cannot be captured. The step may then have run in part.
        """

        def step() -> Outputs:
            hidden = self.model(batch)
            return hidden, self.model.logits(hidden).float() if self.last_stage else None

        assert self._capturer
        graph, failure = None, None
        try:
            graph = _Graph(*self._capturer.capture(step))
        except CaptureError as error:
            failure = str(error)
        if self._sync_failure:  # the ranks run the same collectives only if all of them fall back
            failure = self._sync_failure(failure)
        if graph and failure is None:
            self._captures[shape] = graph
            return graph.outputs
        log.warning("Steps cannot be captured, and will run slower: the model %s.", failure)
        self._capturing = False
        if not self.pipelined:  # other stages may go on capturing, and expect padded steps
            self._sizes = []
        return None
