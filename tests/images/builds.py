"""A process that compiles the kernels that images change for an absent GPU, and prints the builds
as JSON."""

import json
import sys
from dataclasses import asdict
from pkgutil import resolve_name

import torch

from core.attention import Batch, Cache
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core.step.batch import find_prefills
from tests.plugins.triton_kernels.cases import BF16, grouped

SPECS = (
    grouped(BF16, 32, 16, 256, BF16, window=1024, rotary_dim=256, two_way=True),  # Gemma 4 31B
    grouped(BF16, 24, 4, 256, BF16, rotary_dim=64, rope_positions=True),  # Qwen3.5-27B
)


def run(spec, tokens):
    """Launch a step of one request, on the meta device."""
    from core_triton.kernels.attention import PagedAttention
    from core_triton.kernels.rope_offsets import offset_positions

    each, starts, one, table = (
        torch.empty(shape, dtype=torch.int32) for shape in (tokens, 2, 1, (1, 256))
    )
    images = {"rope_positions": each, "span_ends": each if tokens > 1 else None}
    prefills = find_prefills([tokens], [4096])
    batch = Batch(each, each, each, starts, one, one, table, prefills=prefills, **images)
    offset_positions(batch, one)

    backend, dtype = PagedAttention(spec), torch.bfloat16
    pages = {name: torch.empty(9, *s, dtype=dtype) for name, s in backend.page_shapes().items()}
    heads = (spec.heads, spec.kv_heads, spec.kv_heads)
    qkv = (torch.empty(tokens, count, spec.head_dim, dtype=dtype) for count in heads)
    backend.prepare(batch)
    backend(batch, Cache(pages, {"k": 1.0, "v": 1.0}), *qkv, torch.empty(4096, spec.rotary_dim))


def main(target):
    entry = choose_platform(Registry.discover(), "auto", target)
    platform = resolve_name(entry.load).stand_in(EngineSettings(), target)
    builds = {}
    with platform.launches() as launches, torch.device("meta"):
        for spec in SPECS:
            for tokens in (1, 280):
                run(spec, tokens)
                for launch in (each for each in launches if each.variant not in builds):
                    about = {"kernel": launch.kernel, "tokens": tokens, "two_way": spec.two_way}
                    builds[launch.variant] = about | asdict(launch.build())
                launches.clear()
    print(json.dumps(list(builds.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
