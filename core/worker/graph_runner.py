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

AgreeOnCapture = Callable[[str | None], str | None]
"""Given why this rank's capture failed, or None, returns why that of any rank in its stage did."""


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
        agree: AgreeOnCapture | None = None,
    ) -> None:
        self.model = model
        self._capturer, self._agree = capturer, agree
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
        its memory. A capturer that is cheap enough to wait for a shape's first use gets one."""
        if not self._capturer or self._capturer.lazy:
            return [(1, 1)]
        # The budget limits a step before it is padded, when it may have as few as these requests.
        fewest = [1, *(size + 1 for size in self._sizes)]
        return [
            (size, width)
            for size, requests in zip(self._sizes, fewest, strict=False)
            for width in range(1, decode_tokens(lookahead) + 1)
            if requests * width <= token_budget
        ][::-1]

    def end_warm_up(self) -> None:
        """From now on, a capturer that would stall requests is not used again."""
        self._capturing &= bool(self._capturer and self._capturer.lazy)

    def padded_size(self, requests: int) -> int | None:
        """What to pad so many decodes to, or None if they run eagerly."""
        index = bisect.bisect_left(self._sizes, requests)
        return self._sizes[index] if index < len(self._sizes) else None

    def will_capture(self, shape: DecodeShape) -> bool:
        return self._capturing and shape not in self._captures

    def forward(self, batch: Batch, shape: DecodeShape | None) -> Outputs:
        """With a `shape`, the batch is in the tensors that steps of that shape always use."""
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
        if self._agree:  # the ranks run the same collectives only if all of them fall back
            failure = self._agree(failure)
        if graph and failure is None:
            self._captures[shape] = graph
            return graph.outputs
        log.warning("Steps cannot be captured, and will run slower: the model %s.", failure)
        self._capturing = False
        if not self.pipelined:  # other stages may go on capturing, and expect padded steps
            self._sizes = []
        return None
