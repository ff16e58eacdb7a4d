"""Capturing one part of a step for each shape that it takes, and replaying it."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from core.platforms import CaptureError, Capturer

log = logging.getLogger(__name__)

SyncCaptureFailure = Callable[[str | None], str | None]
"""Takes this rank's capture error or None, and returns the first error of its stage's ranks."""


class Graph(NamedTuple):
    """A captured function, and the tensor that its replays write."""

    output: Any
    replay: Callable[[], None]


class GraphSet(dict[Hashable, Graph]):
    """The graphs of one part of a step, such as the forward pass or sampling, by shape.

    A graph reads the addresses that it was captured with. So for one graph to feed another, all the
    graphs of a set write their result to the start of one buffer, which is returned whole.
    """

    def __init__(
        self,
        name: str,
        capturer: Capturer | None,
        sync_failure: SyncCaptureFailure | None,
        buffer_rows: int,
    ) -> None:
        """With no `buffer_rows`, a result lasts only until any graph is next replayed."""
        self._name, self._capturer, self._sync_failure = name, capturer, sync_failure
        self._buffer_rows = buffer_rows
        self._buffers: dict[tuple[int, ...], Tensor] = {}  # by the shape of a row
        self.capturing = capturer is not None
        """Whether a new shape is captured. Otherwise it runs eagerly."""

    def run(
        self,
        shape: Hashable | None,
        function: Callable[[], Any],
        capturable: Callable[[], Any] | None = None,
    ) -> Any:
        """Replay the graph for `shape`, or capture it, or else call `function`. None is eager.

        If `capturable` is given, it is captured in place of `function`. A capture may run it twice.
        """
        if shape is None:
            return function()
        if graph := self.get(shape):
            graph.replay()
            return graph.output
        if self.capturing and (graph := self._capture(capturable or function)):
            self[shape] = graph
            return graph.output
        return self._to_buffer(function())

    def _capture(self, function: Callable[[], Any]) -> Graph | None:
        assert self._capturer
        graph, failure, buffers = None, None, []
        try:
            if self._buffer_rows:
                _, replay = self._capturer.capture(
                    lambda: buffers.append(self._to_buffer(function()))
                )
                graph = Graph(buffers[-1], replay)
            else:
                graph = Graph(*self._capturer.capture(function))
        except CaptureError as error:
            failure = str(error)
        if self._sync_failure:  # the ranks run the same collectives only if all of them fall back
            failure = self._sync_failure(failure)
        if failure is None:
            return graph
        scope = "Some steps" if self else "Steps"
        log.warning(
            "%s cannot be captured, and will run slower: %s %s.", scope, self._name, failure
        )
        self.capturing = False
        return None

    def _to_buffer(self, result: Tensor | None) -> Tensor | None:
        if result is None or not self._buffer_rows:
            return result
        if (row := result.shape[1:]) not in self._buffers:
            self._buffers[row] = result.new_zeros(self._buffer_rows, *row)
        self._buffers[row][: len(result)].copy_(result)
        return self._buffers[row]
