"""The model's forward pass: eager, or replayed from graphs."""

import bisect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from core.attention import AttentionBackend
from core.layers import CachingLayer, Model, Stack
from core.layers.caching import cache_group
from core.parallel.dp_step import DPStep
from core.platforms import Capturer
from core.step.batch import Batch
from core.step.cache_group import CacheGroup
from core.step.lookahead import decode_tokens
from core.worker.graph_set import GraphSet, SyncCaptureFailure
from core.worker.input_builder import DecodeShape, StepInputs
from core.worker.piecewise import PiecewiseBatch, attention_outside


class GraphRunner:
    """Runs the model. It keeps a graph for each shape of decode step and, if the platform asks for
    them, piecewise graphs for short steps with prefills."""

    def __init__(
        self,
        model: Model,
        capturer: Capturer | None,
        max_requests: int,
        sync_failure: SyncCaptureFailure | None = None,
        *,
        token_budget: int = 0,
        lookahead: int = 0,
        dp_step: DPStep | None = None,
        draft_model: Model | None = None,
    ) -> None:
        """Under DP attention, which has a `dp_step`, a step with a prefill is never captured."""
        self.model, self._dp_step = model, dp_step
        most = max_requests if model.max_captured is None else min(max_requests, model.max_captured)
        self._capturer = capturer = capturer if most else None
        self._sync_failure, self._token_budget = sync_failure, token_budget
        self._widths = range(1, decode_tokens(lookahead) + 1)
        self.whole_steps = bool(capturer and capturer.whole_steps)
        """Whether input preparation, sampling and drafting are captured too."""
        self._sizes = capturer.sizes(most) if capturer else []
        self._token_sizes: list[int] = []
        if capturer and self.whole_steps and model.max_captured is None and not dp_step:
            self._token_sizes = capturer.token_sizes(token_budget)
        self._sets: list[GraphSet] = []
        self._captures = self.graph_set("the model")

        draft_layers = _caching_layers(draft_model or model)
        layers = [*_caching_layers(model), *draft_layers]
        self._attention_sites = {layer.site for layer in layers}
        self._backends, self._draft_backends = _preparing(layers), _preparing(draft_layers)
        stacks = (each for each in model.modules() if isinstance(each, Stack))
        self._stack = next((each for each in stacks if each.stages.size > 1), None)
        self.pipelined, self.dp_attention = self._stack is not None, dp_step is not None
        self.last_stage = self._stack is None or self._stack.stages.last

    def graph_set(self, name: str) -> GraphSet:
        """Make a set for another part of the step. `name` is for its warnings."""
        decodes = max(self._sizes, default=0) * self._widths[-1]
        rows = max([decodes, *self._token_sizes]) if self.whole_steps else 0
        self._sets.append(GraphSet(name, self._capturer, self._sync_failure, rows))
        return self._sets[-1]

    def can_capture_with_sampling(self, shape: DecodeShape | int) -> bool:
        """Whether the forward pass of `shape` can be captured in one graph with sampling."""
        if self.pipelined or self.dp_attention:
            return False
        return bool(self._capturer and self._capturer.lazy and shape in self._captures)

    def shapes_to_warm(self) -> list[DecodeShape | int]:
        """Every decode shape, and then every token count, that a step can be padded to.

        The largest are first, so that the rest fit in their memory. A lazy capturer warms only one,
        and captures the others on first use.
        """
        if not self._capturer or self._capturer.lazy:
            return [(1, 1)]
        # A shape is kept if the smallest batch that is padded to it fits the token budget.
        fewest = [1, *(size + 1 for size in self._sizes)]
        decodes = [
            (size, width)
            for size, requests in zip(self._sizes, fewest, strict=False)
            for width in self._widths
            if requests * width <= self._token_budget
        ]
        return [*decodes[::-1], *self._token_sizes[::-1]]

    def end_warm_up(self) -> None:
        """Stop capturing new shapes, unless the capturer is lazy."""
        for graphs in self._sets:
            graphs.capturing &= bool(self._capturer and self._capturer.lazy)

    def padded_size(self, requests: int) -> int | None:
        """What to pad `requests` decodes to, or None if they run eagerly."""
        size = _round_up(requests, self._sizes)
        return size if self._worth_padding((size, 1)) else None

    def padded_tokens(self, tokens: int) -> int | None:
        """What to pad a step with prefills to, or None if it runs eagerly."""
        size = _round_up(tokens, self._token_sizes)
        return size if self._worth_padding(size) else None

    def _worth_padding(self, shape: object) -> bool:
        """After a capture has failed, only a pipeline goes on padding: its other stages do."""
        return shape in self._captures or self._captures.capturing or self.pipelined

    def set_ragged(self, ragged: bool) -> None:
        """Say whether the DP ranks' next passes may have different numbers of tokens."""
        if self._dp_step:
            self._dp_step.ragged = ragged

    def will_capture(self, shape: DecodeShape) -> bool:
        return self._captures.capturing and shape not in self._captures

    def forward(self, inputs: StepInputs) -> Tensor:
        """Return the hidden states of this stage's blocks. Rows of padding may follow them."""
        if self._stack is None:
            return self.run_model(inputs)
        self._stack.receive(len(inputs.batch.slots))
        hidden = self.run_model(inputs)
        self._stack.send(len(inputs.batch.slots))
        return hidden

    def run_model(self, inputs: StepInputs) -> Tensor:
        """Fill in the batch and run the model, with no transfers between stages."""

        def whole_pass(batch: Batch) -> Tensor:
            inputs.fill()
            self.prepare(batch)
            return self.model(batch)

        if inputs.fills_in_graph:
            return self.run(self._captures, inputs, whole_pass)
        inputs.fill()
        self.prepare(inputs.batch)
        return self.run(self._captures, inputs, self.model)

    def run(
        self, graphs: GraphSet, inputs: StepInputs, layers: Callable[[Batch], Tensor]
    ) -> Tensor:
        """Run some of the model's layers over a step's batch, as one of `graphs` if it has one."""
        self._batch = inputs.batch
        if inputs.fills_in_graph and graphs is not self._captures and inputs.shape not in graphs:
            self.prepare(inputs.batch)  # the model's replay skipped what this does on the host
        piecewise = partial(self._in_pieces, layers) if isinstance(inputs.shape, int) else None
        return graphs.run(inputs.shape, partial(layers, inputs.batch), piecewise)

    def _in_pieces(self, layers: Callable[[Batch], Tensor]) -> Tensor:
        assert self._capturer
        with attention_outside(self._attention_sites):
            return layers(PiecewiseBatch(lambda: self._batch, self._capturer))

    def prepare(self, batch: Batch, drafting: bool = False) -> None:
        """Let each backend compute what its layers share in this step, or this pass of drafting."""
        for backend, group in (self._draft_backends if drafting else self._backends).items():
            prepare = backend.prepare if backend.captures_prepare else self.outside(backend.prepare)
            prepare(batch.groups.get(group, batch))

    def outside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that a graph must not capture. Each replay calls it from Python."""
        return self._capturer.split(function) if self._capturer and self.whole_steps else function


def _caching_layers(model: Model) -> list[CachingLayer]:
    return [layer for layer in model.modules() if isinstance(layer, CachingLayer)]


def _preparing(layers: list[CachingLayer]) -> dict[AttentionBackend, CacheGroup]:
    """The layers' backends that have something to prepare, with their groups."""
    return {
        layer.backend: cache_group(layer)
        for layer in layers
        if type(layer.backend).prepare is not AttentionBackend.prepare
    }


def _round_up(count: int, sizes: list[int]) -> int | None:
    index = bisect.bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else None
