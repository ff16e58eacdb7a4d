"""Child processes, and the typed channel to each.

A channel is a socket pair that carries length-prefixed MessagePack: nothing listens, nothing is
pickled, and either end sees at once when the other is gone.
"""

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
import time
from collections import deque
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")
_PREFIX = 4
_PR_SET_PDEATHSIG = 1


class Channel(Generic[T]):
    """Sends any message and receives those of type `inbound`. Raises EOFError once closed."""

    def __init__(self, connection: socket.socket, inbound: Any) -> None:
        self._socket = connection
        self._decoder = msgspec.msgpack.Decoder(inbound)
        self._buffer = bytearray()
        self._messages: deque[T] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: object) -> None:
        payload = msgspec.msgpack.encode(message)
        try:
            self._socket.sendall(len(payload).to_bytes(_PREFIX) + payload)
        except OSError as error:
            raise EOFError from error

    def receive(self, timeout: float | None = None) -> T:
        """Wait for one message. Raises TimeoutError after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while not self._messages:
            left = None if deadline is None else max(0, deadline - time.monotonic()) * 1000
            if not poller.poll(left):
                raise TimeoutError
            self._read()
        return self._messages.popleft()

    def receive_ready(self) -> list[T]:
        """The messages that have arrived, without waiting."""
        if not self._messages:
            with contextlib.suppress(BlockingIOError):
                self._read()
        messages = list(self._messages)
        self._messages.clear()
        return messages

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except ConnectionError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _PREFIX + int.from_bytes(buffer[:_PREFIX])):
            self._messages.append(self._decoder.decode(buffer[_PREFIX:end]))
            del buffer[:end]


class Child(Generic[T]):
    """`python -m module`, which calls `connect_to_parent` and cannot outlive this process."""

    def __init__(self, module: str, inbound: Any) -> None:
        ours, theirs = socket.socketpair()
        # The kernel's parent-death signal follows the spawning thread, so only the main one asks.
        tied = threading.current_thread() is threading.main_thread()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(int(tied))],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # Ctrl-C is the parent's to handle
            )
        self.channel: Channel[T] = Channel(ours, inbound)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.channel.close()

    def exit_status(self) -> int:
        """Wait for a child whose channel has closed. Negative for a signal."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self._process.kill()
        return self._process.wait()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"


def connect_to_parent(inbound: Any) -> Channel[Any]:
    """The child's side of `Child`. Call it before any slow import."""
    descriptor, tied = map(int, sys.argv[1:3])
    faulthandler.enable()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # we log from outside the foreground group
    if tied and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_on_hangup, args=(descriptor,), daemon=True).start()
    os.set_inheritable(descriptor, False)
    return Channel(socket.socket(fileno=os.dup(descriptor)), inbound)


def _exit_on_hangup(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    os._exit(0)
