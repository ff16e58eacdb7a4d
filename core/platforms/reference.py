from core.platforms.host import HostPlatform


class ReferencePlatform(HostPlatform):
    """No kernels and no capture: every op runs as its PyTorch specification."""

    name = "reference"
    target = "pytorch"

    def describe(self) -> str:
        return "plain PyTorch; the core-llm-cpu wheel's `cpu` platform is several times faster"
