"""The device. It starts as the host's processor, so that it runs anywhere."""

from core.platforms import HostPlatform

from frozen_platform.plugin import NAME


class DevicePlatform(HostPlatform):
    """A platform that computes in host memory.

    For a device with memory of its own, subclass `core.platforms.Platform` instead. Set its
    `device` and limits, and implement its abstract methods.
    """

    name = NAME
    target = "host"

    def describe(self) -> str:
        return f"PyTorch on {self.cores} cores"
