"""The disturbances of `soak.py --chaos`: signals to engines, and requests that are far too much."""

import asyncio
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil

STEP_TIMEOUT = 10
FLAGS = ["-dp=2", f"--step-timeout={STEP_TIMEOUT}"]
FILE_LIMIT = 1024


def engines(server: psutil.Process) -> list[psutil.Process]:
    found = []
    for child in server.children():
        with suppress(psutil.Error):
            found += [child] * ("core.engine.rank_process" in child.cmdline())
    return sorted(found, key=lambda each: each.pid)


async def _kill(server: psutil.Process, rng: random.Random) -> None:
    rng.choice(engines(server)).kill()


async def _kill_both(server: psutil.Process, rng: random.Random) -> None:
    for engine in engines(server):
        engine.kill()


async def _stop(server: psutil.Process, rng: random.Random) -> None:
    rng.choice(engines(server)).send_signal(signal.SIGSTOP)
    await asyncio.sleep(STEP_TIMEOUT)


async def _pause(server: psutil.Process, rng: random.Random) -> None:
    (engine := rng.choice(engines(server))).suspend()
    await asyncio.sleep(rng.uniform(0, STEP_TIMEOUT / 2))
    engine.resume()


async def _oversized(http: aiohttp.ClientSession, rng: random.Random) -> None:
    """Send a legal request with 1,024 choices and hang up on it, and one that is too large."""
    many = {"prompt": [rng.randrange(9, 99)] * 1500, "n": 1024, "max_tokens": 400, "stream": True}
    async with http.post("/v1/completions", json=many):
        await asyncio.sleep(rng.uniform(0, 5))
    with suppress(aiohttp.ClientError):
        async with http.post("/v1/completions", data=b" " * (40 << 20)) as reply:
            assert reply.status == 413


async def _silent_connections(port: int) -> None:
    opened = [await asyncio.open_connection("127.0.0.1", port) for _ in range(FILE_LIMIT + 100)]
    await asyncio.sleep(5)
    for _, writer in opened:
        writer.close()


async def disturb(
    http: aiohttp.ClientSession,
    port: int,
    server: psutil.Process,
    until: float,
    seed: int,
    counts: Counter,
) -> None:
    """Cause one disturbance every 5 to 25 seconds, whether or not the last has been got over."""
    rng = random.Random(seed)
    disturbances = {
        "kills": lambda: _kill(server, rng),
        "double kills": lambda: _kill_both(server, rng),
        "stops": lambda: _stop(server, rng),
        "pauses": lambda: _pause(server, rng),
        "oversized": lambda: _oversized(http, rng),
        "floods": lambda: _silent_connections(port),
    }
    while time.monotonic() + (pause := rng.uniform(5, 25)) < until:
        await asyncio.sleep(pause)
        (name,) = rng.choices([*disturbances], [3, 1, 2, 2, 3, 1])
        with suppress(psutil.NoSuchProcess, IndexError):  # that engine is being restarted
            await disturbances[name]()
            counts[name] += 1
