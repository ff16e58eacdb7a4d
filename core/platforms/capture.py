"""The interface through which a platform captures steps and replays them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class CaptureError(Exception):
    """The step did something that a replay could not repeat, such as reading a tensor's value."""


class Capturer(ABC):
    """A recorder of steps, such as CUDA graphs. It captures a step over fixed buffers, so that
    later steps of the same shape skip Python."""

    lazy: bool = False
    """Whether a capture is cheap enough for each size to be captured on its first use."""

    captures_references: bool = True
    """False if reference ops should run between the captured pieces."""

    whole_steps: bool = False
    """Whether to capture input preparation, sampling and drafting too, and short steps with
    prefills. This suits a device where launching costs much and padding little. It cannot be
    `lazy`, and the platform's stream must copy a step's results before the next step runs."""

    def token_sizes(self, most: int) -> list[int]:
        """With `whole_steps`: the token counts, ascending, at which steps with prefills are
        captured in pieces around attention. A step is padded to the next one."""
        return []

    @abstractmethod
    def sizes(self, most: int) -> list[int]:
        """The request counts to capture, ascending. A step is padded to the next one."""

    @abstractmethod
    def capture(self, step: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Run `step`. Return its result, and a function that computes it again in place.

        Captures may share memory: a result holds only until the next capture or replay.
        """

    @abstractmethod
    def split(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function`, which returns tensors, so that it stays outside the capture and every
        replay calls it."""
