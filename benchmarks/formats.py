#!/usr/bin/env python3
"""Print docs/quantization.md's table: SmolLM2's size, perplexity and speed in each format.

    formats.py [--rounds 5]

Every server stays up, and they are timed in turn, so that drift affects all equally. The text is
from Python's manual, which every installation has.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pydoc_data.topics import topics

from load import WORKLOADS, measure
from servers import serve_core

FORMATS = {  # flags, and bits per weight
    "": 16,
    "-q fp8": 8,
    "-q fp8 --quantize-head": 8,
    "-q mxfp4": 4,
    "-q mxfp4 --quantize-head": 4,
    **{f"-q fp{bits}": bits for bits in range(7, 1, -1)},
    **{f"-q deepspeedfp --deepspeed-fp-bits {bits}": bits for bits in (12, 8, 6, 4)},
    "--kv-cache-dtype fp8": 16,
}


def size_and_perplexity(flags: str, text: str) -> tuple[str, float]:
    command = [sys.executable, "-m", "core", "eval", "perplexity", "--text", text, "--limit=4096"]
    done = subprocess.run([*command, *flags.split()], capture_output=True, text=True, check=True)
    return re.findall(r"Weights: (\S+) MiB", done.stderr)[0], float(done.stdout.split()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with ExitStack() as stack:
        ports = [stack.enter_context(serve_core(flags.split())).port for flags in FORMATS]
        rounds = [
            [measure(port, WORKLOADS["single"]) for port in ports] for _ in range(args.rounds)
        ]

    print(
        "| Flags | Bits | Weights, MiB | Perplexity | `single`, tokens/s |\n|---|---|---|---|---|"
    )
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write(topics["execmodel"] + topics["exceptions"] + topics["types"])
        text.flush()
        for (flags, bits), *rates in zip(FORMATS.items(), *rounds, strict=True):
            size, perplexity = size_and_perplexity(flags, text.name)
            name, rate = f"`{flags}`" if flags else "none (bf16)", statistics.median(rates)
            print(f"| {name} | {bits} | {size} | {perplexity:,.2f} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main()
