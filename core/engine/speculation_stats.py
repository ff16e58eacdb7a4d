import logging
import time

from core.messages import EngineOutput

log = logging.getLogger(__name__)

INTERVAL = 10.0


class SpeculationStats:
    """Counts drafts, and logs their acceptance rate every few seconds."""

    def __init__(self) -> None:
        self._drafted = self._accepted = 0
        self._since = -INTERVAL

    def add(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            self._drafted += output.drafted
            self._accepted += output.accepted
        if self._drafted >= 50 and (now := time.monotonic()) - self._since >= INTERVAL:
            share = 100 * self._accepted / self._drafted
            log.info("Speculation: %.0f%% of the last %d drafts accepted", share, self._drafted)
            self._drafted, self._accepted, self._since = 0, 0, now
