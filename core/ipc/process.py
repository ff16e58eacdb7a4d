"""Child processes that cannot outlive their parent."""

import contextlib
import ctypes
import faulthandler
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from core.ipc.channels import Channel

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
# Some Pythons, such as conda-forge's, lack these calls. Their numbers are the same on every CPU.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434
_REAPER = f"""
import ctypes, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.read()
for fd in sys.argv[1:]:
    ctypes.CDLL(None).syscall({_SYS_PIDFD_SEND_SIGNAL}, int(fd), {signal.SIGKILL:d}, None, 0)
"""


def spawn(
    module: str, connection: socket.socket, environment: Mapping[str, str] = {}
) -> subprocess.Popen[bytes]:
    """Start `python -m module`, which takes over the connection with `connect_to_parent`.

    The kernel kills it when the calling *thread* ends, so call this from one that lasts.
    """
    path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with connection:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(connection.fileno())],
            pass_fds=[connection.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # whatever a library prints belongs in the log, not among a command's results
            env={**os.environ, **path, **environment},
            process_group=0,  # Ctrl-C is the parent's to handle
        )


class Child(Generic[T]):
    """A child process, with a channel to it over a socket pair."""

    def __init__(self, module: str, inbound: Any) -> None:
        ours, theirs = socket.socketpair()
        self.channel: Channel[T] = Channel(ours, inbound)
        try:
            self._process = spawn(module, theirs)
        except OSError:
            ours.close()
            raise

    def kill(self) -> None:
        """Kill it and whatever it has started, such as a compiler."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self.channel.close()

    def exit_status(self) -> int:
        """Wait for a child whose channel has closed. The status is negative for a signal."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self.kill()
        return self._process.wait(timeout=120)  # a device's memory takes a while to free


def descendants(pid: int) -> set[int]:
    found: set[int] = set()
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found |= {child, *descendants(child)}
    return found


def kill_on_exit(pids: Iterable[int]) -> Callable[[], object]:
    """For processes that a library started: kill them when this one ends, however it does, or when
    the function returned is called. They are held by descriptor, so no reused pid is hit."""
    opened = (ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0) for pid in pids)
    held = [descriptor for descriptor in opened if descriptor >= 0]  # the others have ended
    command = [sys.executable, "-I", "-c", _REAPER, *map(str, held)]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=held, process_group=0)
    for descriptor in held:
        os.close(descriptor)
    return reaper.communicate


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
    names = {each.value: each.name for each in signal.Signals}  # most real-time signals have none
    return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"


def connect_to_parent(inbound: Any) -> Channel[Any]:
    """The child's side of `spawn`. Call it before any slow import."""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we log from outside the foreground group
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    return bind_to(socket.socket(fileno=descriptor), inbound, status=0)


def bind_to(connection: socket.socket, inbound: Any, status: int) -> Channel[Any]:
    """From now on this process exits when the other end closes, and dies when its parent does.

    It ignores the signals that stop a server. systemd sends them to every process, and the front
    end needs its ranks in order to drain.
    """
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, signal.SIG_IGN)
    faulthandler.enable()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    watched = os.dup(connection.fileno())
    threading.Thread(target=_exit_on_hangup, args=(watched, status), daemon=True).start()
    return Channel(connection, inbound)


def _exit_on_hangup(descriptor: int, status: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
    poller.poll()
    os._exit(status)
