#!/usr/bin/env python3
"""Serve large models on dummy weights, and time one stream against the bandwidth ceiling.

    large.py [--rounds 3] [llama-3.1-8b] [deepseek-v2-lite] [gpt-oss-20b]

The ceiling is limits.c's read bandwidth divided by the bytes of weights that one token reads. It
takes the best reading from before the server starts and between rounds, because readings can fall
while the model fills the memory.

Decoding is timed apart from the prompt, as the difference between 1 output token and 33.
"""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from ceilings import measure_machine, weights_per_token
from load import Workload, measure
from servers import Server, serve_core

BITS = {"fp8": 8, "mxfp4": 4.25}


class Model(NamedTuple):
    """A model's weight format, and the keys of its config.json that decide its size and work."""

    format: str
    config: dict

    @property
    def prequantised(self) -> bool:
        """Whether it is published with quantised experts, and everything else in 16 bits."""
        return "quantization_config" in self.config

    def bytes_per_token(self) -> float:
        weights = weights_per_token(self.config)
        quantised = weights.mlp + (0 if self.prequantised else weights.attention)
        return quantised * BITS[self.format] / 8 + 2 * (sum(weights) - quantised)


MODELS = {
    "llama-3.1-8b": Model(
        "fp8",
        {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": 128256,
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "intermediate_size": 14336,
        },
    ),
    "deepseek-v2-lite": Model(
        "mxfp4",
        {
            "model_type": "deepseek_v2",
            "architectures": ["DeepseekV2ForCausalLM"],
            "vocab_size": 102400,
            "num_hidden_layers": 27,
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "q_lora_rank": None,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 1,
            "intermediate_size": 10944,
            "n_routed_experts": 64,
            "num_experts_per_tok": 6,
            "n_shared_experts": 2,
            "moe_intermediate_size": 1408,
        },
    ),
    "gpt-oss-20b": Model(
        "mxfp4",
        {
            "model_type": "gpt_oss",
            "architectures": ["GptOssForCausalLM"],
            "quantization_config": {"quant_method": "mxfp4"},
            "vocab_size": 201088,
            "num_hidden_layers": 24,
            "hidden_size": 2880,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "sliding_window": 128,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "intermediate_size": 2880,
        },
    ),
}
COMMON = {"dtype": "bfloat16", "max_position_embeddings": 131072, "tie_word_embeddings": False}


def peak_memory(server: Server) -> int:
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in server.processes)
    return sum(1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) for status in statuses)


def seconds(port: int, tokens: int) -> float:
    return tokens / measure(port, Workload(1, 0, 32, tokens, "completion_tokens"))


def row(name: str, rounds: int) -> str:
    model, rates = MODELS[name], []
    bandwidths = [measure_machine().read_gb_s for _ in range(rounds)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(COMMON | model.config))
        flags = [folder, "--load-format=dummy", "--max-model-len=4096"]
        with serve_core(flags if model.prequantised else [*flags, "-q", model.format]) as server:
            for _ in range(rounds):
                bandwidths.append(measure_machine().read_gb_s)
                rates.append(32 / (seconds(server.port, 33) - seconds(server.port, 1)))
            memory = peak_memory(server)
    read, rate = model.bytes_per_token() / 1e9, statistics.median(rates)
    ceiling = max(bandwidths) / read
    start = f"{name} | {model.format} | {server.seconds:.0f} | {memory / 2**30:.1f}"
    return f"| {start} | {read:.2f} | {rate:.1f} | {ceiling:.1f} | {rate / ceiling:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"no model is called {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    print("| Model | Format | Ready, s | Peak GiB | GB a token | Tokens/s | Ceiling | Share |")
    print("|---" * 8 + "|")
    for model in args.models:
        print(row(model, args.rounds), flush=True)


if __name__ == "__main__":
    main()
