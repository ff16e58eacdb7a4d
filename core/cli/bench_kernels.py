"""`core bench kernels`."""

import json
import math
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from core import log
from core.engine.meta_model import MetaModel, open_platform
from core.kernels import workloads
from core.kernels.compare import difference
from core.kernels.selection import KernelChoice, choose_kernels
from core.kernels.workloads import Size, Workload
from core.loading.source import describe_without_download
from core.ops import Samples
from core.parallel.layout import ParallelLayout
from core.platforms import Platform
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.plugins.paths import configured
from core.settings.kernels import BenchKernelsSettings
from core.weights import Quantized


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
        heading = f"\n{choice.site.op.name}={choice.provider} {choice.site.spec}\n"
        for size in sizes:
            if not (row := _measure(choice, platform, size, settings.tune)):
                break
            print(json.dumps(row) if settings.as_json else heading + _line(row), flush=True)
            heading = ""
    return 0


def _measure(
    choice: KernelChoice, platform: Platform, size: Size, tune: bool
) -> dict[str, Any] | None:
    site, kernel = choice.site, choice.kernel
    assert kernel

    def workload(implementation: Any, repack: str | None) -> Workload | None:
        samples = Samples(site.spec, platform, resolve_name(repack) if repack else None)
        return workloads.build(site.op, site.spec, implementation, samples, size)

    if not (ours := workload(configured(kernel.load, platform.settings), kernel.repack)):
        return None
    if tune:
        platform.tune(partial(_cost, choice, platform, ours, _first(ours.call())))
    plain = workload(site.op.reference, None)
    assert plain
    limits = platform.roofline(ours.element)
    return {
        "op": site.op.name,
        "provider": kernel.provider,
        "spec": str(site.spec),
        "phase": "decode" if size.decoding else "prefill",
        "tokens": size.tokens,
        "microseconds": platform.time(ours.call) * 1e6,
        "torch_microseconds": platform.time(plain.call) * 1e6,
        "roofline_microseconds": max(ours.nbytes / limits[0], ours.macs / limits[1]) * 1e6,
    }


def _first(result: Any) -> torch.Tensor:
    if isinstance(result, Quantized):
        return result.dequantize()
    return result[0] if isinstance(result, tuple) else result


def _cost(
    choice: KernelChoice, platform: Platform, workload: Workload, expected: torch.Tensor
) -> float:
    """The time of the current tile choice, or infinity if it changes the result."""
    if difference(choice.site.op, choice.site.spec, _first(workload.call()), expected):
        return math.inf
    return platform.time(workload.call)


def _line(row: dict[str, Any]) -> str:
    ours, floor = row["microseconds"], row["roofline_microseconds"]
    line = f"  {row['phase']:<8}{row['tokens']:>6} tokens {ours:>11.1f}"
    line += f"   torch {row['torch_microseconds']:>11.1f}"
    return f"{line}   roofline {floor:>9.1f} ({floor / ours:.0%})"
