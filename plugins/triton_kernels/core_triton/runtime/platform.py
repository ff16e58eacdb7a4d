"""The base class of the ROCm and CUDA platforms."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import msgspec
import torch

from core.errors import StartupError, summarize
from core.log import size
from core.parallel import ALONE, Group, Place
from core.platforms import Capturer, Launch, Memory, Platform, Precision, ReleasableMemory, Stream
from core.settings import EngineSettings
from core.weights import Capabilities
from core_triton import device
from core_triton.diagnosis import library_versions
from core_triton.gpu import Gpu
from core_triton.runtime import compiler, numa, stalls, timing
from core_triton.runtime.collectives import ProcessGroups
from core_triton.runtime.emulation import Emulator
from core_triton.runtime.graphs import GraphCapturer
from core_triton.runtime.stream import GpuStream, ImmediateStream
from core_triton.runtime.virtual_memory import VirtualMemory
from core_triton.tiles import Tile, Tiles

log = logging.getLogger("core.triton")

_RUNTIME_BYTES = 3 << 29  # about what a context, its libraries and its collectives take
# With few compute units, a small emulated batch fills the device, and so takes a large one's paths.
_EMULATED_UNITS = 4
_REPLAYED_LAUNCH, _EAGER_LAUNCH = 3e-6, 25e-6  # seconds: estimates, for the speculation policy


def _launch(kernel: Any, grid: tuple[int, ...], arguments: Any, constants: Any) -> None:
    kernel[grid](*arguments, **constants)


class GpuPlatform(Platform):
    """The platform code that ROCm and CUDA share. torch calls either device "cuda"."""

    gpus: ClassVar[tuple[Gpu, ...]]
    """The vendor's GPUs. A target's first GPU is the one that is emulated and compiled for."""
    environment: ClassVar[Mapping[str, str]] = {}
    """Defaults for variables that the vendor's runtime reads once, as it initialises."""
    virtual_memory_api: ClassVar[tuple[str, str]]
    """The library that has the vendor's virtual memory API, and the prefix of its names."""
    max_num_seqs = 256
    max_num_batched_tokens = 8192
    compiles = True
    times_rivals = joins_shared_experts = True
    tuned_provider, tuning_seconds = "triton", 120.0
    trial_deadline = 900.0  # a library may build its kernels from source on first use

    def __init__(
        self, settings: EngineSettings, place: Place = ALONE, absent: str | None = None
    ) -> None:
        super().__init__(settings, place)
        self.index = place.index
        self.runtime: Any = torch.cuda
        self._set_too_late: list[str] = []
        launch: device.Launcher = _launch
        if not absent:
            compiler.configure(settings.cache_dir, interpret=bool(settings.emulate))
        if absent:
            self.gpu, self.device = self.find_gpu(absent), torch.device("meta")
            self.times_rivals = False
            self._offline = compiler.OfflineCompiler(self.gpu)
            launch = self._offline.launch
        elif settings.emulate:
            self.gpu = replace(self.find_gpu(settings.emulate), units=_EMULATED_UNITS)
            self.device = torch.device("cpu")
            self.runtime = Emulator()
            launch, self.tuning_seconds = self.runtime.launch, 0
            self.max_num_seqs, self.max_num_batched_tokens, self.times_rivals = 4, 128, False
        else:
            self.device = torch.device("cuda", self.index)
            self.gpu = self._open()

        self._process_groups = ProcessGroups(self.device)
        gpu = self.gpu
        self.target = gpu.target
        self.quantization = Capabilities(gpu.fp8, gpu.elements | {"int8"})
        self.macs_per_byte = gpu.teraflops[0] / 2 / gpu.terabytes_per_second
        launch_seconds = _EAGER_LAUNCH if settings.enforce_eager else _REPLAYED_LAUNCH
        self.launch_bytes = launch_seconds * gpu.terabytes_per_second * 1e12
        name = f"{gpu.target}{'-emulated' if settings.emulate else ''}.json"
        self.tiles = Tiles(gpu.target, settings.cache_dir / "tiles" / name)
        self._kernels = device.Device(gpu, self.tiles, launch, self.device)
        self._activate()

    @classmethod
    def find_gpu(cls, target: str) -> Gpu:
        return next(gpu for gpu in cls.gpus if target in (gpu.target, gpu.name.lower()))

    @classmethod
    def stand_in(cls, settings: EngineSettings, target: str) -> Platform:
        return cls(settings, absent=target)

    def identify(self, properties: Any) -> str:
        """The target for a device, given the properties that torch reports for it."""
        raise NotImplementedError

    def driver(self) -> str:
        raise NotImplementedError

    def describe(self) -> str:
        emulated = ", EMULATED on the CPU" if self.settings.emulate else ""
        return f"{self.gpu.name} ({self.target}){emulated}"

    def fingerprint(self) -> str:
        tiles = hashlib.sha256(repr(sorted(self.tiles.tuned.items())).encode()).hexdigest()
        variables = [os.environ.get(name) for name in self.environment]
        driver = f"{self.driver()} {variables}" if self.device.type == "cuda" else ""
        return f"{super().fingerprint()} {self.describe()} {driver} {library_versions()} {tiles}"

    def precision(self, stored: str) -> Precision:
        dtype: str = self.settings.dtype
        if dtype == "auto":
            dtype = stored if stored == "float16" else "bfloat16"
        return Precision(compute=dtype, weights=dtype, cache=dtype)

    def memory(self) -> Memory:
        if self.absent:
            total = int(self.gpu.gibibytes * 2**30)
            return Memory(total, total - _RUNTIME_BYTES)
        self.runtime.empty_cache()
        try:
            free, total = self.runtime.mem_get_info(self.device)
        except RuntimeError as error:
            total = self.runtime.get_device_properties(self.device).total_memory
            free = max(0, total - self.runtime.memory_reserved(self.device) - total // 16)
            log.warning(
                "The query for free memory failed (%s), as it does when the host's driver is older "
                "than the container's runtime. Taking it that no other process uses this GPU, so "
                "that %s is free. `core doctor` checks the driver and the libraries.",
                *(summarize(error), size(free)),
            )
        return Memory(total, free)

    def default_cache_bytes(self, spare: int) -> int:
        """The spare memory less a tenth of the device, and at least half of the spare memory.

        What stays free is for graphs, libraries and fragmentation.
        """
        if self.settings.emulate:
            return min(spare // 4, 256 << 20)
        return max(spare - int(self.gpu.gibibytes * 2**30) // 10, spare // 2)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        self.runtime.reset_peak_memory_stats(self.device)
        before = self.runtime.memory_allocated(self.device)
        work()
        return self.runtime.max_memory_allocated(self.device) - before

    def releasable(self, tensors: Sequence[torch.Tensor]) -> ReleasableMemory | None:
        if self.settings.emulate:
            return ReleasableMemory.on_host(tensors)
        return VirtualMemory(tensors, self.virtual_memory_api, self.runtime, self.device)

    def stream(self) -> Stream:
        if self.absent:
            return ImmediateStream(self.device)
        return GpuStream(self.runtime, self.device, self._activate)

    def capturer(self) -> Capturer:
        return GraphCapturer(self.runtime, self.device, self._process_groups.drain)

    def connect(self, store: Any, group: Group, address: str, timeout: float) -> Any:
        if self.settings.emulate:
            return super().connect(store, group, address, timeout)
        if address == "127.0.0.1":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        for name in self._set_too_late:
            log.warning(
                "This process used the GPU before Core could set %s, so collectives may fail to "
                "start. Start Python with %s=%s.",
                *(name, name, self.environment[name]),
            )
        return self._process_groups.connect(store, group, timeout)

    def time(self, call: Callable[[], object]) -> float:
        if self.settings.emulate:
            return super().time(call)
        return timing.device_seconds(self.runtime, self.capturer(), self.device, call)

    def roofline(self, element: str) -> tuple[float, float]:
        rates = self.gpu.teraflops
        narrowness = 2 if element == "e2m1" else int(element.startswith(("e4m3", "int8")))
        return self.gpu.terabytes_per_second * 1e12, rates[min(narrowness, len(rates) - 1)] * 5e11

    def tune(self, cost: Callable[[], float]) -> None:
        timing.tune(self.tiles, cost)

    def saved_tuning(self) -> str:
        return msgspec.json.encode(self.tiles.saved()).decode()

    def use_tuning(self, tuning: str) -> None:
        self.tiles.tuned = msgspec.json.decode(tuning, type=dict[str, Tile])

    def launches(self) -> AbstractContextManager[list[Launch]]:
        compiler.configure(self.settings.cache_dir, interpret=False)
        return self._offline.record_launches()

    def watch_stalls(self) -> AbstractContextManager[list[str]]:
        return stalls.watch(bool(self.settings.emulate))

    def _activate(self) -> None:
        device.current = self._kernels

    def _open(self) -> Gpu:
        unset = {name: value for name, value in self.environment.items() if name not in os.environ}
        os.environ.update(unset)  # before device_count, which initialises the runtime
        if self.runtime.is_initialized():
            self._set_too_late = list(unset)
        try:
            if (count := self.runtime.device_count()) <= self.index:
                raise RuntimeError(f"torch sees {count} GPUs")
            self.runtime.set_device(self.index)
            properties = self.runtime.get_device_properties(self.index)
        except (RuntimeError, AssertionError) as error:
            raise StartupError(
                f"Cannot open GPU {self.index}: {summarize(error)}. Run `core doctor`."
            ) from None
        torch.backends.cuda.matmul.allow_tf32 = False  # some containers turn it on
        numa.pin_near(properties)
        target, gibibytes = self.identify(properties), properties.total_memory / 2**30
        alike = (gpu for gpu in self.gpus if gpu.target == target)
        nearest = min(alike, key=lambda gpu: abs(gpu.gibibytes - gibibytes))
        units = properties.multi_processor_count
        return replace(nearest, name=properties.name, gibibytes=gibibytes, units=units)
