"""Has the disk fetch a rank's next slices while it repacks and uploads the present ones."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from core.weights import Checkpoint, Packing, Part

WINDOW = 1 << 30


class ReadAhead:
    def __init__(self, checkpoint: Checkpoint, parts: Mapping[Part, Packing]) -> None:
        """The parts are in the order in which they will be read."""
        self._checkpoint, self._coming = checkpoint, deque(parts.items())
        self._thread = ThreadPoolExecutor(1, "core-read-ahead")
        self._ahead = 0

    def advance(self, consumed: int) -> None:
        """So many more bytes of weights are about to be read."""
        self._ahead -= consumed
        while self._coming and self._ahead < WINDOW:
            part, packing = self._coming.popleft()
            self._ahead += packing.nbytes(part.rows.width, part.columns.width)
            # Columns are scattered over every page of their rows, so only rows can be left out.
            share, size = (
                (part.columns, part.inputs) if part.transposed else (part.rows, part.outputs)
            )
            index, count = part.slab[1:] if part.slab else (0, 1)
            span = [(index + edge / size) / count for edge in (share.start, share.stop)]
            for name in (part.tensor, f"{part.module}.weight_packed"):
                self._thread.submit(self._checkpoint.will_read, name, *span)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
