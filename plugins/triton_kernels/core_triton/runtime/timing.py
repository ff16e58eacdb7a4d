"""Timing a kernel on the device, and searching for its best tiles."""

import logging
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from msgspec import structs

from core.errors import summarize
from core.platforms import CaptureError, Capturer
from core_triton.tiles import Tile, Tiles

log = logging.getLogger("core.triton")

_FLUSH_BYTES = 512 << 20  # twice the largest cache
_GAIN = 0.97  # a smaller improvement may be noise


def device_seconds(
    runtime: Any, capturer: Capturer, device: torch.device, call: Callable[[], object]
) -> float:
    """Time a call as it runs in a step: replayed from a graph, and with cold caches."""

    def discarding() -> None:
        call()

    run: Callable[[], None] = discarding
    with suppress(CaptureError):
        run = capturer.capture(discarding)[1]
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    events = [[runtime.Event(enable_timing=True) for _ in range(2)] for _ in range(15)]
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    runtime.synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000


def tune(tiles: Tiles, cost: Callable[[], float]) -> None:
    """For each tile that `cost` uses, move to a better neighbour for as long as there is one."""
    tiles.last_used.clear()
    least = cost()
    for key, first in dict(tiles.last_used).items():
        best, tried = first, {first}
        while candidate := next((t for t in _neighbours(key, best) if t not in tried), None):
            tried.add(candidate)
            tiles.tuned[key] = candidate
            try:
                seconds = cost()
            except Exception as error:  # as when it does not fit shared memory
                log.debug("%s fails for %s: %s", candidate, key, summarize(error))
                seconds = math.inf
            if seconds < least * _GAIN:
                best, least = candidate, seconds
        tiles.tuned[key] = best
        if best != first:
            log.info("Tuned %s: %s", key, best)
    tiles.save()


def _neighbours(key: str, tile: Tile) -> Iterator[Tile]:
    limits = {"rows": (16, 256), "columns": (16, 256), "depth": (32, 512), "warps": (2, 16)}
    if key.startswith(("attention", "latent", "index", "scan")):
        del limits["depth"]
    for name, (least, most) in limits.items():
        for side in (getattr(tile, name) * 2, getattr(tile, name) // 2):
            if least <= side <= most:
                yield structs.replace(tile, **{name: side})
    for stages in (tile.stages + 1, tile.stages - 1):
        if 1 <= stages <= 6:
            yield structs.replace(tile, stages=stages)
