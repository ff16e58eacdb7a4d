"""The platform that runs where no plugin provides one."""

from core.platforms.host import HostPlatform


class ReferencePlatform(HostPlatform):
    """A platform with no kernels and no capture, on which every op runs as its reference."""

    name = "reference"
    target = "pytorch"

    def describe(self) -> str:
        return "plain PyTorch; the core-llm-cpu wheel's `cpu` platform is several times faster"
