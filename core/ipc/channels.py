"""Typed channels between processes.

A channel carries length-prefixed MessagePack over a socket: nothing is pickled, and either end sees
at once when the other is gone.
"""

import contextlib
import hmac
import select
import socket
import threading
import time
from collections import deque
from typing import Any, Generic, Self, TypeVar

import msgspec
from msgspec import Struct

from core.parallel.layout import ALONE, Place

T = TypeVar("T")
_PREFIX = 4
_GREETING_BYTES = 256


def _framed(message: object) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return len(payload).to_bytes(_PREFIX) + payload


class Channel(Generic[T]):
    """One end of a connection. It sends any message, receives those of the type `inbound`, and
    raises EOFError once it is closed."""

    def __init__(self, connection: socket.socket, inbound: Any) -> None:
        self.socket = connection
        self.unsent = bytearray()
        self._decoder = msgspec.msgpack.Decoder(inbound)
        self._buffer = bytearray()
        self._messages: deque[T] = deque()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def set_deadline(self, seconds: float) -> None:
        """Over TCP, close the connection once sent data has gone unacknowledged for this long."""
        if self.socket.family != socket.AF_UNIX:
            milliseconds = int(min(seconds * 1000, 2**31 - 1))
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def send(self, message: object) -> None:
        """Send from any thread, waiting for room in the socket."""
        data = _framed(message)
        try:
            with self._sending:
                self.socket.sendall(data)
        except OSError as error:
            raise EOFError from error

    def post(self, message: object) -> None:
        """Send without waiting or failing. Call `flush` for as long as anything is `unsent`."""
        self.unsent += _framed(message)
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # a reader sees the close, and finds out why
            del self.unsent[: self.socket.send(self.unsent, socket.MSG_DONTWAIT)]

    def receive(self, timeout: float | None = None) -> T:
        """Wait for one message. Raises TimeoutError after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        while not self._messages:
            left = None if deadline is None else max(0, deadline - time.monotonic()) * 1000
            if not poller.poll(left):
                raise TimeoutError
            self._read()
        return self._messages.popleft()

    def receive_ready(self) -> list[T]:
        """The messages that have arrived, without waiting."""
        if not self._messages:
            self._read()
        messages = list(self._messages)
        self._messages.clear()
        return messages

    def _read(self) -> None:
        try:
            data = self.socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _PREFIX + int.from_bytes(buffer[:_PREFIX])):
            self._messages.append(self._decoder.decode(buffer[_PREFIX:end]))
            del buffer[:end]


class Greeting(Struct, frozen=True):
    """What a rank sends first on a TCP connection, to say who it is."""

    secret: str
    rank: int
    place: Place


def dial(address: str, port: int, secret: str, rank: int, place: Place = ALONE) -> socket.socket:
    """Connect to a `Listener`."""
    connection = socket.create_connection((address, port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    greeting = msgspec.json.encode(Greeting(secret, rank, place))
    connection.sendall(greeting.ljust(_GREETING_BYTES))
    return connection


class Listener:
    """A TCP port that is open only while ranks connect. It drops connections without the secret."""

    def __init__(self, address: str, secret: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._socket = socket.create_server((address, 0), family=family, backlog=1024)
        self._secret = secret.encode()
        self.port: int = self._socket.getsockname()[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def accept(self, inbound: Any, timeout: float | None = None) -> tuple[Greeting, Channel[Any]]:
        """Raises TimeoutError if nobody connects for `timeout` seconds."""
        self._socket.settimeout(timeout)
        while True:
            connection, _ = self._socket.accept()
            with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
                connection.settimeout(5)
                data = b""
                while more := connection.recv(_GREETING_BYTES - len(data)):
                    if len(data := data + more) == _GREETING_BYTES:
                        break
                greeting = msgspec.json.decode(data, type=Greeting)
                if hmac.compare_digest(greeting.secret.encode(), self._secret):
                    connection.settimeout(None)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return greeting, Channel(connection, inbound)
            connection.close()
