"""The on-disk cache of trial verdicts, which lets a warm start run no trial."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

import msgspec

from core.kernels.messages import TrialRequest, Verdict


class _Entry(msgspec.Struct):
    """The contents of one file of the cache."""

    verdict: Verdict
    dependencies: str
    """A hash of the verdict's `packages`, as they were when the trial ran."""


class VerdictCache:
    """A folder with one file for each verdict.

    A file's name is a hash of the platform, the trial, and the code of the op and the kernel. It
    is valid only while every other package that the trial imported is unchanged too. A folder that
    cannot be read or written costs time and nothing else.
    """

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._folder = folder / "verdicts"
        self._fingerprint = fingerprint
        self._hashes: dict[tuple[str, bool], str] = {}

    @contextlib.contextmanager
    def lock(self, trial: TrialRequest | None, seconds: float) -> Iterator[None]:
        """Of replicas that start together, let one run the trial and the rest read its verdict.
        Timed trials share one lock, so that they do not slow each other down. None takes that one.

        The lock only saves work, so after `seconds` the caller goes on without it.
        """
        path = self._path(trial) if trial and not trial.timed else self._folder / "timed"
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                _lock_file(stack.enter_context(path.with_suffix(".lock").open("w")), seconds)
            yield

    def get(self, trial: TrialRequest) -> Verdict | None:
        try:
            entry = msgspec.json.decode(self._path(trial).read_bytes(), type=_Entry)
        except (OSError, msgspec.DecodeError):
            return None
        return entry.verdict if entry.dependencies == self._dependencies(entry.verdict) else None

    def put(self, trial: TrialRequest, verdict: Verdict) -> None:
        if not verdict.cacheable:
            return
        path = self._path(trial)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_suffix(f".{os.getpid()}")
            temporary.write_bytes(msgspec.json.encode(_Entry(verdict, self._dependencies(verdict))))
            temporary.replace(path)

    def _path(self, trial: TrialRequest) -> Path:
        paths = (path for path in (trial.op, trial.load, trial.repack) if path)
        code = [self._hash(path.partition(":")[0].partition(".")[0], True) for path in paths]
        key = hashlib.sha256(msgspec.json.encode([self._fingerprint, trial, code]))
        return self._folder / f"{key.hexdigest()[:32]}.json"

    def _dependencies(self, verdict: Verdict) -> str:
        hashes = "".join(self._hash(package, False) for package in verdict.packages)
        return hashlib.sha256(hashes.encode()).hexdigest()

    def _hash(self, package: str, thorough: bool) -> str:
        if (package, thorough) not in self._hashes:
            self._hashes[package, thorough] = hash_package(package, thorough)
        return self._hashes[package, thorough]


def _lock_file(file: TextIO, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.05)


def hash_package(package: str, thorough: bool) -> str:
    """Hash a package's source and binaries, without importing it.

    Unless `thorough`, a binary counts by its size and modification time. So does the first file of
    a package in site-packages, in place of all its files, since any install rewrites it.
    """
    try:
        spec = find_spec(package)
    except ValueError:  # a module that was made at run time
        spec = None
    digest = hashlib.sha256()
    if spec:
        files = [Path(spec.origin or "")]
        installed = not thorough and bool({"site-packages", "dist-packages"} & {*files[0].parts})
        if not installed:
            folders = spec.submodule_search_locations or ()
            files = sorted(file for folder in folders for file in Path(folder).rglob("*")) or files
        for file in files:
            if file.suffix not in (".py", ".so") or not file.exists():
                continue
            if thorough or (file.suffix == ".py" and not installed):
                digest.update(file.read_bytes())
            else:
                digest.update(f"{file.stat().st_size} {file.stat().st_mtime_ns}".encode())
    return digest.hexdigest()
