"""Finds NVIDIA GPUs and diagnoses their set-up. It uses NVML, and so creates no GPU context."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.errors import StartupError
from core.log import size
from core.plugins import Finding, NotApplicableError, torch_build
from core_cuda.gpus import target_for
from core_triton import diagnosis

CONTROL = Path("/dev/nvidiactl")
_MIN_DRIVER = {11: 450, 12: 525, 13: 580}


@dataclass(frozen=True)
class Device:
    """A GPU as NVML lists it."""

    name: str
    uuid: str
    capability: tuple[int, int]
    memory: int | None
    exclusive: bool


def query_nvml() -> tuple[str, list[Device]]:
    """The driver's version, and every GPU, in the order of the PCI bus."""
    import pynvml as nvml

    def device(index: int) -> Device:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
        except nvml.NVMLError:  # as on a chip that shares the host's memory
            memory = None
        exclusive = False
        with suppress(nvml.NVMLError):
            exclusive = nvml.nvmlDeviceGetComputeMode(handle) != nvml.NVML_COMPUTEMODE_DEFAULT
        names = (nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle))
        return Device(
            *names, tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle)), memory, exclusive
        )

    try:
        nvml.nvmlInit()
        try:
            devices = [device(index) for index in range(nvml.nvmlDeviceGetCount())]
            return nvml.nvmlSystemGetDriverVersion(), devices
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        absent = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value in absent and not CONTROL.exists():
            raise NotApplicableError(
                f"there is no NVIDIA driver ({error}). Install one, or start the container with "
                "--gpus all"
            ) from None
        raise StartupError(
            f"NVML fails with: {error}. After an upgrade, reboot; in a container, use --gpus all"
        ) from None


def visible(devices: list[Device]) -> list[Device]:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
        return devices[:1]  # a process sees one slice, of a GPU that only CUDA can name
    return [
        devices[i]
        for i in diagnosis.visible_indices("CUDA_VISIBLE_DEVICES", [d.uuid for d in devices])
    ]


def count() -> int:
    return len(visible(query_nvml()[1]))


def diagnose() -> Iterator[Finding]:
    driver, present = query_nvml()
    if not present:
        raise NotApplicableError("the NVIDIA driver lists no GPU")
    if not (devices := visible(present)):
        raise diagnosis.none_visible(len(present), ["CUDA_VISIBLE_DEVICES"])

    kinds = Counter((d.name, d.capability, d.memory) for d in devices)
    for (name, (major, minor), memory), count in kinds.items():
        detail = f"{count} x {name} (sm_{major}{minor}{f', {size(memory)}' if memory else ''})"
        if target_for(major, minor):
            yield Finding("devices", detail)
        else:
            fix = "Hide it with CUDA_VISIBLE_DEVICES, or use --platform cpu."
            yield Finding("devices", f"{detail} is older than sm_80", "fault", fix)
    if any(device.exclusive for device in devices):
        detail = "a GPU admits only one process, so kernels cannot be tried in a second"
        yield Finding("access", detail, "warning", "Run `nvidia-smi -c DEFAULT`, or start MPS.")
    if len({d.name for d in present}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        detail = "the GPUs differ, so CUDA may number them otherwise than nvidia-smi does"
        yield Finding("order", detail, "warning", "Set CUDA_DEVICE_ORDER=PCI_BUS_ID.")

    yield diagnosis.check_torch("cuda", "CUDA", "cuda")
    yield _check_driver(driver)
    yield from diagnosis.check_triton()


def _library_major() -> int:
    """libcuda's major CUDA version. A compatibility package can make it newer than the driver."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _check_driver(driver: str) -> Finding:
    build = torch_build()
    toolkit = build.toolkits.get("cuda", "0") if build else "0"
    least = _MIN_DRIVER.get(major := int(toolkit.split(".")[0]), 0)
    if int(driver.split(".")[0]) >= least or _library_major() >= major:
        return Finding("driver", driver)
    return Finding(
        "driver",
        f"the driver is {driver}, and torch's CUDA {toolkit} needs {least} or newer",
        "fault",
        "Upgrade the driver, or have make install a torch for an older CUDA with TORCH=.",
    )
