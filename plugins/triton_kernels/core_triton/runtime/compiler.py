"""Configures Triton for this process, and compiles kernels for a GPU that is not present."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from packaging.version import Version

from core.errors import StartupError, summarize
from core.platforms import Build, Launch
from core_triton.diagnosis import triton_version
from core_triton.gpu import Gpu
from core_triton.runtime.assembly import inspect_binary

_INSTALL = "Install core-llm-triton with its `compile` extra, or `pip install triton`."


def configure(cache_dir: Path, interpret: bool) -> None:
    """Set Triton's variables. It is not imported here, since a broken Triton may crash."""
    if interpret and Version(version := triton_version() or "0") < Version("3.8.dev0"):
        found = f"this is {version}" if version != "0" else "there is none"
        raise StartupError(f"--emulate needs Triton 3.8 or newer, and {found}. {_INSTALL}")
    if "triton" in sys.modules and (os.environ.get("TRITON_INTERPRET") == "1") != interpret:
        raise StartupError(
            "Triton is already imported, and one process cannot both interpret and compile. Start "
            f"Python with TRITON_INTERPRET={int(interpret)}."
        )
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    os.environ["TRITON_CACHE_DIR"] = str(cache_dir / "triton")
    # With these on, a kernel is compiled anew whenever one of its tensors crosses 2 GiB.
    os.environ["AMDGCN_USE_BUFFER_OPS"] = "0"


@cache
def _serialize_parsing() -> None:
    """Parse one kernel at a time. In threads, Python 3.11's `ast.parse` can raise SystemError."""
    from triton import JITFunction

    parse, lock = JITFunction.parse, threading.Lock()

    def parse_with_lock(function: Any) -> Any:
        with lock:
            return parse(function)

    JITFunction.parse = parse_with_lock


class OfflineCompiler:
    """Replaces Triton's driver, and records launches so that they can be compiled without a GPU.

    Launches pass through Triton's own specialisation, so the variants are those of a real device.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._launches: list[Launch] = []

    @contextmanager
    def record_launches(self) -> Iterator[list[Launch]]:
        if not triton_version():
            raise StartupError(f"--compile needs Triton, and there is none. {_INSTALL}")
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        gpu = self._gpu
        chip = ("hip", gpu.target) if gpu.amd else ("cuda", int(gpu.target.removeprefix("sm_")))
        stand_in = SimpleNamespace(
            get_current_target=lambda: GPUTarget(*chip, gpu.wave),
            get_current_device=lambda: gpu.target,
            get_current_stream=lambda _: None,
        )
        driver.set_active(stand_in)
        _serialize_parsing()
        self._launches = []
        yield self._launches

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: Any, constants: Any) -> None:
        bind = kernel.device_caches[self._gpu.target][-1]
        _, specialization, options = bind(*arguments, **constants)
        variant = (kernel.__name__, tuple(specialization), str(options))
        build = partial(self._build, kernel, grid, arguments, constants)
        self._launches.append(Launch(kernel.__name__, variant, grid, build))

    def _build(self, kernel: Any, grid: tuple[int, ...], arguments: Any, constants: Any) -> Build:
        try:
            compiled = kernel.warmup(*arguments, grid=grid, **constants)
        except Exception as error:
            while error.__cause__ and isinstance(error.__cause__, Exception):
                error = error.__cause__
            reason = getattr(error, "error_message", None) or summarize(error)  # without the source
            return Build(fault=f"does not compile: {reason}")
        return inspect_binary(compiled, self._gpu)
