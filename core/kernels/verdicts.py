"""Verdicts on disk, so that a warm start runs no trial."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec

from core.kernels.messages import TrialRequest, Verdict


class VerdictCache:
    """One file per verdict, named by the platform, the trial and the code on both sides of it.

    It is only a cache: a folder that cannot be read or written costs time and nothing else.
    """

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._folder = folder / "verdicts"
        self._fingerprint = fingerprint
        self._digests: dict[str, str] = {}

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Replicas that start together take turns, so that one tries a kernel and all agree."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((self._folder / "lock").open("w")), fcntl.LOCK_EX)
            yield

    def get(self, trial: TrialRequest) -> Verdict | None:
        try:
            return msgspec.json.decode(self._path(trial).read_bytes(), type=Verdict)
        except (OSError, msgspec.DecodeError):
            return None

    def put(self, trial: TrialRequest, verdict: Verdict) -> None:
        if not verdict.lasting:
            return
        path = self._path(trial)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(msgspec.json.encode(verdict))
            draft.replace(path)

    def _path(self, trial: TrialRequest) -> Path:
        code = [self._digest(path) for path in (trial.op, trial.load, trial.repack) if path]
        key = hashlib.sha256(msgspec.json.encode([self._fingerprint, trial, code]))
        return self._folder / f"{key.hexdigest()[:32]}.json"

    def _digest(self, path: str) -> str:
        """A hash of the source and binaries of the package at `path`, without importing it."""
        package = path.partition(":")[0].partition(".")[0]
        if package not in self._digests:
            digest = hashlib.sha256()
            if spec := find_spec(package):
                folders = spec.submodule_search_locations or ()
                files = [file for folder in folders for file in Path(folder).rglob("*")]
                for file in sorted(files) or [Path(spec.origin or "")]:
                    if file.suffix in (".py", ".so"):
                        digest.update(file.read_bytes())
            self._digests[package] = digest.hexdigest()
        return self._digests[package]
