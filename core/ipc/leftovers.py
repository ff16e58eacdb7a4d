"""Removes this process's temporary folders even if it is killed."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache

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


def remove_after_exit(folder: str | os.PathLike[str]) -> None:
    """Have a child process remove a folder from `tempfile`, if it outlasts this process.

    The caller should still remove it itself, since the child does not survive its container.
    """
    with suppress(OSError):  # serving goes on if the child was killed, or cannot be started
        names = _remover().stdin
        assert names
        names.write(os.fsencode(folder) + b"\0")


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
