"""What is installed, found out without importing it."""

import runpy
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path


@dataclass(frozen=True)
class TorchBuild:
    """The installed torch."""

    version: str
    toolkits: dict[str, str]
    """The versions that `torch.version` gives for accelerators, by its names for them."""

    def __str__(self) -> str:
        toolkits = ", ".join(f"{name} {version}" for name, version in self.toolkits.items())
        return f"{self.version}, built for {toolkits or 'the CPU only'}"


def package_folder(name: str) -> Path | None:
    """Found by the path, since a front end bars torch from `sys.modules`."""
    spec = PathFinder.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_build() -> TorchBuild | None:
    """Read without importing torch. None if it is not installed."""
    if not (folder := package_folder("torch")):
        return None
    facts = runpy.run_path(str(folder / "version.py"))
    others = ("__", "git_version")
    toolkits = {k: v for k, v in facts.items() if isinstance(v, str) and not k.startswith(others)}
    return TorchBuild(facts["__version__"], toolkits)
