"""Piecewise graphs, for steps with prefills.

Most of a model treats every token alike, so its launches depend only on the number of tokens. That
part is captured. Attention depends on how the tokens are divided among requests, so it is called
from Python between the captured pieces, with the batch of the current step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from core.ops import Site
from core.platforms import CaptureError, Capturer
from core.step.batch import Batch

_SAME_IN_EVERY_STEP = ("token_ids", "positions", "slots", "page_table", "rope_positions", "images")


class PiecewiseBatch(Batch):
    """The batch that a model is given while its pieces are captured.

    Whatever describes the requests would be stale in a replay, so reading it fails the capture.
    """

    def __init__(self, current: Callable[[], Batch], capturer: Capturer) -> None:
        """`current` returns the batch of whichever step is running."""

        def of_group(group: Any) -> Batch:
            return PiecewiseBatch(lambda: current().groups[group], capturer)

        fields = {name: getattr(current(), name) for name in _SAME_IN_EVERY_STEP}
        fields["groups"] = {group: of_group(group) for group in current().groups}
        for name, value in (fields | {"_current": current, "_capturer": capturer}).items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in Batch.__dataclass_fields__:
            raise CaptureError(f"reads batch.{name} outside attention, in a step with a prefill")
        raise AttributeError(name)

    def outside_graph(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._capturer.split(lambda *inputs: function(self._current(), *inputs))(*args)


@contextmanager
def attention_outside(sites: Iterable[Site]) -> Iterator[None]:
    """Keep these sites' backends out of the capture, unless they do that for themselves."""

    def outside(run: Callable[..., Any], batch: Batch, *inputs: Any) -> Any:
        return batch.outside_graph(run, *inputs)

    runs = {site: site.run for site in sites if not site.implementation.splits_itself}
    for site, run in runs.items():
        site.run = partial(outside, run)
    try:
        yield
    finally:
        for site, run in runs.items():
            site.run = run
