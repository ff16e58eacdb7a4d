#!/usr/bin/env python3
"""Serve DeepSeek-V2-Lite at its real size, on dummy weights, and time one stream against the
bandwidth ceiling.

    large.py [--rounds 3] [-q mxfp4]

The ceiling is limits.c's read bandwidth over the bytes of weights that one token needs. Decoding is
timed apart from the prompt, as the difference between 1 token and 65.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from compare import serving
from load import Workload, measure

HERE = Path(__file__).parent
FOLDER = HERE.parent / "tests/configs/deepseek-v2-lite"
BITS = {"mxfp4": 4.25, "fp8": 8}


def active_bytes(bits: float) -> float:
    c = json.loads((FOLDER / "config.json").read_text())
    hidden, heads, latent = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    attention = hidden * (heads * (nope + rope + value) + latent + rope) + latent * heads * (
        nope + value
    )
    dense, sparse = c["first_k_dense_replace"], c["num_hidden_layers"] - c["first_k_dense_replace"]
    experts = (c["num_experts_per_tok"] + c["n_shared_experts"]) * c["moe_intermediate_size"]
    quantised = (dense + sparse) * attention + 3 * hidden * (
        dense * c["intermediate_size"] + sparse * experts
    )
    return quantised * bits / 8 + 2 * hidden * (c["vocab_size"] + sparse * c["n_routed_experts"])


def peak_memory(server: int) -> int:
    """Of the server and its engine, in bytes."""
    children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (server, *children))
    return sum(1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) for status in statuses)


def seconds(port: int, tokens: int) -> float:
    return tokens / measure(port, Workload(1, 0, 32, tokens, "completion_tokens"))


def main() -> None:
    parser = argparse.ArgumentParser(description=" ".join(__doc__.splitlines()[:2]))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-q", choices=BITS, default="mxfp4")
    args = parser.parse_args()
    flags = [str(FOLDER), "--load-format=dummy", "-q", args.q, "--max-model-len=4096"]
    with tempfile.TemporaryDirectory() as scratch, serving(flags) as (port, ready, pid):
        limits = Path(scratch, "limits")
        compiler = ["gcc", "-O3", "-march=native", "-fopenmp"]
        subprocess.run([*compiler, HERE / "limits.c", "-o", limits], check=True)
        bandwidths, rates = [], []
        for _ in range(args.rounds):
            bandwidths.append(json.loads(subprocess.check_output(limits))["read_gb_s"])
            rates.append(64 / (seconds(port, 65) - seconds(port, 1)))
        memory = peak_memory(pid)

    bandwidth, rate, active = (
        statistics.median(bandwidths),
        statistics.median(rates),
        active_bytes(BITS[args.q]),
    )
    print(f"Ready in {ready:.0f} s, with a peak of {memory / 2**30:.1f} GiB.")
    ceiling = bandwidth * 1e9 / active
    print(f"{active / 1e9:.2f} GB a token at {bandwidth} GB/s allows {ceiling:.1f} tokens/s.")
    print(f"One stream decodes {rate:.1f} tokens/s, {rate / ceiling:.0%} of that.")


if __name__ == "__main__":
    main()
