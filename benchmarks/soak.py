#!/usr/bin/env python3
"""Load a server with valid, disconnecting and invalid clients, and check that nothing leaks.

    soak.py [--minutes 10] [--clients 64] [--chaos SEED] [MODEL and the flags of `core serve`]

A tenth of the clients hang up, and a tenth send invalid requests. Exits non-zero if a valid
request is lost, a seeded answer differs from its undisturbed one, an invalid request is accepted,
a page is still held at the end, or resident memory grew by more than 2% over the second half.

--chaos runs two replicas under `ulimit -n 1024`, and disturbs them as chaos.py says.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import chaos
import psutil

Request = tuple[str, dict[str, Any]]
WORDS = ["river", "stone", "music", "garden", "engine", "winter", "market", "light", "paper"]
SEEDED_REQUESTS = 48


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


def seeded(number: int) -> Request:
    rng = random.Random(number)
    prompt = " ".join(rng.choices(WORDS, k=rng.randint(3, 200)))
    options = {"seed": number, "temperature": 1, "n": rng.randint(1, 3), "ignore_eos": True}
    return "completions", {
        "prompt": prompt,
        "max_tokens": rng.randint(8, 400),
        "logprobs": 0,
        **options,
    }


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


async def client(
    http: aiohttp.ClientSession, number: int, until: float, expected: list[Any], counts: Counter
) -> None:
    """It retries nothing. `expected` holds the undisturbed choices of each seeded request."""
    roles = {0: "impatient", 1: "wrong", 2: "seeded", 3: "seeded", 4: "seeded"}
    rng, role = random.Random(number), roles.get(number % 10, "valid")
    while time.monotonic() < until:
        which = rng.randrange(SEEDED_REQUESTS)
        route, body = (
            seeded(which) if role == "seeded" else (invalid if role == "wrong" else valid)(rng)
        )
        timeout = rng.uniform(0, 3) if role == "impatient" else 600
        try:
            async with asyncio.timeout(timeout), http.post(f"/v1/{route}", json=body) as reply:
                text = await reply.text()
        except (TimeoutError, aiohttp.ClientError) as error:
            counts["hung up" if role == "impatient" else "lost"] += 1
            if role != "impatient":
                print(f"Lost: {error!r}", file=sys.stderr)
            continue
        if role == "wrong":
            counts["refused" if reply.status == 400 else "not refused"] += 1
            await asyncio.sleep(0.5)
        elif not (reply.ok and is_complete(text)):
            counts["lost"] += 1
            print(f"Lost: {reply.status} {text[-300:]}", file=sys.stderr)
        elif role == "seeded":
            counts["equal" if json.loads(text)["choices"] == expected[which] else "different"] += 1
        else:
            counts["answered"] += 1


def resident_mib(server: psutil.Process) -> int:
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total >> 20


async def peak_mib(server: psutil.Process, seconds: float) -> int:
    """The peak over a period, since an engine that has just restarted is still small."""
    peak, until = 0, time.monotonic() + seconds
    while time.monotonic() < until:
        await asyncio.sleep(1)
        peak = max(peak, resident_mib(server))
    return peak


async def soak(
    url: str, server: psutil.Process, clients: int, seconds: float, chaos_seed: int | None
) -> dict[str, Any]:
    counts = Counter({"lost": 0, "different": 0, "not refused": 0})
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        url, connector=connector, timeout=aiohttp.ClientTimeout()
    ) as http:

        async def undisturbed(number: int) -> Any:
            async with http.post("/v1/completions", json=seeded(number)[1]) as reply:
                return (await reply.json())["choices"]

        expected = await asyncio.gather(*map(undisturbed, range(SEEDED_REQUESTS)))
        until = time.monotonic() + seconds
        jobs = [client(http, i, until, expected, counts) for i in range(clients)]
        if chaos_seed is not None:
            port = int(url.rpartition(":")[2])
            jobs.append(chaos.disturb(http, port, server, until, chaos_seed, counts))
        everyone = asyncio.gather(*jobs)
        memory = [await peak_mib(server, seconds / 10) for _ in range(10)]
        await everyone
        await asyncio.sleep(5)  # for the last aborts
        metrics = await (await http.get("/metrics")).text()

    def metric(name: str) -> float:
        return sum(map(float, re.findall(rf"^\w+:{name}{{.*}} (\S+)$", metrics, re.MULTILINE)))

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
    parser.add_argument("--chaos", type=int, metavar="SEED")
    args, flags = parser.parse_known_args()
    # A small cache, which soon fills: its pages become resident only as they are first used.
    command = [sys.executable, "-m", "core", "serve", "--port=0", "--kv-cache-memory-bytes=256M"]
    if args.chaos is not None:
        limited = ["sh", "-c", f'ulimit -n {chaos.FILE_LIMIT} && exec "$@"', "sh"]
        command = [*limited, *command, *chaos.FLAGS]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.NamedTemporaryFile() as sink:
        log, server = Path(sink.name), subprocess.Popen([*command, *flags], stderr=sink)
        try:
            while not (found := re.search(r"at (http://\S+)/v1,", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
            process = psutil.Process(server.pid)
            report = asyncio.run(
                soak(found[1], process, args.clients, 60 * args.minutes, args.chaos)
            )
        finally:
            server.terminate()
            server.wait()
            lines = log.read_text().splitlines()
            print(*(line for line in lines if " INFO " not in line), sep="\n", file=sys.stderr)
        report["tracebacks"] = log.read_text().count("Traceback")
    print(json.dumps(report))
    faults = ["lost", "different", "not refused", "left open", "cache held", "tracebacks"]
    faults += ["restarts"] * (args.chaos is None)
    memory = report["resident MiB"]
    return any(report[name] for name in faults) or max(memory[5:]) > 1.02 * max(memory[:5])


if __name__ == "__main__":
    sys.exit(main())
