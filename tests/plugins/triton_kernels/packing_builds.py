"""A process that compiles packings' kernels for an absent GPU, and prints the builds as JSON."""

import json
import sys
from dataclasses import asdict
from pkgutil import resolve_name

import torch

from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core.weights import Weight
from core.weights.matrix import _for_device
from tests.plugins.triton_kernels.packing_cases import NEWER_PACKINGS

WIDTH, EXPERTS = 3072, 8


def run(packing, tokens, dtype=torch.bfloat16):
    """Launch a dense multiply, a layer of experts and a look-up, on the meta device."""
    from core_triton.kernels.activations import quantize
    from core_triton.kernels.embedding import embedding
    from core_triton.kernels.experts import experts
    from core_triton.kernels.linear import linear
    from core_triton.planes import repack

    x, ids = torch.empty(tokens, WIDTH, dtype=dtype), torch.empty(tokens, 2, dtype=torch.int32)
    dense, stack = (repack(Weight.empty(packing, WIDTH, WIDTH, count)) for count in (1, EXPERTS))
    rounded = quantize(x, packing.activations, 1) if packing.activations else None
    linear(rounded or x, dense, None)
    experts(x, rounded, stack, stack, ids, torch.empty(tokens, 2), None, "silu", gated=False)
    if not packing.permuted:
        embedding(ids[:, 0], dense, dtype)


def main(target, sizes, *names):
    entry = choose_platform(Registry.discover(), "auto", target)
    platform = resolve_name(entry.load).stand_in(EngineSettings(), target)
    builds = {}
    with platform.launches() as launches, torch.device("meta"):
        for name in names:
            for tokens in json.loads(sizes):
                run(_for_device(NEWER_PACKINGS[name][2], platform.quantization), tokens)
                for launch in launches:
                    if launch.variant not in builds:
                        about = {"packing": name, "tokens": tokens, "kernel": launch.kernel}
                        builds[launch.variant] = about | asdict(launch.build())
                launches.clear()
    print(json.dumps(list(builds.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
