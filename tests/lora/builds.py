"""A process that compiles the LoRA kernels for an absent GPU, and prints the builds as JSON."""

import json
import sys
from dataclasses import asdict
from pkgutil import resolve_name

import torch

from core import ops
from core.ops import Samples
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings

BF16 = "bfloat16"
SPECS = {  # Llama 3.1 8B's attention, and then DeepSeek R1's layers on one of 8 ranks
    "qkv": ops.LoraSpec(BF16, 4096, (4096, 1024, 1024), 64, BF16),
    "embedding": ops.LoraSpec(BF16, 16, (7168,), 16, BF16),
    "router": ops.LoraSpec("float32", 7168, (256,), 16, BF16),
    "expansion": ops.LoraSpec(BF16, 128, (512,), 16, BF16, matrices=16),
    "experts": ops.LoraSpec(BF16, 7168, (256, 256), 16, BF16, matrices=256, top_k=8),
}


def main(target):
    entry = choose_platform(Registry.discover(), "auto", target)
    platform = resolve_name(entry.load).stand_in(EngineSettings(), target)
    kernel, builds = resolve_name("core_triton.kernels.lora:lora"), {}
    with platform.launches() as launches, torch.no_grad():
        for name, spec in SPECS.items():
            list(ops.lora.trial(kernel, spec, Samples(spec, platform, None, ())))
            for launch in launches:
                if launch.variant not in builds:
                    about = {"layer": name, "kernel": launch.kernel}
                    builds[launch.variant] = about | asdict(launch.build())
            launches.clear()
    print(json.dumps(list(builds.values())))


if __name__ == "__main__":
    main(sys.argv[1])
