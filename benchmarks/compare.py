#!/usr/bin/env python3
"""Time Core over HTTP against llama.cpp, in alternating rounds, and print a table.

    compare.py [--peer PYTHON] [--peer-type F16] [--rounds 5] [--workloads ...] [-- serve's flags]

PYTHON is the interpreter of an environment that has llamacpp.py's requirements. Absolute rates
drift between runs, so quote only the ratios of one run.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from load import WORKLOADS, Workload, call, measure


@contextmanager
def serving(flags: list[str]) -> Iterator[tuple[int, float, int]]:
    """Starts `core serve`, and yields its port, the seconds until it was ready, and its pid."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began = time.perf_counter()
    command = [sys.executable, "-m", "core", "serve", f"--port={port}", "--log-level=warning"]
    with subprocess.Popen([*command, *flags]) as server:
        try:
            while server.poll() is None:
                try:
                    call(port, "/v1/models")
                    break
                except OSError:
                    time.sleep(0.05)
            else:
                raise SystemExit("The server did not start.")
            ready = time.perf_counter() - began
            measure(port, Workload(2, 0, 16, 4, "completion_tokens"))  # warm-up
            yield port, ready, server.pid
        finally:
            server.terminate()


def peer_rates(python: str, kind: str, workloads: list[str]) -> dict[str, float]:
    script = Path(__file__).with_name("llamacpp.py")
    command = [python, str(script), "--type", kind, "--repeats", "1", *workloads]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--peer-type", default="F16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()

    ours, theirs = [], []
    with serving(args.flags) as (port, ready, _):
        for _ in range(args.rounds):
            ours.append({name: measure(port, WORKLOADS[name]) for name in args.workloads})
            if args.peer:
                theirs.append(peer_rates(args.peer, args.peer_type, args.workloads))

    print(f"Ready in {ready:.1f} s. Median tokens per second over {args.rounds} rounds:\n")
    print(f"| Workload | Core | llama.cpp {args.peer_type} | Ratio |\n|---|---|---|---|")
    for name in args.workloads:
        rate = statistics.median(each[name] for each in ours)
        peer = statistics.median(each[name] for each in theirs) if theirs else None
        against = f"{peer:.1f} | {rate / peer:.2f}" if peer else "- | -"
        print(f"| `{name}` | {rate:.1f} | {against} |")


if __name__ == "__main__":
    main()
