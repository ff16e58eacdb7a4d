#!/usr/bin/env python3
"""Load a server with valid, disconnecting and invalid clients, and check that nothing leaks.

    soak.py [--minutes 10] [--clients 64] [MODEL and the flags of `core serve`]

A tenth of the clients hang up, and a tenth send invalid requests. Exits non-zero if a valid
request is lost, an invalid one is not refused, a page is still held at the end, or resident memory
grew by more than 2% over the second half.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

Request = tuple[str, dict[str, Any]]
WORDS = ["river", "stone", "music", "garden", "engine", "winter", "market", "light", "paper"]


def valid(rng: random.Random) -> Request:
    text = " ".join(rng.choices(WORDS, k=rng.randint(3, 60)))
    messages = [{"role": "user", "content": text}]
    limit, stream = rng.randint(1, 32), {"stream": rng.random() < 0.5}
    chat = {"messages": messages, "max_tokens": limit, **stream}
    # Each schema is new, so an unbounded cache of grammars would show as memory growth.
    schema = {"type": "object", "properties": {f"k{rng.getrandbits(32)}": {"type": "boolean"}}}
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    return rng.choice(
        [
            ("completions", {"prompt": text, "max_tokens": limit, "n": 2, "logprobs": 2, **stream}),
            ("chat/completions", chat | {"stop": ["."], "presence_penalty": 1}),
            ("chat/completions", chat | {"structured_outputs": {"json": schema}}),
            ("chat/completions", chat | {"tools": tools, "tool_choice": "required"}),
            ("messages", chat),
            ("responses", {"input": text, "max_output_tokens": limit, **stream}),
        ]
    )


def invalid(rng: random.Random) -> Request:
    return rng.choice(
        [
            ("completions", {"prompt": [-1]}),
            ("completions", {"prompt": "word " * 20_000, "stream": True}),
            ("completions", {"prompt": "a", "guided_regex": f"({rng.getrandbits(32)}"}),
            ("completions", {"prompt": "a", "n": 1000, "stop": ["a"] * 1000}),
            ("chat/completions", {"messages": [{"role": "nobody"}]}),
            ("messages", {"messages": []}),
        ]
    )


def is_complete(text: str) -> bool:
    endings = r'"(finish_reason|stop_reason)":"|"status":"(in)?complete'
    return bool(re.search(endings, text)) and '"error":{' not in text


async def client(http: aiohttp.ClientSession, number: int, until: float, counts: Counter) -> None:
    rng, role = random.Random(number), {0: "impatient", 1: "wrong"}.get(number % 10, "valid")
    while time.monotonic() < until:
        route, body = (invalid if role == "wrong" else valid)(rng)
        timeout = rng.uniform(0, 3) if role == "impatient" else 600
        try:
            async with asyncio.timeout(timeout), http.post(f"/v1/{route}", json=body) as reply:
                text = await reply.text()
        except (TimeoutError, aiohttp.ClientError):
            counts["hung up" if role == "impatient" else "lost"] += 1
            continue
        if role == "wrong":
            counts["refused" if reply.status == 400 else "not refused"] += 1
            await asyncio.sleep(0.5)
        else:
            counts["answered" if reply.ok and is_complete(text) else "lost"] += 1


def resident_mib(server: psutil.Process) -> int:
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total >> 20


async def soak(url: str, server: psutil.Process, clients: int, seconds: float) -> dict[str, Any]:
    counts = Counter({"lost": 0, "not refused": 0})
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(url, **options) as http:
        until, memory = time.monotonic() + seconds, []
        everyone = asyncio.gather(*(client(http, i, until, counts) for i in range(clients)))
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            memory.append(resident_mib(server))
        await everyone
        await asyncio.sleep(5)  # for the last aborts
        metrics = await (await http.get("/metrics")).text()

    def metric(name: str) -> float:
        return float(re.search(rf"^\w+:{name}{{.*}} (\S+)$", metrics, re.MULTILINE)[1])

    return {
        **counts,
        "tokens": metric("generation_tokens_total"),
        "restarts": metric("engine_restarts_total"),
        "left open": metric("num_requests_running") + metric("num_requests_waiting"),
        "cache held": metric("kv_cache_usage_perc"),
        "resident MiB": memory,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    args, flags = parser.parse_known_args()
    # A small cache, which soon fills: its pages become resident only as they are first used.
    command = [sys.executable, "-m", "core", "serve", "--port=0", "--kv-cache-memory-bytes=256M"]
    with tempfile.NamedTemporaryFile() as sink:
        log, server = Path(sink.name), subprocess.Popen([*command, *flags], stderr=sink)
        try:
            while not (found := re.search(r"at (http://\S+)/v1,", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
            process = psutil.Process(server.pid)
            report = asyncio.run(soak(found[1], process, args.clients, 60 * args.minutes))
        finally:
            server.terminate()
            server.wait()
        report["tracebacks"] = log.read_text().count("Traceback")
    print(json.dumps(report))
    faults = ("lost", "not refused", "restarts", "left open", "cache held", "tracebacks")
    memory = report["resident MiB"]
    return any(report[name] for name in faults) or memory[-1] > 1.02 * memory[4]


if __name__ == "__main__":
    sys.exit(main())
