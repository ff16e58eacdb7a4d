#!/usr/bin/env python3
"""Serve large models on dummy weights, and time one stream against the bandwidth ceiling.

    large.py [--rounds 3] [llama-3.1-8b] [deepseek-v2-lite]

The ceiling is limits.c's read bandwidth over the bytes of weights that one token needs. Decoding is
timed apart from the prompt, as the difference between 1 token and 33.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from ceilings import measure_machine, weights_per_token
from load import Workload, measure
from servers import Server, serve_core

CONFIGS = Path(__file__).parent.parent / "tests/configs"
FORMATS = {"llama-3.1-8b": ("fp8", 8), "deepseek-v2-lite": ("mxfp4", 4.25)}


def peak_memory(server: Server) -> int:
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in server.processes)
    return sum(1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) for status in statuses)


def seconds(port: int, tokens: int) -> float:
    return tokens / measure(port, Workload(1, 0, 32, tokens, "completion_tokens"))


def row(model: str, rounds: int) -> str:
    folder, (name, bits) = CONFIGS / model, FORMATS[model]
    with serve_core([folder, "--load-format=dummy", "-q", name, "--max-model-len=4096"]) as server:
        bandwidths, rates = [], []
        for _ in range(rounds):
            bandwidths.append(measure_machine().read_gb_s)
            rates.append(32 / (seconds(server.port, 33) - seconds(server.port, 1)))
        memory = peak_memory(server)
    quantised, plain = weights_per_token(json.loads((folder / "config.json").read_text()))
    read, rate = (quantised * bits / 8 + 2 * plain) / 1e9, statistics.median(rates)
    most = statistics.median(bandwidths) / read
    start = f"{model} | {name} | {server.seconds:.0f} | {memory / 2**30:.1f}"
    return f"| {start} | {read:.2f} | {rate:.1f} | {most:.1f} | {rate / most:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("models", nargs="*", default=list(FORMATS))
    args = parser.parse_args()
    print("| Model | Format | Ready, s | Peak GiB | GB a token | Tokens/s | Ceiling | Share |")
    print("|---" * 8 + "|")
    for model in args.models:
        print(row(model, args.rounds), flush=True)


if __name__ == "__main__":
    main()
