"""The `core run-batch` command."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import aclosing, closing

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from core.errors import EngineDeadError, StartupError, printable
from core.plugins import Registry
from core_api.batch.lines import BatchLine, read_lines
from core_api.batch.results import ResultsFile
from core_api.errors import Json, as_api_error
from core_api.protocols import MODEL_ROUTES
from core_api.service import Service
from core_api.settings import BatchSettings
from core_api.startup import exit_on_sigterm, start_engine

log = logging.getLogger("core.api")

_MIN_IN_FLIGHT = 512
_LOG_SECONDS = 10


def run(settings: BatchSettings, registry: Registry) -> int:
    exit_on_sigterm(143)
    lines, output = read_lines(settings), settings.output_file
    if output.is_file() and output.samefile(settings.input_file):
        raise StartupError("-i and -o are the same file. Choose another -o.")
    with closing(ResultsFile(output, lines, settings.overwrite)) as results:
        batch = _BatchRunner(results, len(lines))
        for line in lines:
            if line.error:
                batch.record(line, None, {"error": {"message": line.error}})
        if pending := [line for line in lines if not line.error and line.id not in results.done]:
            with closing(start_engine(settings)) as llm:
                asyncio.run(batch.run(Service(llm, settings, None), pending))
    results.sort()
    earlier = f" ({len(results.done)} by an earlier run)" if results.done else ""
    answered = len(lines) - len(batch.failures)
    print(f"{answered} answered{earlier}, {len(batch.failures)} failed.", file=sys.stderr)
    for number, message in sorted(batch.failures)[:5]:
        print(f"Line {number}: {printable(message)}", file=sys.stderr)
    return 0


class _BatchRunner:
    """Runs a batch's requests concurrently, records their results and shows progress."""

    def __init__(self, results: ResultsFile, total: int) -> None:
        self.failures: list[tuple[int, str]] = []
        self._results, self._total, self._done = results, total, len(results.done)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True)
        self._bar = self._progress.add_task("Answering", total=total, completed=self._done)
        self._logged = time.monotonic()

    def record(
        self, line: BatchLine, status: int | None, body: dict[str, dict[str, str]] | bytes
    ) -> None:
        self._results.add(line, status, msgspec.Raw(body) if isinstance(body, bytes) else body)
        if not isinstance(body, bytes):
            self.failures.append((line.number, body["error"]["message"]))
        self._done += 1
        self._progress.advance(self._bar)
        if not sys.stderr.isatty() and time.monotonic() - self._logged > _LOG_SECONDS:
            log.info("%d of %d requests are done.", self._done, self._total)
            self._logged = time.monotonic()

    async def run(self, service: Service, lines: list[BatchLine]) -> None:
        queue, num_workers = (
            iter(lines),
            max(_MIN_IN_FLIGHT, 2 * (service.settings.max_num_seqs or 0)),
        )
        if sys.stderr.isatty():
            self._progress.start()
        try:
            await asyncio.gather(*(self._worker(service, queue) for _ in range(num_workers)))
        except EngineDeadError as error:
            raise EngineDeadError(f"{error} The same command resumes the batch.") from None
        finally:
            if sys.stderr.isatty():
                self._progress.stop()

    async def _worker(self, service: Service, queue: Iterator[BatchLine]) -> None:
        for line in queue:
            route = MODEL_ROUTES[line.url]
            body: Json | bytes
            try:
                request = route.request.model_validate({**(line.body or {}), "stream": False})
                builder = await route.handler(service, request)
                async with aclosing(builder.generation):
                    status, body = 200, await builder.build()
            except EngineDeadError:
                raise
            except Exception as error:
                failure = as_api_error(error)
                status, body = failure.status, failure.body(line.url)
            self.record(line, status, body)
