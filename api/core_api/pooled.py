"""The outputs of one HTTP request to an embedding, scoring or classification model."""

import time

from core import PoolingJob, PoolingOutput
from core.errors import CoreError, EngineDeadError, RequestAbortedError
from core_api.errors import ApiError, retry_later
from core_api.request_queue import RequestQueue


class PooledOutputs:
    """Runs a request's inputs, and counts its token usage as an `OutputStream` does.

    Its holder must close it, which frees its places in the queue.
    """

    generated = 0

    def __init__(self, job: PoolingJob, inputs: int, queue: RequestQueue) -> None:
        self._job, self._queue, self._places = job, queue, (inputs, sum(job.prompt_lengths))
        self.prompt_tokens = self.cached_tokens = 0
        self.finished = False
        self.first_output_at: float | None = None

    async def wait(self) -> list[PoolingOutput]:
        try:
            results = await self._job
        except EngineDeadError:
            raise
        except RequestAbortedError as error:
            raise retry_later(503, str(error), 1) from None
        except CoreError as error:  # a retry would fail in the same way
            raise ApiError(500, str(error), headers={"x-should-retry": "false"}) from None
        self.prompt_tokens = sum(len(each.prompt_token_ids) for each in results)
        self.cached_tokens = sum(each.num_cached_tokens for each in results)
        self.finished, self.first_output_at = True, time.monotonic()
        return [each.outputs for each in results]

    async def aclose(self) -> None:
        self._queue.release(*self._places)
        self._places = (0, 0)
