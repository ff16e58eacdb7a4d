"""The disk tier: a folder with a file for each rank's share of each page.

The files are the only index. So there is nothing to rebuild after a crash, and any number of ranks,
servers and models can share the folder and its budget.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import shutil
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from core.connectors.offload.jobs import Key

log = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"COREKV"
_HEADER = struct.Struct("<6sH32sQI")
"""The magic, the version, the hash that names the file, and the length and CRC-32 of the rest."""
_SUBFOLDER, _FILE = re.compile(r"[0-9a-f]{2}"), re.compile(r"[0-9a-f]{64}\.kv")
_BLOCK = 4096  # a file counts as a whole number of these
_FILL_AFTER_EVICTION = 0.9  # so that one scan of the folder makes room for many writes
_LOCK_RETRY_SECONDS = 0.001
_MOST_LEFT_FREE = 1 << 30  # of the file system, or a twentieth of a small one


class DiskTier:
    """Reads and writes one rank's files. Any thread may use it."""

    def __init__(
        self, folder: Path, budget: int, namespace: bytes, lock_timeout: float = 15
    ) -> None:
        """`namespace` stands for the weights and the layout. Raises OSError for a bad folder."""
        self._lock_timeout, self._locked_out = lock_timeout, False
        self._folder, self.budget, self._namespace = folder / "pages", budget, namespace
        self._prefix = f"{self._folder}/"
        with self._reserved(0):
            (probe := self._folder / "partial").touch(0o600)
            probe.unlink()

    def __contains__(self, key: Key) -> bool:
        return os.access(self._locate(key)[1], os.F_OK)

    def read(self, key: Key, into: memoryview) -> bool:
        """Fill a buffer with a page. Returns False if its file is missing or bad."""
        name, path = self._locate(key)
        try:
            with open(path, "rb") as file:  # noqa: PTH123
                header = file.read(_HEADER.size)
                if file.readinto(into) == len(into) and header == _header(name, into):
                    return True
            problem = "it is damaged, or of another version"
        except FileNotFoundError:
            return False
        except OSError as error:
            problem = error.strerror or str(error)
        log.warning("Not using %s: %s. Its tokens are recomputed.", path, problem)
        with suppress(OSError):
            Path(path).unlink()
        return False

    def write(self, pages: Sequence[tuple[Key, memoryview]]) -> None:
        """Add the pages that are not there yet, as far as the budget goes. Raises OSError.

        Nothing is synced: a file that a power cut leaves incomplete fails its checksum.
        """
        files, size = [], 0
        for key, data in pages:
            more = _rounded(_HEADER.size + len(data))
            if key not in self and size + more <= self.budget:
                name, path = self._locate(key)
                files.append((Path(path), _header(name, data), data))
                size += more
        with self._reserved(size):
            partial = self._folder / "partial"
            for target, header, data in files:
                with open(partial, "wb", opener=_open_privately) as file:
                    file.write(header)
                    file.write(data)
                target.parent.mkdir(0o700, exist_ok=True)
                partial.replace(target)

    def touch(self, pages: Sequence[tuple[Key, int]]) -> list[bool]:
        """Mark pages as just used, and return which exist. Each comes with its position in a
        prompt: later ones are made older, since they are of no use without the earlier."""
        now, found = time.time_ns(), []
        for key, position in pages:
            try:
                os.utime(self._locate(key)[1], ns=(now, now - 1000 * position))
                found.append(True)
            except OSError:
                found.append(False)
        return found

    def _locate(self, key: Key) -> tuple[bytes, str]:
        """A page's name, and its path as a string, which is several times as fast as a Path."""
        name = hashlib.sha256(self._namespace + key[0].to_bytes(2) + key[1]).digest()
        text = name.hex()
        return name, f"{self._prefix}{text[:2]}/{text}.kv"

    @contextmanager
    def _reserved(self, size: int) -> Iterator[None]:
        """Lock the folder against other writers, with room in it for `size` more bytes.

        The locked file counts the bytes in use. It is raised before they are written, so a crash
        can only leave it too high, which the next scan corrects.
        """
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = _open_privately(self._folder / "usage", os.O_RDWR | os.O_CREAT)
        try:
            self._lock(descriptor)
            count = os.pread(descriptor, 20, 0)
            used = int(count) if len(count) == 20 and count.isdigit() else None
            if used is None or used + size > self._limit(used):
                used = self._evict(size)
            fits = not size or used + size <= self._limit(used)
            os.pwrite(descriptor, b"%020d" % (used + size * fits), 0)
            if not fits:
                raise OSError(errno.ENOSPC, "Other files have nearly filled its disk")
            yield
        finally:
            os.close(descriptor)

    def _lock(self, descriptor: int) -> None:
        """Wait for the other writers, or raise TimeoutError. A suspended server may hold the lock
        for good, so after one timeout the writes that are queued fail at once."""
        deadline = time.monotonic() + (0 if self._locked_out else self._lock_timeout)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._locked_out = False
                return
            if time.monotonic() >= deadline:
                self._locked_out = True
                reason = f"Another process has kept it locked for {self._lock_timeout:g} s"
                raise TimeoutError(errno.ETIMEDOUT, reason)
            time.sleep(_LOCK_RETRY_SECONDS)

    def _limit(self, used: int) -> int:
        """The budget, or less if the folder would then fill its file system."""
        total, _, free = shutil.disk_usage(self._folder)
        return min(self.budget, used + free - min(_MOST_LEFT_FREE, total // 20))

    def _evict(self, wanted: int) -> int:
        """Delete the least recently used files if `wanted` bytes do not fit. Returns the usage."""
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        if used + wanted > (limit := self._limit(used)):
            for _, size, path in files:
                if used + wanted <= _FILL_AFTER_EVICTION * limit:
                    break
                Path(path).unlink(missing_ok=True)
                used -= size
        return used

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """The time, size and path of every page. No other file is counted, or ever deleted."""
        for subfolder in self._folder.iterdir():
            if _SUBFOLDER.fullmatch(subfolder.name) and subfolder.is_dir():
                with os.scandir(subfolder) as entries:
                    for entry in entries:
                        if _FILE.fullmatch(entry.name):
                            with suppress(FileNotFoundError):  # a reader found it bad
                                stat = entry.stat()
                                yield stat.st_mtime_ns, _rounded(stat.st_size), entry.path


def _header(name: bytes, data: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, name, len(data), zlib.crc32(data))


def _rounded(size: int) -> int:
    return size + -size % _BLOCK


def _open_privately(path: str | Path, flags: int) -> int:
    """A page gives away its prompt, so only its owner may read it."""
    return os.open(path, flags, 0o600)
