from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from core.platforms import Platform, Stream
from core.step.pages import cdiv


class UploadBuffer:
    """Named arrays of 32-bit words, which the host writes and then uploads in one copy."""

    def __init__(self, platform: Platform, stream: Stream, **sizes: int) -> None:
        starts = [0, *accumulate(cdiv(size, 16) * 16 for size in sizes.values())]
        self._host = np.zeros(starts[-1], np.int32)
        self._device = platform.zeros(self._host.shape, torch.int32)
        self._stream = stream
        spans = {name: slice(at, at + sizes[name]) for name, at in zip(sizes, starts, strict=False)}
        self.host = {name: self._host[span] for name, span in spans.items()}
        self.device = {name: self._device[span] for name, span in spans.items()}

    def write(
        self, name: str, values: Sequence[int] | np.ndarray, padding: int | None = None
    ) -> None:
        self.host[name][: len(values)] = values
        if padding is not None:
            self.host[name][len(values) :] = padding

    def upload(self) -> None:
        self._stream.upload_into(self._device, self._host)
