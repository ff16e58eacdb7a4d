"""Finds AMD GPUs and diagnoses their set-up. It reads the kernel driver's topology in sysfs, and so
creates no GPU context."""

import fcntl
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from core.errors import StartupError
from core.log import size
from core.plugins import Finding, NotApplicableError
from core_rocm.gpus import GPUS
from core_triton import diagnosis
from core_triton.gpu import targets

ROOT = Path("/")
_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_GET_VERSION = 0x80084B01  # AMDKFD_IOC_GET_VERSION
_FOR_CUDA = re.compile(r"nvidia-(?!ml-py).*|cupy-cuda.*|cuda-(python|bindings)|flashinfer.*")
_ACCESS = (
    "Add your user to the render and video groups. Start a container with --device /dev/kfd "
    "--device /dev/dri --group-add video."
)


@dataclass(frozen=True)
class Device:
    """A GPU as the amdgpu driver lists it."""

    target: str
    uuid: str
    memory: int
    accessible: bool


def _properties(folder: Path) -> dict[str, int]:
    rows = (line.split() for line in (folder / "properties").read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2}


def present() -> list[Device]:
    devices = []
    nodes = (ROOT / "sys/devices/virtual/kfd/kfd/topology/nodes").glob("[0-9]*")
    for node in sorted(nodes, key=lambda node: int(node.name)):
        try:
            if not int((node / "gpu_id").read_text()):
                continue  # a CPU node
            facts = _properties(node)
            banks = [_properties(bank) for bank in (node / "mem_banks").glob("*")]
        except OSError:  # a container lists the GPUs that it was not given, but cannot read them
            continue
        version = facts.get("gfx_target_version", 0)
        render = ROOT / f"dev/dri/renderD{facts.get('drm_render_minor')}"
        device = Device(
            target=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}",
            uuid=f"GPU-{facts.get('unique_id', 0):016x}",
            memory=sum(bank["size_in_bytes"] for bank in banks if bank["heap_type"] in (1, 2)),
            accessible=os.access(render, os.R_OK | os.W_OK),
        )
        devices.append(device)
    return devices


def visible(devices: list[Device]) -> list[Device]:
    """ROCR_VISIBLE_DEVICES filters first, and HIP_VISIBLE_DEVICES indexes what is left."""
    rocr, hip, cuda = _VARIABLES
    if os.environ.get(hip) and os.environ.get(cuda) and os.environ[hip] != os.environ[cuda]:
        raise StartupError(
            f"{hip} and {cuda} differ, and libraries disagree on which wins. Keep one"
        )
    # If ROCR_VISIBLE_DEVICES is set, as under Slurm, torch ignores CUDA_VISIBLE_DEVICES.
    second = hip if hip in os.environ or rocr in os.environ else cuda
    for variable in (rocr, second):
        devices = [
            devices[i] for i in diagnosis.visible_indices(variable, [d.uuid for d in devices])
        ]
    return devices


def count() -> int:
    return len(visible([device for device in present() if device.accessible]))


def driver_version() -> str:
    try:
        return (ROOT / "sys/module/amdgpu/version").read_text().strip()
    except OSError:
        return f"as in Linux {os.uname().release}"


def interface_version() -> tuple[int, int] | None:
    try:
        with (ROOT / "dev/kfd").open("r+b", buffering=0) as kfd:
            major, minor = struct.unpack("II", fcntl.ioctl(kfd, _GET_VERSION, bytes(8)))
    except OSError:
        return None
    return major, minor


def diagnose() -> Iterator[Finding]:
    if not (listed := present()):
        raise NotApplicableError(
            "the amdgpu driver lists no GPU. On an AMD machine, load it, and give a container "
            "--device /dev/kfd --device /dev/dri"
        )
    usable = [device for device in listed if device.accessible]
    if not (devices := visible(usable or listed)):
        raise diagnosis.none_visible(len(usable or listed), _VARIABLES)
    known = targets(GPUS)
    if not any(device.target in known for device in listed):  # such as a laptop's graphics
        raise NotApplicableError(f"the GPU is a {devices[0].target}, not one of {', '.join(known)}")

    for (target, memory), count in Counter((d.target, d.memory) for d in devices).items():
        detail = f"{count} x {target} ({size(memory)})"
        if target in known:
            yield Finding("devices", detail)
        else:
            level = "fault" if devices[0].target == target else "warning"
            fix = "Hide it with HIP_VISIBLE_DEVICES."
            yield Finding("devices", f"{detail} is not one of {', '.join(known)}", level, fix)  # type: ignore[arg-type]
    if not os.access(ROOT / "dev/kfd", os.R_OK | os.W_OK):
        yield Finding("access", "this user cannot open /dev/kfd", "fault", _ACCESS)
    elif not usable:
        yield Finding("access", "this user cannot open any GPU in /dev/dri", "fault", _ACCESS)
    yield _check_driver()
    yield diagnosis.check_torch("hip", "ROCm", "rocm")
    yield from diagnosis.check_triton()
    yield from _check_libraries()


def _check_driver() -> Finding:
    if (interface := interface_version()) and interface < (1, 9):
        return Finding(
            "driver",
            f"amdgpu has KFD interface {interface[0]}.{interface[1]}, too old to tell free memory",
            "warning",
            "Upgrade the host's amdgpu driver to match the container's ROCm.",
        )
    return Finding("driver", f"amdgpu {driver_version()}")


def _check_libraries() -> Iterator[Finding]:
    installed = diagnosis.installed()
    foreign = [
        f"{name} {version}"
        for name, version in sorted(installed.items())
        if name != "torch" and (_FOR_CUDA.fullmatch(name) or re.search(r"\+cu\d", version))
    ]
    if foreign:
        detail = f"these are built for CUDA, on a ROCm machine: {', '.join(foreign)}"
        yield Finding("libraries", detail, "warning", "Uninstall them, or install ROCm builds.")
    absent = "none, so MLA, experts and fp8 have only Triton's kernels. See docs/install.md"
    yield Finding("aiter", installed.get("amd-aiter") or installed.get("aiter") or absent)
