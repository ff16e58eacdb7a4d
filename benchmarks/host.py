#!/usr/bin/env python3
"""Time what the host does around a step, with a model that costs nothing.

    host.py [steps] [growth] [stream] [grammar]

`steps` is the whole of `Engine.step`: planning, input preparation, sampling over 256 tokens, and
commit. `growth` multiplies one dimension of a workload by ten at a time. `stream` is a real server,
whose front end has one core to itself, while its engine and the clients share another.
`grammar` alone runs a real model: SmolLM2 decodes 16 requests, of which one or none has a schema.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

import psutil
from servers import MODEL, serve_core

VOCABULARY = 256
STREAM_VOCABULARY = 2048  # for real words, where the first 256 tokens are mostly bytes
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 8192,
}
GROWTH = {  # requests, and each one's tokens in and out
    "base": (1024, 256, 64),
    "queue": (10240, 256, 64),
    "prompt": (1024, 2560, 64),
    "output": (1024, 256, 640),
}


def start(folder: str):
    """An engine in this process, whose model computes nothing."""
    import torch

    from core.engine.rendezvous import Rendezvous
    from core.engine.start import start_worker
    from core.frontend.assets import Assets
    from core.parallel.layout import ALONE, ParallelLayout
    from core.plugins.configuration import configure
    from core_models_common.llama import Llama

    hidden, logits = torch.zeros(8192, 1), torch.zeros(256, VOCABULARY)
    Llama.forward = lambda _, batch: hidden[: batch.slots.numel()]
    Llama.logits = lambda _, states: logits[: states.numel()]
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "kv_cache_memory_bytes": "64M"}
    settings, registry = configure(
        model=folder, load_format="dummy", skip_tokenizer_init=True, log_level="error", **sizes
    )
    source = Assets.load(settings, registry).source
    engine = start_worker(
        settings, source, registry, Rendezvous(ParallelLayout.of(settings)), ALONE
    ).make_engine()
    gc.freeze()  # as the engine's own process does
    return engine


def requests(count: int, prompt: int, output: int) -> list:
    from core.messages import EngineRequest, Sampling

    sampling = Sampling(output, temperature=1)
    return [EngineRequest(i, list(random.randbytes(prompt)), sampling) for i in range(count)]


def step_ms(engine, count: int) -> float:
    engine.add(requests(count, 32, 520))
    for _ in range(8):
        engine.step()
    began = time.perf_counter()
    for _ in range(500):
        engine.step()
    seconds = time.perf_counter() - began
    while engine.busy:
        engine.step()
    return 1e3 * seconds / 500


def steps(folder: str) -> None:
    """A GPU's stream queues work from the caller's thread. A CPU's hands it to another."""
    from core.platforms.thread_stream import ThreadStream

    def submit_here(_, work) -> Future:
        (done := Future()).set_result(work())
        return done

    engine, submits = start(folder), (submit_here, ThreadStream.submit)
    print("| Requests | One thread, as for a GPU | With the CPU's stream thread |\n|---|---|---|")
    for count in (1, 16, 256):
        rounds = [[], []]
        for _ in range(7):
            for submit, times in zip(submits, rounds, strict=True):
                ThreadStream.submit = submit
                times.append(step_ms(engine, count))
        print(f"| {count} |", *(f"{statistics.median(times):.2f} |" for times in rounds))


def drain(folder: str, count: int, prompt: int, output: int) -> tuple[float, float]:
    """The seconds that it takes, and the MiB that the engine gains at its peak."""
    engine, process = start(folder), psutil.Process()
    engine.add(requests(512, 2560, 40))  # fills the cache and the rows, which are then resident
    while engine.busy:
        engine.step()
    queue = requests(count, prompt, output)
    peak = before = process.memory_info().rss
    began = time.perf_counter()
    engine.add(queue)
    seconds = time.perf_counter() - began
    while engine.busy:
        began = time.perf_counter()
        for _ in range(16):
            engine.step()
        seconds += time.perf_counter() - began
        peak = max(peak, process.memory_info().rss)
    return seconds, (peak - before) / 2**20


