#!/usr/bin/env python3
"""Time batches of 16 on SmolLM2 over HTTP, with and without LoRA adapters, in alternating rounds.

    lora.py [--rounds 5] [--adapters 4] [--rank 16] [-- FLAGS OF BOTH SERVERS]

The adapters are random, and change every projection of every block. The baseline is a server
without --enable-lora. Both servers stay up, and the one that is not being timed is idle.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

from load import Workload, call, random_ids
from peft import LoraConfig, get_peft_model
from servers import MODEL, serve_core
from transformers import AutoModelForCausalLM

WORKLOADS = {
    "batch": Workload(16, 0, 128, 64, "completion_tokens"),
    "decodes": Workload(16, 0, 4, 64, "completion_tokens"),
}


def write_adapters(folder: Path, count: int, rank: int) -> list[str]:
    config = LoraConfig(r=rank, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config)
    names = [f"adapter{number}" for number in range(count)]
    for name in names:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.02)
        model.save_pretrained(folder / name, save_embedding_layers=False)
    return names


def rate(port: int, work: Workload, models: list[str]) -> float:
    """Output tokens a second, where the clients take the models in turn."""

    def complete(prompt: list[int], model: str) -> int:
        body = {"model": model, "prompt": prompt, "max_tokens": work.output, "temperature": 0}
        return call(port, "/v1/completions", body | {"ignore_eos": True})["usage"][work.counts]

    prompts = [random_ids(work.prompt) for _ in range(work.clients)]
    with ThreadPoolExecutor(work.clients) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(complete, prompts, cycle(models)))
        return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = write_adapters(Path(folder), args.adapters, args.rank)
        lora = ["--enable-lora", f"--max-loras={len(names)}", f"--max-lora-rank={args.rank}"]
        lora += ["--lora-modules", *(f"{name}={folder}/{name}" for name in names)]
        with serve_core(args.flags) as plain, serve_core([*lora, *args.flags]) as adapted:
            mixes = {
                "no --enable-lora": (plain.port, [MODEL]),
                "the base alone": (adapted.port, [MODEL]),
                f"{len(names)} adapters and the base": (adapted.port, [*names, MODEL]),
            }
            print("| Workload | Requests | Tokens/s | Ratio | Range |\n|---|---|---|---|---|")
            for port, models in mixes.values():  # to fill the slots, and capture the batch's size
                rate(port, Workload(16, 0, 4, 4, "completion_tokens"), models)
            for name, work in WORKLOADS.items():
                rounds = [
                    [rate(port, work, models) for port, models in mixes.values()]
                    for _ in range(args.rounds)
                ]
                for index, mix in enumerate(mixes):
                    ratios = [rates[index] / rates[0] for rates in rounds]
                    speed = statistics.median(rates[index] for rates in rounds)
                    ratio = f"{statistics.median(ratios):.2f}"
                    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
                    print(f"| `{name}` | {mix} | {speed:.1f} | {ratio} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
