"""Core's command, run for real."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CORE = [sys.executable, "-m", "core"]


def run_core(*arguments, **options):
    command = [*CORE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **{"timeout": 300} | options)


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_gone(pid):
    try:
        return _stat(pid)[0] == "Z"
    except OSError:
        return True


def is_idle(pid):
    """Whether it uses no processor time over half a second."""
    before = _stat(pid)[11:13]
    time.sleep(0.5)
    return _stat(pid)[11:13] == before


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""

    @property
    def engine(self):
        return children(self.process.pid)[0]


@contextmanager
def serve(folder, *arguments, wait=True, command=CORE, **options):
    log = folder / "server.log"
    with log.open("w") as sink:
        process = subprocess.Popen(
            [*command, "serve", "--port", "0", *map(str, arguments)],
            stderr=sink,
            cwd=folder,
            **options,
        )
    server = Server(process, log)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"at (https?://\S+)/v1,", log.read_text())

    try:
        if wait:
            server.url = wait_for(address)[1]
        yield server
    finally:
        process.kill()
        process.wait()
