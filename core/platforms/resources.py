"""The memory and cores that this process may really use, control groups included."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the total and the available bytes of host memory, within any cgroup's limit."""
    info = _table(root / "proc/meminfo")
    if info:
        total, available = info["MemTotal"] * 1024, info["MemAvailable"] * 1024
    else:  # not Linux
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        available = total // 2
    for group in _cgroups(root, "memory"):
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        if not limits:
            continue
        stat = _table(group / "memory.stat")
        prefix = "total_" if "total_active_file" in stat else ""
        # Cached files, such as a checkpoint just downloaded, give way when memory is needed.
        files = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - files
        total, available = min(total, *limits), min(available, min(limits) - used)
    return total, max(0, available)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, but no more than the CPU quota allows."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _cgroups(root, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, max(1, math.floor(quota / period)))
    return cores


def release_freed_memory() -> None:
    """glibc keeps freed buffers resident if anything lies above them in the heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in either version of the hierarchy."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The counts in those files. "max" and -1, which mean no limit, are left out."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
