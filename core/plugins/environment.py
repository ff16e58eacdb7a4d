"""What is installed, found out without importing it."""

import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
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


def find_module(name: str, folders: Sequence[str] | None = None) -> ModuleSpec | None:
    """Ask every finder that an import would, such as the one that an editable install adds.

    Unlike `importlib.util.find_spec`, this ignores `sys.modules`, where a front end blocks torch.
    """
    return next(filter(None, (finder.find_spec(name, folders) for finder in sys.meta_path)), None)


def package_folder(name: str) -> Path | None:
    """Where a top-level package is installed, or None if it is not. It is not imported."""
    spec = find_module(name)
    return Path(spec.origin).parent if spec and spec.origin and spec.has_location else None


def torch_build() -> TorchBuild | None:
    """Describe the installed torch without importing it. Returns None if there is none."""
    if not (folder := package_folder("torch")):
        return None
    facts = runpy.run_path(str(folder / "version.py"))
    others = ("__", "git_version")
    toolkits = {k: v for k, v in facts.items() if isinstance(v, str) and not k.startswith(others)}
    return TorchBuild(facts["__version__"], toolkits)
