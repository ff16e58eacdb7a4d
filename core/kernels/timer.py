"""Times and tunes one kernel on its op's workloads."""

import math
import time
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any

import torch

from core.kernels import workloads
from core.kernels.compare import difference
from core.kernels.workloads import Size, Workload
from core.ops import Op, Samples, Spec
from core.platforms import Platform
from core.plugins.paths import configured
from core.weights import Packing, Quantized, Weight


class _ReusedWeights(Samples):
    """Samples that make each weight once, since a layer's experts take seconds to make."""

    def __init__(self, spec: Spec, platform: Platform, repack: str | None) -> None:
        super().__init__(spec, platform)
        self._change_layout = resolve_name(repack) if repack else None
        self._weights: dict[tuple[Any, ...], Weight] = {}
        self.repacked = False
        """Whether the kernel's `repack` has changed a weight."""

    def weight(self, packing: Packing, outputs: int, inputs: int, stack: int = 1) -> Weight:
        if (key := (packing, outputs, inputs, stack)) not in self._weights:
            stored = super().weight(*key)
            self._weights[key] = self._change_layout(stored) if self._change_layout else stored
            self.repacked |= self._weights[key] is not stored
        return self._weights[key]


class KernelTimer:
    """One kernel at one spec, with the weights that it is timed on."""

    def __init__(
        self, op: Op, spec: Spec, load: str, repack: str | None, platform: Platform
    ) -> None:
        self._op, self._spec, self._platform = op, spec, platform
        self._load, self._repack = load, repack
        self._kernel = configured(load, platform.settings)
        self._samples = _ReusedWeights(spec, platform, repack)

    def workload(self, size: Size) -> Workload | None:
        return workloads.build(self._op, self._spec, self._kernel, self._samples, size)

    def seconds(self, sizes: Iterable[Size]) -> tuple[float, ...]:
        """The time at each size, or nothing if the op has no workload."""
        return tuple(self._platform.time(each.call) for each in map(self.workload, sizes) if each)

    def layout(self) -> str:
        """After timing: a name for how the kernel keeps its cache or its weight."""
        if self._op.stateful:
            backend = self._kernel(self._spec)
            shared = getattr(backend, "layout", None)
            return f"{shared} {backend.page_shapes()}" if shared else self._load
        return str(self._repack) if self._samples.repacked else ""

    def tune(self, size: Size, seconds: float = math.inf) -> None:
        """Have the platform search at that size. A choice that changes the result is refused, and
        so is every choice once the time is up."""
        if not (workload := self.workload(size)):
            return
        expected = _first(workload.call())
        deadline = time.monotonic() + seconds

        def cost() -> float:
            if time.monotonic() > deadline:
                return math.inf
            if difference(self._op, self._spec, _first(workload.call()), expected):
                return math.inf
            return self._platform.time(workload.call)

        self._platform.tune(cost)


def _first(result: Any) -> torch.Tensor:
    if isinstance(result, Quantized):
        return result.dequantize()
    return result[0] if isinstance(result, tuple) else result
