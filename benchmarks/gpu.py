#!/usr/bin/env python3
"""Tune Llama-3.1-8B's tiles on this GPU, and measure it against the project's aims.

    gpu.py [--write-tiles] [--rehearse TARGET]

The weights are dummies, so nothing is downloaded. --write-tiles puts the tuned tiles into the
Triton plugin's source, to be committed. --rehearse runs every stage with a tiny model on an
emulated GPU, such as sm_90: it checks this script, and its times mean nothing.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core import LLM
from core.cli.selftest.timing import decode_step
from core.engine.meta_model import open_platform
from core.plugins.configuration import configure

TUNED = Path(__file__).parents[1] / "plugins/triton_kernels/core_triton/tuned"
FORMATS: dict[str, dict[str, Any]] = {"bf16": {}, "fp8": {"quantization": "fp8"}}


@dataclass(frozen=True)
class Scale:
    """The sizes of the model and of the runs."""

    layers: int = 32
    hidden: int = 4096
    mlp: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    context: int = 1024
    outputs: int = 1024
    requests: tuple[int, int, int] = (1, 32, 256)
    steps: tuple[int, int] = (4, 68)
    prompts: int = 1024
    prefill: int = 8192

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 2 * self.context + self.outputs,
        }

    def decode_bytes(self, requests: int, weight_bytes: int) -> int:
        """What a decode step must read: the layers, the bf16 head, and the bf16 cache."""
        kv_width = self.hidden // self.heads * self.kv_heads
        layer = self.hidden * (2 * self.hidden + 2 * kv_width + 3 * self.mlp) * weight_bytes
        cache = requests * self.context * 2 * kv_width * 2
        return self.layers * (layer + cache) + self.vocabulary * self.hidden * 2


TINY = Scale(1, 32, 32, 1, 1, 304, 17, 2, (1, 2, 3), (1, 5), 2, 16)


def core(*command: object, **settings: Any) -> str:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    arguments = [sys.executable, "-m", "core", *map(str, command), *flags]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(scale: Scale, model: Path, common: dict[str, Any]) -> None:
    sizes = ("--decode", *scale.requests, "--prefill", scale.prefill, "--context", scale.context)
    for settings in FORMATS.values():
        print(core("bench", "kernels", model, "--tune", *sizes, **common | settings), flush=True)

    lengths = {
        "input_len": scale.context,
        "output_len": scale.outputs,
        "num_prompts": scale.prompts,
    }
    command = ("bench", "throughput", model, "--json", "--skip-tokenizer-init")
    result = json.loads(core(*command, **lengths | common | FORMATS["fp8"]))

    steps = {}
    for name, settings in FORMATS.items():
        with LLM(str(model), skip_tokenizer_init=True, **common | settings) as llm:
            for count in scale.requests:
                steps[name, count] = decode_step(llm, count, scale.context, scale.steps)
                if not steps[name, count]:
                    raise SystemExit(f"{count} requests do not fit the cache in {name}.")

    platform = open_platform(*configure(**common))
    print(f"On {platform.describe()}, at a context of {scale.context}:")
    for name, weight_bytes in (("bf16", 2), ("fp8", 1)):
        for count in scale.requests[:2]:
            floor = scale.decode_bytes(count, weight_bytes) / platform.roofline("bfloat16")[0]
            print(
                f"{name} decode of {count}: {steps[name, count] * 1e3:.2f} ms, "
                f"{steps[name, count] / floor:.2f} times the time to read (aim: at most 1.2)"
            )
    most = scale.requests[-1]
    gain = steps["bf16", most] / steps["fp8", most]
    print(f"fp8 decode of {most}: {gain:.2f} times as fast as bf16 (aim: at least 1.2)")
    print(f"fp8 throughput: {result['output_tokens_per_second']:.1f} output tokens/s (aim: 15,000)")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write-tiles", nargs="?", const=TUNED, type=Path, metavar="FOLDER")
    parser.add_argument("--rehearse", metavar="TARGET")
    args = parser.parse_args()
    scale = TINY if args.rehearse else Scale()
    with tempfile.TemporaryDirectory() as name:
        (model := Path(name, "model")).mkdir()
        (model / "config.json").write_text(json.dumps(scale.config()))
        common = {
            "load_format": "dummy",
            "max_num_seqs": scale.requests[-1],
            "max_num_batched_tokens": scale.prefill,
            "cache_dir": Path(name, "cache"),
            "tuning_seconds": 0,
        }
        measure(scale, model, common | ({"emulate": args.rehearse} if args.rehearse else {}))
        for tiles in Path(name, "cache/tiles").glob("*.json") if args.write_tiles else ():
            args.write_tiles.mkdir(parents=True, exist_ok=True)
            print("Wrote", shutil.copy(tiles, args.write_tiles))


if __name__ == "__main__":
    main()
