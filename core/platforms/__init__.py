"""What core asks of a device. Core names no vendor: a platform plugin answers."""

from core.platforms.builds import Build, Launch
from core.platforms.capture import CaptureError, Capturer
from core.platforms.host import HostPlatform
from core.platforms.platform import Memory, Platform, Precision
from core.platforms.releasable import ReleasableMemory
from core.platforms.resources import host_memory, usable_cores
from core.platforms.stream import Pending, Stream, Tensors
from core.platforms.tracing import Tracer, repeater, tensors

__all__ = [
    "Build",
    "CaptureError",
    "Capturer",
    "HostPlatform",
    "Launch",
    "Memory",
    "Pending",
    "Platform",
    "Precision",
    "ReleasableMemory",
    "Stream",
    "Tensors",
    "Tracer",
    "host_memory",
    "repeater",
    "tensors",
    "usable_cores",
]
