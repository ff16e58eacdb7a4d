"""`core bench serve`: measures any OpenAI-compatible server, at each point of a sweep."""

import asyncio
import itertools
import json
import math
import resource
import sys
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from core.errors import CoreError, printable
from core.plugins import Registry
from core_api.clients.bench import plot, summary
from core_api.clients.bench.agent import AgentDataset
from core_api.clients.bench.datasets import (
    WARM_UP_LEN,
    FileDataset,
    RandomDataset,
    Sample,
    for_warm_up,
    fresh_words,
)
from core_api.clients.bench.load_generator import LoadGenerator, LoadPoint, RequestTrace, TextSample
from core_api.clients.bench.results import Result, check_writable, save
from core_api.clients.bench.settings import ServeBenchSettings
from core_api.clients.connection import Connection, UnreachableError

SampleSource = Callable[[int], list[TextSample]]

_PROBE_WORDS = 8


def run(settings: ServeBenchSettings, registry: Registry) -> int:
    file = FileDataset(settings, settings.is_chat) if settings.dataset_path else None
    if settings.plot:
        plot.check_plot(settings.plot)
    for path in filter(None, (saved := _result_path(settings), settings.plot)):
        check_writable(path, settings.dataset_path)
    _allow_many_connections()
    points: dict[LoadPoint, Result] = {}

    async def record() -> None:
        async with aclosing(_sweep(settings, file)) as sweep:
            async for load, result in sweep:
                points[load] = result
                text = "\n" + summary.describe(result, load, settings)
                print(json.dumps(result) if settings.as_json else text, flush=True)
                if saved:
                    save(saved, [*points.values()])
                if not result["completed"]:
                    raise CoreError(f"Every request failed. {next(iter(result['failures']))}")

    try:
        asyncio.run(record())
    finally:  # an interrupted sweep keeps its finished points
        if len(points) > 1 and not settings.as_json:
            print("\n" + summary.overview(points, settings), flush=True)
        if points and settings.plot:
            plot.draw(settings.plot, points, settings)
        for path in filter(None, (saved, settings.plot) if points else ()):
            _print_status(f"Wrote {path}")
    return 0


async def _sweep(
    settings: ServeBenchSettings, file: FileDataset | None
) -> AsyncGenerator[tuple[LoadPoint, Result], None]:
    headers = dict(header.split("=", 1) for header in settings.header)
    async with aclosing(Connection(settings.url, settings, headers)) as connection:
        try:
            model = await connection.find_model(settings.served_model_name or settings.model)
        except UnreachableError as error:
            raise CoreError(f"{error} Start the server, or name it with --base-url.") from None
        generator = LoadGenerator(connection, model.id, settings)
        _print_status(f"Measuring {model.id} at {generator.url}")
        agent = None
        source: SampleSource = _short_prompts
        if settings.dataset_name == "agent":
            agent = AgentDataset(settings)
            agent.check_fit(model.max_model_len)
        elif file:
            source = file.samples
        else:
            source = await _random_source(generator, settings, model.max_model_len)
        if settings.num_warmups:
            slots = max(settings.max_concurrency, default=None)
            await _send_untimed(generator, for_warm_up(source(settings.num_warmups)), slots)

        limits: list[int | None] = [*settings.max_concurrency] or [None]
        grid = itertools.product(limits, settings.request_rate)
        for load in dict.fromkeys(LoadPoint(rate, concurrency) for concurrency, rate in grid):
            began = time.thread_time()
            if agent:
                result = await _measure_conversations(generator, agent, load, settings)
            else:
                count = len(file.entries) if file else _default_num_prompts(load)
                samples = source(settings.num_prompts or count)
                result = await _measure(generator, samples, load, settings)
            if time.thread_time() - began > max(1, 0.9 * result["duration"]):
                result["notes"].append("This client filled a core, so it may be what was measured.")
            run_info = {"date": time.strftime("%Y%m%d-%H%M%S"), "url": generator.url}
            yield load, run_info | {"model_id": model.id} | result


def _short_prompts(count: int) -> list[TextSample]:
    """Return prompts to warm a server with, which leave its cache nearly empty."""
    return [Sample("".join(fresh_words(WARM_UP_LEN)), WARM_UP_LEN) for _ in range(count)]


async def _random_source(
    generator: LoadGenerator, settings: ServeBenchSettings, context: int | None
) -> SampleSource:
    """Random words stand in for tokens. A probe request measures how many the server adds."""
    dataset = RandomDataset(settings, settings.seed)
    dataset.check_fit(context)
    (probe,) = await _send_untimed(generator, [Sample("".join(fresh_words(_PROBE_WORDS)), 1)])
    added = max(0, probe.input_tokens - _PROBE_WORDS)
    if added >= dataset.input_len:
        _print_status(
            f"The server adds {added} tokens to each prompt, which is beyond --input-len."
        )
    return lambda count: [
        Sample("".join(each.prompt), each.output_len)
        for each in dataset.samples(count, fresh_words, added)
    ]


async def _send_untimed(
    generator: LoadGenerator, samples: list[TextSample], concurrency: int | None = None
) -> list[RequestTrace]:
    traces = await generator.run(samples, LoadPoint(concurrency=concurrency))
    if all(trace.failure for trace in traces):
        raise CoreError(f"A first request to {generator.url} failed. {traces[0].failure}")
    return traces


async def _measure(
    generator: LoadGenerator,
    samples: list[TextSample],
    load: LoadPoint,
    settings: ServeBenchSettings,
) -> Result:
    with _progress_bar(load, len(samples), settings) as advance:
        traces = await generator.run(samples, load, advance)
    return summary.summarize(traces, load, settings)


async def _measure_conversations(
    generator: LoadGenerator, agent: AgentDataset, load: LoadPoint, settings: ServeBenchSettings
) -> Result:
    requests = settings.agent_conversations * settings.agent_turns
    with _progress_bar(load, requests, settings) as advance:
        traces = await generator.converse(agent.conversations(), load, advance)
    return summary.summarize_conversations(traces, load, settings)


@contextmanager
def _progress_bar(
    load: LoadPoint, requests: int, settings: ServeBenchSettings
) -> Iterator[Callable[[], None]]:
    progress = Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        disable=settings.disable_tqdm or not sys.stderr.isatty(),
    )
    with progress:
        yield partial(progress.advance, progress.add_task(str(load), total=requests))


def _default_num_prompts(load: LoadPoint) -> int:
    count = min(10 * (load.concurrency or math.inf), 60 * load.rate)
    return max(10, round(count)) if count < math.inf else 100


def _result_path(settings: ServeBenchSettings) -> Path | None:
    if not (settings.save_result or settings.result_dir or settings.result_filename):
        return None
    name = settings.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
    return (settings.result_dir or Path()) / name


def _allow_many_connections() -> None:
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _print_status(text: str) -> None:
    print(printable(text), file=sys.stderr)
