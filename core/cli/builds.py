"""`core kernels --compile`: compile what serving would launch, and report on the machine code."""

import math
from concurrent.futures import ThreadPoolExecutor

from core.engine.launch_survey import Variant, trace_launches
from core.engine.meta_model import MetaModel
from core.kernels.selection import KernelChoice
from core.platforms import Build, usable_cores

_COLUMNS = ("op", "kernel", "shape", "phase", "tokens", "grid", "registers", "spills", "shared")


def report_builds(meta_model: MetaModel, choices: list[KernelChoice]) -> int:
    found = trace_launches(meta_model, choices)
    with ThreadPoolExecutor(usable_cores()) as pool:
        builds = list(pool.map(lambda variant: variant.launch.build(), found.variants))
    pairs = sorted(zip(found.variants, builds, strict=True), key=lambda pair: pair[0].site.op.name)
    rows = [(*_COLUMNS, "loads", "matrix"), *(_row(*pair) for pair in pairs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())

    print("\nGrids are for the fewest tokens. Spills and shared are in bytes, loads in bits.")
    for (ours, torch_calls), names in found.layers.items():
        print(
            f"Launches per layer, decoding: {ours + torch_calls} ({ours} of these kernels, "
            f"{torch_calls} through torch) in {len(names)} layers, from {names[0]}"
        )
    faults = [(variant, build.fault) for variant, build in pairs if build.fault]
    for variant, fault in faults:
        print(f"FAILED {variant.launch.kernel} [{variant.site.spec}]: {fault}")
    target = meta_model.platform.target
    print(f"{len(builds) - len(faults)} of {len(builds)} variants fit {target}. None was run.")
    return int(bool(faults))


def _row(variant: Variant, build: Build) -> tuple[str, ...]:
    spec, launch = variant.site.spec, variant.launch
    sizes = ("outputs", "inputs", "heads", "kv_heads", "width", "inner", "experts", "vocabulary")
    shape = "x".join(str(size) for name in sizes if (size := getattr(spec, name, 0))) or "-"
    least, most = min(variant.tokens), max(variant.tokens)
    return (
        *(variant.site.op.name, launch.kernel, shape, "decode" if variant.decodes else "prefill"),
        f"{least}-{most}" if least < most else str(least),
        f"{'x'.join(map(str, launch.grid))}={math.prod(launch.grid)}"
        if launch.grid[1:]
        else str(*launch.grid),
        *map(str, (build.registers, build.spills, build.shared, build.load_bits)),
        "FAILED" if build.fault else build.matrix or "-",
    )
