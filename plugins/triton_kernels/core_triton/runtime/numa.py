"""Pins a rank to the CPU cores that are nearest to its GPU."""

import contextlib
import os
from pathlib import Path
from typing import Any

PCI = Path("/sys/bus/pci/devices")


def pin_near(properties: Any) -> None:
    """Keep this thread, those that it starts and the memory that they touch on the GPU's NUMA node.

    The GPU is found by its PCI address, which no visibility variable changes. An existing affinity
    mask is only narrowed.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError):
        p = properties
        address = f"{p.pci_domain_id:04x}:{p.pci_bus_id:02x}:{p.pci_device_id:02x}.0"
        near = set()
        for span in (PCI / address / "local_cpulist").read_text().split(","):
            first, _, last = span.partition("-")
            near |= set(range(int(first), int(last or first) + 1))
        if allowed := near & os.sched_getaffinity(0):
            os.sched_setaffinity(0, allowed)
