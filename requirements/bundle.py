"""`make bundle`: Core's wheels and their dependencies, for a machine that has no package index.

pip cannot choose the dependencies alone. It would download torch, it knows nothing of what the
target has, and it evaluates environment markers for the Python that runs it.
"""

import argparse
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from email.parser import BytesParser
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PLATFORMS = ("cpu", "cuda", "rocm")
NEVER_BUNDLED = re.compile(r"torch|(pytorch-)?triton(-rocm)?")
FREEZE = "python3 -m pip list --format=freeze"
MAX_FREEZE_BYTES = 1 << 20
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]

Versions = dict[str, Version | None]
"""By canonical name. None for a package that is listed without its version."""


class BundleError(Exception):
    """A failure whose message names the cause and the fix."""


@dataclass(frozen=True)
class Target:
    """The machine that the bundle is for."""

    python: str
    arch: str
    installed: Versions

    def needs(self, requirement: Requirement, extras: set[str]) -> bool:
        environment = {
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "platform_machine": self.arch,
            "platform_system": "Linux",
            "sys_platform": "linux",
        }
        marker = requirement.marker
        return not marker or any(marker.evaluate(environment | {"extra": e}) for e in {"", *extras})

    def has(self, name: str, wanted: SpecifierSet) -> bool:
        return name in self.installed and _allows(wanted, self.installed[name])

    def pip_options(self) -> list[str]:
        """For glibc 2.31, the oldest that llguidance has wheels for."""
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(31, 4, -1))]
        platforms = [f"--platform={tag}_{self.arch}" for tag in tags]
        return [f"--python-version={self.python}", "--only-binary=:all:", *platforms]


def _allows(wanted: SpecifierSet, version: Version | None) -> bool:
    return version is None or wanted.contains(version, prereleases=True)


def read_freeze(path: Path) -> Versions:
    """Read the output of `pip freeze` or `pip list --format=freeze`."""
    advice = f"Write it on the target with `{FREEZE}`."
    try:
        if path.stat().st_size > MAX_FREEZE_BYTES:
            raise BundleError(f"{path} is over 1 MiB, so it is no list of packages. {advice}")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BundleError(f"Cannot read {path} as UTF-8 text: {error}. {advice}") from None
    versions: Versions = {}
    for number, line in enumerate(text.splitlines(), 1):
        entry = re.sub(r"(^|\s)#.*|\\\s*$|\s--hash.*", "", line).strip()
        if not entry or entry.startswith("-"):  # an option, or an editable install's location
            continue
        try:
            name, version = _read_entry(entry)
        except ValueError:
            raise BundleError(
                f"Line {number} of {path} should be NAME==VERSION, not {line[:80]!r}. {advice}"
            ) from None
        if versions.setdefault(name, version) != version:
            raise BundleError(f"Line {number} of {path} gives {name} a second version. {advice}")
    if not versions:
        raise BundleError(f"{path} lists no package. {advice}")
    return versions


def _read_entry(entry: str) -> tuple[str, Version | None]:
    requirement = Requirement(entry)
    name = canonicalize_name(requirement.name)
    if requirement.url:
        return name, None
    (exact,) = requirement.specifier
    if exact.operator not in ("==", "==="):
        raise InvalidRequirement(entry)
    # pip writes === before a version that is not a valid one.
    return name, Version(exact.version) if exact.operator == "==" else None


def requirements_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
        metadata = BytesParser().parsebytes(archive.read(name))
    return [Requirement(each) for each in metadata.get_all("Requires-Dist", [])]


class Resolver:
    """Takes each dependency from the target if its version suits, else at the version that Core is
    tested with, else at the newest that suits. It does not backtrack."""

    def __init__(self, target: Target, tested: Versions, downloads: Path) -> None:
        self._target, self._tested, self._downloads = target, tested, downloads
        self._wanted: defaultdict[str, SpecifierSet] = defaultdict(SpecifierSet)
        self._extras: defaultdict[str, set[str]] = defaultdict(set)

    def resolve(self, ours: list[Path]) -> list[Path]:
        """Our wheels, and the ones that they need."""
        own = {str(parse_wheel_filename(wheel.name)[0]): wheel for wheel in ours}
        while True:
            before = dict(self._wanted), {name: {*each} for name, each in self._extras.items()}
            chosen, missing = self._walk(own)
            if missing:
                self.download(sorted(missing))
            elif before == (self._wanted, self._extras):
                return list(chosen.values())

    def download(self, names: list[str]) -> None:
        pins = [f"{name}{self._preferred(name)}" for name in names]
        options = ["--no-deps", "--dest", str(self._downloads), *self._target.pip_options()]
        failed = subprocess.run([*PIP, "download", *options, *pins]).returncode
        if failed or not all(map(self.downloaded, names)):
            raise BundleError(
                f"pip found no wheel for Python {self._target.python} on {self._target.arch} for "
                f"one of {', '.join(pins)}. Check PYTHON_VERSION, and that pip reaches an index."
            )

    def downloaded(self, name: str) -> Path | None:
        for wheel in self._downloads.glob("*.whl"):
            found, version, _, _ = parse_wheel_filename(wheel.name)
            if found == name and _allows(self._preferred(name), version):
                return wheel
        return None

    def _preferred(self, name: str) -> SpecifierSet:
        tested, wanted = self._tested.get(name), self._wanted.get(name, SpecifierSet())
        return SpecifierSet(f"=={tested}") if tested and _allows(wanted, tested) else wanted

    def _walk(self, own: dict[str, Path]) -> tuple[dict[str, Path], set[str]]:
        """Follow requirements through the wheels at hand. Also gives the names not yet at hand."""
        chosen, missing, queue = dict(own), set[str](), list(own)
        for parent in queue:
            for requirement in requirements_of(chosen[parent]):
                if not self._target.needs(requirement, self._extras[parent]):
                    continue
                name = canonicalize_name(requirement.name)
                self._wanted[name] &= requirement.specifier
                self._extras[name] |= requirement.extras
                if name in chosen or self._left_to_target(name):
                    continue
                if wheel := self.downloaded(name):
                    chosen[name] = wheel
                    queue.append(name)
                else:
                    missing.add(name)
        return chosen, missing

    def _left_to_target(self, name: str) -> bool:
        target, wanted = self._target, self._wanted[name]
        if not NEVER_BUNDLED.fullmatch(name):
            return target.has(name, wanted) and not self._extras[name]
        if name in target.installed and not target.has(name, wanted):
            raise BundleError(
                f"The target has {name} {target.installed[name]}, and Core needs {name}{wanted}. "
                "A bundle never holds it, so upgrade it on the target."
            )
        return True


