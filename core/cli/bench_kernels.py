"""`core bench kernels`."""

import json
from typing import Any

import torch

from core import log
from core.engine.meta_model import MetaModel, open_platform
from core.kernels import workloads
from core.kernels.selection import choose_kernels
from core.kernels.timer import KernelTimer
from core.kernels.workloads import Size, Workload
from core.loading.source import describe_without_download
from core.ops import Samples, Site
from core.parallel.layout import ParallelLayout
from core.platforms import Platform
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings.kernels import BenchKernelsSettings


@torch.no_grad()
def run(settings: BenchKernelsSettings, registry: Registry) -> int:
    log.configure(settings.log_level)
    choose_platform(registry, settings.platform, settings.emulate)
    source = describe_without_download(settings, registry)
    platform = open_platform(settings, registry)
    meta_model = MetaModel.build(source, platform, registry, ParallelLayout.of(settings).groups())
    choices = [each for each in choose_kernels(meta_model.sites, registry, platform) if each.kernel]
    sizes = [Size(tokens, settings.context) for tokens in settings.decode]
    sizes += [Size(tokens, decoding=False) for tokens in settings.prefill]

    if not settings.as_json:
        print(f"{source.name} on {platform.describe()}. Times are in microseconds.")
    for choice in sorted(choices, key=lambda choice: choice.site.op.name):
        site, heading = (
            choice.site,
            f"\n{choice.site.op.name}={choice.provider} {choice.site.spec}\n",
        )
        timers = {
            kernel.provider: KernelTimer(site.op, site.spec, kernel.load, kernel.repack, platform)
            for kernel in choice.kernels
        }
        for size in sizes:
            provider = choice.kernel_at(size.tokens, size.decoding).provider
            if settings.tune:
                timers[provider].tune(size)
            if not (ours := timers[provider].workload(size)):
                break
            row = _measure(site, provider, ours, platform, size)
            print(json.dumps(row) if settings.as_json else heading + _line(row), flush=True)
            heading = ""
    return 0


def _measure(
    site: Site, provider: str, ours: Workload, platform: Platform, size: Size
) -> dict[str, Any]:
    plain = workloads.build(
        site.op, site.spec, site.op.reference, Samples(site.spec, platform), size
    )
    assert plain
    limits = platform.roofline(ours.element)
    return {
        "op": site.op.name,
        "provider": provider,
        "spec": str(site.spec),
        "phase": "decode" if size.decoding else "prefill",
        "tokens": size.tokens,
        "microseconds": platform.time(ours.call) * 1e6,
        "torch_microseconds": platform.time(plain.call) * 1e6,
        "roofline_microseconds": max(ours.nbytes / limits[0], ours.macs / limits[1]) * 1e6,
    }


def _line(row: dict[str, Any]) -> str:
    ours, floor = row["microseconds"], row["roofline_microseconds"]
    line = f"  {row['phase']:<8}{row['tokens']:>6} tokens {ours:>11.1f}"
    line += f"   torch {row['torch_microseconds']:>11.1f}"
    return f"{line}   roofline {floor:>9.1f} ({floor / ours:.0%})"
