#!/usr/bin/env python3
"""Measure how a server holds under one huge request, and how soon it is back after a crash.

    pressure.py [choices] [crash] [--tokens 100000]

`choices` sends a long prompt with n=1024 to a tiny model with random weights, beside one other
stream. It reports the memory gained, and that stream's longest pause in each phase. `crash` kills
the engine of the default model under 256 streams, and then times a new request.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections.abc import AsyncIterator
from itertools import pairwise
from pathlib import Path

import aiohttp
from host import CONFIG
from load import random_ids
from servers import Server, serve_core

STREAMS = 256


def session(server: Server) -> aiohttp.ClientSession:
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    return aiohttp.ClientSession(f"http://127.0.0.1:{server.port}", read_bufsize=1 << 22, **options)


async def events(
    http: aiohttp.ClientSession, prompt: list[int], **more: int
) -> AsyncIterator[float]:
    """Stream a completion, and yield the time of each event."""
    body = {"prompt": prompt, "stream": True, "ignore_eos": True, "temperature": 0, **more}
    body["logprobs"] = 0  # or a token without text makes no event
    async with http.post("/v1/completions", json=body) as reply:
        if not reply.ok:
            raise SystemExit(await reply.text())
        async for line in reply.content:
            if line.startswith(b'data: {"error'):
                raise SystemExit(line)
            if line.startswith(b"data: {"):
                yield time.perf_counter()


async def record(stream: AsyncIterator[float], times: list[float]) -> list[float]:
    async for moment in stream:
        times.append(moment)
    return times


async def many_choices(server: Server, tokens: int) -> dict[str, float]:
    async with session(server) as http:
        neighbour: list[float] = []
        other = asyncio.create_task(record(events(http, [5], max_tokens=tokens), neighbour))
        while len(neighbour) < 100:
            await asyncio.sleep(0.1)
        before = peak = server.resident()
        prompt, sent = random.choices(range(CONFIG["vocab_size"]), k=tokens), time.perf_counter()
        huge = asyncio.create_task(record(events(http, prompt, n=1024, max_tokens=16), []))
        while not huge.done():
            await asyncio.sleep(0.1)
            peak = max(peak, server.resident())
        first, *_, last = huge.result()
        other.cancel()
    pauses = [(start, end - start) for start, end in pairwise(neighbour)]
    return {
        "MiB gained, the cache included": (peak - before) / 2**20,
        "longest pause on arrival, s": max(n for at, n in pauses if at < sent + 1),
        "longest prefill step, s": max(n for at, n in pauses if sent + 1 <= at < first - n),
        "longest pause while the choices run, s": max(
            n for at, n in pauses if first - n <= at <= last
        ),
    }


async def crash(server: Server) -> dict[str, float]:
    async with session(server) as http:
        times: list[list[float]] = [[] for _ in range(STREAMS)]
        streams = [record(events(http, random_ids(16), max_tokens=500), each) for each in times]
        everyone = asyncio.gather(*streams)
        while min(map(len, times)) < 8:
            await asyncio.sleep(0.01)
        server.process.children()[0].kill()
        killed, lengths = time.perf_counter(), [16 + len(each) for each in times]
        (answered,) = await record(events(http, random_ids(16), max_tokens=1), [])
        everyone.cancel()
        await asyncio.gather(everyone, return_exceptions=True)
        await record(events(http, random_ids(16), max_tokens=2), [])  # by now they are aborted

        began = time.perf_counter()
        again = (record(events(http, random_ids(n), max_tokens=1), []) for n in lengths)
        await asyncio.gather(*again)
        recompute = time.perf_counter() - began
        server.process.children()[0].kill()
        began = time.perf_counter()
        (restarted,) = await record(events(http, random_ids(16), max_tokens=1), [])
    return {
        "a new request answered after the kill, s": answered - killed,
        "the same on an idle server, s": restarted - began,
        "computing as many tokens as the streams had, s": recompute,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["choices", "crash"])
    parser.add_argument("--tokens", type=int, default=100_000)
    args, figures = parser.parse_args(), {}
    if "choices" in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            config = CONFIG | {"max_position_embeddings": args.tokens + 100}
            Path(folder, "config.json").write_text(json.dumps(config))
            flags = [folder, "--load-format=dummy", "--skip-tokenizer-init", "--max-num-seqs=256"]
            with serve_core(flags, warm=False) as server:
                figures |= asyncio.run(many_choices(server, args.tokens))
    if "crash" in args.parts:
        with serve_core([f"--max-num-seqs={STREAMS + 1}", "--kv-cache-memory-bytes=1G"]) as server:
            figures |= asyncio.run(crash(server))
    for name, value in figures.items():
        print(f"{name}: {value:.3f}")


if __name__ == "__main__":
    main()
