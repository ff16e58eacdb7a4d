"""Checks that a restarted rank loads the weights that the server started with."""

import hashlib
import os
import socket
from pathlib import Path

from msgspec import Struct

from core.errors import StartupError
from core.loading.source import ModelSource

_SAMPLES, _SAMPLE_BYTES = 8, 4096


class FileStamp(Struct, frozen=True):
    """What identifies the content of a weights file, short of reading all of it."""

    path: str
    size: int
    digest: bytes
    """A hash of a few blocks, evenly spread from its start to its end."""
    host: str
    modified_ns: int
    """This is compared only on the same host, since each may have its own copy of the file."""


def stamp_weights(source: ModelSource, expected: list[FileStamp]) -> list[FileStamp]:
    """Return the stamps of a local model's files, or raise if one differs from those `expected`.

    A hub model needs none, since it is pinned to its commit.
    """
    local = (each for each in (source, source.drafter) if each and not each.commit)
    stamps = {path: _stamp(path) for each in local for path in each.shards or ()}
    for old in expected:
        new = stamps[old.path]
        touched = new.host == old.host and new.modified_ns != old.modified_ns
        if touched or (new.size, new.digest) != (old.size, old.digest):
            raise StartupError(
                f"{old.path} has changed since the server started, and open requests must not go "
                "on with other weights. Start the server again to serve the new ones."
            )
    return list(stamps.values())


def _stamp(path: str) -> FileStamp:
    try:
        with Path(path).open("rb", buffering=0) as file:
            stat, digest = os.fstat(file.fileno()), hashlib.sha256()
            for sample in range(_SAMPLES):
                file.seek(max(0, stat.st_size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise StartupError(
            f"Cannot read {path}: {error.strerror}. Every host needs the model at that path."
        ) from None
    return FileStamp(path, stat.st_size, digest.digest(), socket.gethostname(), stat.st_mtime_ns)
