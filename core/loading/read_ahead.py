"""Prefetches a rank's next weights from disk while it repacks and uploads the current ones."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from core.weights import Checkpoint, Packing, Part

PREFETCH_BYTES = 1 << 30


class ReadAhead:
    """A thread that asks the kernel for weights, at most `PREFETCH_BYTES` ahead of the loader."""

    def __init__(self, checkpoint: Checkpoint, parts: Mapping[Part, Packing]) -> None:
        """The parts are in the order in which they will be read."""
        self._checkpoint, self._queue = checkpoint, deque(parts.items())
        self._thread = ThreadPoolExecutor(1, "core-read-ahead")
        self._bytes_ahead = 0

    def advance(self, consumed: int) -> None:
        """Note that the loader is about to read `consumed` more bytes."""
        self._bytes_ahead -= consumed
        while self._queue and self._bytes_ahead < PREFETCH_BYTES:
            part, packing = self._queue.popleft()
            self._bytes_ahead += packing.nbytes(part.rows.width, part.columns.width)
            self._thread.submit(self._prefetch, part.as_stored(self._checkpoint))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _prefetch(self, part: Part) -> None:
        # A range of columns touches every page of its rows, so only rows can be skipped.
        rows, size = part.stored_outputs(part.rows.span), part.outputs * part.section[1]
        index, count = part.slab[1:] if part.slab else (0, 1)
        by_outputs = [(index + min(edge / size, 1)) / count for edge in (rows.start, rows.stop)]
        by_inputs = [
            (index + edge / part.inputs) / count for edge in (part.columns.start, part.columns.stop)
        ]
        self._checkpoint.will_read(part.tensor, *(by_inputs if part.transposed else by_outputs))
        # Quantised codes are stored by output, under a name that extends the tensor's.
        for suffix in ("_packed", "_blocks"):
            self._checkpoint.will_read(part.tensor + suffix, *by_outputs)
        self._checkpoint.will_read(f"{part.module}.qweight", *by_inputs)  # or else by input
