"""What core asks of a device. Core names no vendor: a platform plugin answers."""

from core.platforms.capture import CaptureError, Capturer
from core.platforms.host import HostPlatform
from core.platforms.platform import Memory, Platform, Precision
from core.platforms.resources import usable_cores
from core.platforms.stream import Pending, Stream

__all__ = [
    "CaptureError",
    "Capturer",
    "HostPlatform",
    "Memory",
    "Pending",
    "Platform",
    "Precision",
    "Stream",
    "usable_cores",
]