def projects(platform_name: str) -> list[Path]:
    """The root, and every plugin but those of other platforms."""
    others = {*PLATFORMS} - {platform_name} | (
        {"triton_kernels"} if platform_name == "cpu" else set()
    )
    plugins = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
    return [ROOT, *(plugin for plugin in plugins if plugin.name not in others)]


def build_wheel(project: Path, target: Target, folder: Path) -> None:
    if (project / "CMakeLists.txt").exists():
        python = _interpreter_for(target)
        command = [*PIP, "--python", python, "wheel", "--no-deps", "-w", str(folder), "."]
    else:
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(folder)]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    if done.returncode:
        raise BundleError(f"The wheel of {project} does not build:\n{done.stdout}{done.stderr}")


def _interpreter_for(target: Target) -> str:
    if target.arch != platform.machine():
        raise BundleError(
            f"The CPU plugin is compiled here, so bundle it on an {target.arch} host."
        )
    if target.python == "{}.{}".format(*sys.version_info):
        return sys.executable
    if python := shutil.which(f"python{target.python}"):
        return python
    raise BundleError(
        f"The CPU plugin is compiled against the target's Python. Put python{target.python} on "
        "PATH, with its headers."
    )


def write_bundle(platform_name: str, target: Target, output: Path) -> None:
    """An earlier bundle is replaced only once the new one is complete."""
    if output.exists() and any(output.iterdir()) and not (output / "SHA256SUMS").exists():
        raise BundleError(f"{output} holds files and is no bundle. Name another with BUNDLE=.")
    with tempfile.TemporaryDirectory() as temporary:
        built, downloads, bundle = (Path(temporary, name) for name in ("built", "pip", "bundle"))
        for project in projects(platform_name):
            build_wheel(project, target, built)
        resolver = Resolver(target, read_freeze(HERE / "run.txt"), downloads)
        wheels = resolver.resolve(sorted(built.glob("*.whl")))
        (bundle / "wheels").mkdir(parents=True)
        for wheel in wheels:
            shutil.copy(wheel, bundle / "wheels")
        if "pip" not in target.installed:
            resolver.download(["pip"])
            shutil.copy(str(resolver.downloaded("pip")), bundle / "pip.whl")
        shutil.copy(HERE / "overlay.py", bundle)
        shutil.copy(HERE / "install-bundle.sh", bundle / "install.sh")
        (bundle / "target").write_text(f"Python {target.python} on {target.arch}\n")
        files = sorted(path.relative_to(bundle) for path in bundle.rglob("*") if path.is_file())
        sums = (f"{hashlib.sha256((bundle / f).read_bytes()).hexdigest()}  {f}\n" for f in files)
        (bundle / "SHA256SUMS").write_text("".join(sums))
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(bundle, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=PLATFORMS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--python-version", default="")
    parser.add_argument("--arch", default="")
    parser.add_argument("--have", default="")
    arguments = parser.parse_args()
    python = arguments.python_version or platform.python_version()
    if not (match := re.fullmatch(r"(3\.(?:1[1-9]|[2-9]\d))(\.\d+)?", python)):
        raise BundleError(f"PYTHON_VERSION is 3.11 or newer, written like 3.12, not {python!r}.")
    installed = read_freeze(Path(arguments.have).expanduser()) if arguments.have else {}
    target = Target(match[1], arguments.arch or platform.machine(), installed)
    write_bundle(arguments.platform, target, output := arguments.output.expanduser())

    wheels = sorted(parse_wheel_filename(path.name)[:2] for path in output.glob("wheels/*.whl"))
    for name, version in wheels:
        old = f" (the target's {installed[name]} stays, unused)" if installed.get(name) else ""
        print(f"  {name} {version}{old}")
    if installed and "torch" not in installed:
        print(f"{arguments.have} lists no torch. Install it on the target before the bundle.")
    if arguments.platform == "rocm" and not {"aiter", "amd-aiter"} & installed.keys():
        print(
            "A bundle holds no aiter. Without it, MLA, experts and fp8 run slower on Triton alone."
        )
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file()) / 2**20
    print(f"{output}: {len(wheels)} wheels, {size:.1f} MiB, for Python {target.python}.")
    print(f"Copy it to the target, and there run: sh {output.name}/install.sh")


if __name__ == "__main__":
    try:
        main()
    except BundleError as error:
        sys.exit(f"make bundle: {error}")
