"""Removes this process's temporary folders even if it is killed."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from tempfile import TemporaryDirectory

# Its input ends when the last process that can write to it does, however that ends.
_REMOVER = """
import signal, sys
for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(each, signal.SIG_IGN)
folders = sys.stdin.buffer.read().split(b"\\0")[:-1]
import shutil
for folder in folders:
    shutil.rmtree(folder, ignore_errors=True)
"""


def temporary_folder(prefix: str) -> "TemporaryDirectory[str]":
    """Make a `TemporaryDirectory`. If it outlasts this process, a child process removes it."""
    folder = TemporaryDirectory(prefix=prefix)
    with suppress(OSError):  # serving goes on if the child was killed, or cannot be started
        names = _remover().stdin
        assert names
        names.write(os.fsencode(folder.name) + b"\0")
    return folder


@cache
def _remover() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _REMOVER],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,  # so that killing this process's group spares it
    )
