"""What this plugin declares. Every `core` command imports this, on machines without the device too,
so it must import neither torch nor a vendor's library."""

import os
from collections.abc import Iterable
from typing import Any

from core.plugins import Kernel, PlatformEntry, hookimpl

CORE_API = 2
NAME = "frozen-platform"


def probe() -> str:
    """Describe the hardware. If there is none, raise `core.plugins.NotApplicableError`."""
    return f"the host's {os.uname().machine} processor"


def linear_fits(spec: Any, platform: object) -> str | None:
    """Why not, or None. Another kernel or the reference then serves that layer."""
    return f"it cannot read {spec.packing} weights" if spec.packing.scale else None


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry(
        NAME,
        "frozen_platform.platform:DevicePlatform",
        probe=probe,
        priority=-1,  # raise it above 10, the CPU plugin's, for --platform auto to choose it
    )


@hookimpl
def core_kernels() -> Iterable[Kernel]:
    load = "frozen_platform.kernels:linear"
    yield Kernel("linear", NAME, load, platforms=(NAME,), check=linear_fits)


@hookimpl
def core_attention_backends() -> Iterable[Kernel]:
    load = "frozen_platform.kernels:PagedAttention"
    yield Kernel("attention", NAME, load, platforms=(NAME,), capturable=False)
