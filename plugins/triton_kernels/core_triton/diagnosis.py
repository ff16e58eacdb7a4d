"""The checks of `core doctor` that ROCm and CUDA share. They import neither torch nor Triton."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

from core.errors import StartupError
from core.plugins import Finding, NotApplicableError, package_folder, torch_build

if TYPE_CHECKING:
    from core.platforms import Platform

_LIBRARIES = re.compile(r"triton|aiter|rocm|nvidia|flydsl")


def installed() -> dict[str, str]:
    """The version of each installed distribution, by its normalised name."""
    found = ((each.metadata["Name"], each.version) for each in distributions())
    return {re.sub(r"[-_.]+", "-", name).lower(): version for name, version in found if name}


def library_versions() -> str:
    """The versions of the libraries that a trial may depend on, to key its cached result."""
    libraries = sorted(item for item in installed().items() if _LIBRARIES.search(item[0]))
    folder = package_folder("aiter")  # often rebuilt in place, with no new version
    changed = (
        max((file.stat().st_mtime_ns for file in folder.glob("*.py")), default=0) if folder else 0
    )
    return f"{libraries} {triton_version()} {changed}"


def triton_version() -> str | None:
    """Read from the package itself, because each vendor names the distribution differently."""
    if not (folder := package_folder("triton")):
        return None
    match = re.search(r"__version__ = ['\"]([\d.]*\d)", (folder / "__init__.py").read_text())
    return match[1] if match else None


def check_torch(toolkit: str, vendor: str, platform: str) -> Finding:
    """Check that torch is the vendor's build. `toolkit` is an attribute of `torch.version`."""
    build = torch_build()
    if build and toolkit in build.toolkits:
        return Finding("torch", str(build))
    return Finding(
        "torch",
        f"torch is {build or 'not installed'}, where a {vendor} build is needed",
        "fault",
        f"Run `make serve PLATFORM={platform} VENV=.venv-{platform}`, which installs one, or use "
        "the vendor's container with VENV=system.",
    )


def check_triton() -> Iterator[Finding]:
    slow = "so every op will run on its slow reference"
    if not (version := triton_version()):
        yield Finding(
            "triton",
            f"is not installed, {slow}",
            "warning",
            "Reinstall torch with its dependencies.",
        )
        return
    copies = sorted(n for n in installed() if re.fullmatch(r"(pytorch-)?triton(-rocm)?", n))
    if len(copies) > 1:
        detail = f"{' and '.join(copies)} are both installed, and overwrite each other's files"
        yield Finding(
            "triton",
            detail,
            "warning",
            "Uninstall both, and reinstall the one that torch requires.",
        )
    elif tuple(map(int, version.split(".")[:2])) < (3, 6):
        yield Finding(
            "triton",
            f"{version} is older than any that Core is checked with",
            "warning",
            "Upgrade torch to 2.11 or newer.",
        )
    else:
        yield Finding("triton", version)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield Finding(
            "triton",
            f"has no C compiler to build its launcher, {slow}",
            "warning",
            "Install gcc, or name one with CC.",
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        detail = f"has no Python.h to build its launcher, {slow}"
        yield Finding("triton", detail, "warning", "Install Python's headers, such as python3-dev.")


def probe_result(findings: Iterable[Finding]) -> str:
    """Describe the devices for a platform's probe, or raise if any finding is a fault."""
    findings = list(findings)
    if faults := [each for each in findings if each.level == "fault"]:
        raise StartupError(" ".join(f"{each.detail}. {each.fix}" for each in faults))
    return "; ".join(each.detail for each in findings if each.topic == "devices")


def visible_indices(variable: str, uuids: list[str]) -> list[int]:
    """Apply a variable such as CUDA_VISIBLE_DEVICES, by the rules of the vendors' runtimes.

    An entry is an index or a prefix of a UUID. The list ends at the first entry that matches no
    GPU, and a repeated entry hides every GPU.
    """
    if (value := os.environ.get(variable)) is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in (each.strip().lower() for each in value.split(",")):
        if entry.isdecimal():
            named = [int(entry)] if int(entry) < len(uuids) else []
        else:
            named = [
                i
                for i, uuid in enumerate(uuids)
                if entry.startswith("gpu-") and uuid.lower().startswith(entry)
            ]
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


def none_visible(count: int, variables: Iterable[str]) -> Exception:
    """The error for when no GPU is visible. Hiding them all on purpose is not a fault."""
    given = {name: os.environ[name] for name in variables if name in os.environ}
    shown = " and ".join(f"{name}={value!r}" for name, value in given.items())
    if any(value.strip() in ("", "-1") for value in given.values()):
        return NotApplicableError(f"{shown} hides every GPU")
    return StartupError(f"{shown} leaves none of the {count} GPUs. List each once, counting from 0")


def collectives_fit(spec: object, platform: "Platform") -> str | None:
    return "an emulated GPU has only the CPU's collectives" if platform.settings.emulate else None