def growth(folder: str) -> None:
    print("| Case | Requests | In | Out | Seconds | Times base | MiB gained |\n" + "|---" * 7 + "|")
    times = []
    for name, shape in GROWTH.items():
        with ProcessPoolExecutor(1) as fresh:
            seconds, gain = fresh.submit(drain, folder, *shape).result()
        times.append(seconds)
        row = (name, *shape, f"{seconds:.2f}", f"{seconds / times[0]:.1f}", f"{gain:.0f}")
        print("|", " | ".join(map(str, row)), "|")


class _Counter(asyncio.Protocol):
    """As light as a client can be, since it shares a core with the engine."""

    def __init__(self, request: bytes, done: asyncio.Future) -> None:
        self._request, self._done, self._parts = request, done, []

    def connection_made(self, transport) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._parts.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._done.set_result(b"".join(self._parts))


async def _chat(port: int, tokens: int) -> int:
    """Returns how many events there were. A front end that falls behind merges tokens."""
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": tokens, "stream": True}
    text = json.dumps(body | {"ignore_eos": True, "stream_options": {"include_usage": True}})
    head = "Host: a\r\nConnection: close\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(text)}"
    request = f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{text}".encode()
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    await loop.create_connection(lambda: _Counter(request, done), "127.0.0.1", port)
    if b'"completion_tokens":%d' % tokens not in (answer := await done):
        raise SystemExit(f"A stream ended early: {answer[-300:]}")
    return answer.count(b"data: {") - 2  # the role, and the usage


def stream(folder: str) -> None:
    import uvloop

    async def everyone(port: int) -> int:
        return sum(await asyncio.gather(*(_chat(port, 400) for _ in range(256))))

    own, other = sorted(os.sched_getaffinity(0))[:2]
    flags = [folder, "--load-format=dummy", f"--tokenizer={MODEL}", "--max-num-seqs=256"]
    flags.append("--chat-template={{ messages[0].content }}")
    with serve_core(flags, warm=False) as server:
        front = server.process
        for process in (psutil.Process(), front, *front.children()):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {own if process is front else other})
        rounds = []
        for _ in range(5):
            began, used = time.perf_counter(), sum(front.cpu_times()[:2])
            events = uvloop.run(everyone(server.port))
            seconds, used = time.perf_counter() - began, sum(front.cpu_times()[:2]) - used
            rounds.append((256 * 400 / seconds, events / seconds, used / seconds))
    tokens, events, busy = map(statistics.median, zip(*rounds, strict=True))
    print(f"{tokens:,.0f} tokens a second in {events:,.0f} events, on {busy:.0%} of one core.")


def grammar(_: str) -> None:
    from core import LLM, SamplingParams, StructuredOutputsParams

    fields = {"name": {"type": "string", "maxLength": 20}, "born": {"type": "integer"}}
    person = {"properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "items": {"type": "object"} | person, "minItems": 50}
    free = SamplingParams(max_tokens=200, seed=0, ignore_eos=True)
    guided = SamplingParams(
        max_tokens=200, seed=0, structured_outputs=StructuredOutputsParams(json=schema)
    )

    def seconds_a_step(first: SamplingParams) -> float:
        states = llm._input_processor.accept(["Famous people:"] * 16, [first, *[free] * 15], 0)
        engine, batch = llm._engine, [state.requests[0] for state in states]
        engine.add(batch)
        while len({output.id for output in engine.step()}) < 16:
            pass
        began = time.perf_counter()
        tokens = sum(len(output.tokens) for _ in range(24) for output in engine.step())
        seconds = time.perf_counter() - began
        engine.abort(request.id for request in batch)
        while engine.busy:
            engine.step()
        return 16 * seconds / tokens

    with LLM(MODEL, log_level="error") as llm:
        _, *rounds = ([seconds_a_step(each) for each in (free, guided)] for _ in range(12))
    without, with_one = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
    ratio = statistics.median(plain / other for plain, other in rounds)
    print(f"A step takes {without:.1f} ms, and {with_one:.1f} with a schema: {ratio:.1%} as fast.")


def main() -> None:
    parts = {part.__name__: part for part in (steps, growth, stream, grammar)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().parts:
            vocabulary = STREAM_VOCABULARY if name == "stream" else VOCABULARY
            Path(folder, "config.json").write_text(json.dumps(CONFIG | {"vocab_size": vocabulary}))
            with ProcessPoolExecutor(1) as fresh:
                fresh.submit(parts[name], folder).result()


if __name__ == "__main__":
    main()
