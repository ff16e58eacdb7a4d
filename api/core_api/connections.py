"""Accepts connections within the limit on open files, and closes those that stay silent."""

import asyncio
import logging
import resource
import select
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from core.errors import StartupError

log = logging.getLogger("core.api")

KEEP_ALIVE_SECONDS = 75  # longer than clients' and load balancers' keep-alive, so they close first
SPARE_CONNECTIONS = 32
"""These are kept for probes, and for refusing the requests that there is no room for."""
_MAX_HEAD_BYTES = 64 << 10
_CROWDED_IDLE_SECONDS = 2
_RESERVED_FILES = 64  # for restarts and grammar checks


def max_connections() -> int:
    """How many connections fit beside the files that are open now, with room to restart ranks."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserved = 2 * len(list(Path("/proc/self/fd").iterdir())) + _RESERVED_FILES
    if limit < (needed := reserved + 2 * SPARE_CONNECTIONS):
        raise StartupError(f"`ulimit -n` is {limit}, and the server needs {needed}. Raise it.")
    return limit - reserved


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP connection, with a limit on headers and a record of when it fell idle."""

    on_close: Callable[["Connection"], None]
    descriptor: int
    idle_since = 0.0
    _head_bytes: int | None = None  # None unless a request's headers are arriving

    @property
    def is_idle(self) -> bool:
        """Whether no request is being handled. One may have been begun, and not finished."""
        return self.cycle is None or self.cycle.response_complete

    @property
    def has_unread_data(self) -> bool:
        """Whether bytes wait in the kernel, as they may after a long turn of the event loop."""
        poll = select.poll()
        poll.register(self.descriptor, select.POLLIN)
        return bool(poll.poll(0))

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_close(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self.idle_since = time.monotonic()
        super().on_response_complete()


class Acceptor:
    """Accepts up to `limit` connections. Further ones wait in the kernel's backlog.

    The event loop's own server accepts until it runs out of descriptors, and then drops
    connections without an answer.
    """

    def __init__(
        self,
        new_connection: Callable[[], Connection],
        tls: ssl.SSLContext | None,
        limit: int,
        read_timeout: float,
    ) -> None:
        self._new_connection, self._tls = new_connection, tls
        self._limit, self._read_timeout = limit, read_timeout
        self._open: set[Connection] = set()
        self._handshakes: dict[Connection, asyncio.Task[None]] = {}
        self._closed_one = asyncio.Event()

    async def accept(self, listener: socket.socket) -> NoReturn:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            while len(self._open) >= self._limit:
                self._closed_one.clear()
                await self._closed_one.wait()
            try:
                accepted = [(await loop.sock_accept(listener))[0]]
            except OSError as error:
                log.warning("Cannot accept a connection: %s.", error.strerror)
                await asyncio.sleep(0.5)
                continue
            with suppress(OSError):  # take all that wait, since a turn of a busy loop is long
                while len(self._open) + len(accepted) < self._limit:
                    accepted.append(listener.accept()[0])
            for each in accepted:
                connection = self._new_connection()
                connection.on_close, connection.idle_since = self._forget, time.monotonic()
                connection.descriptor = each.fileno()
                self._open.add(connection)
                self._handshakes[connection] = loop.create_task(self._connect(each, connection))

    async def close_idle(self) -> NoReturn:
        """Close connections that send no whole request in time, or sooner when room is short."""
        while True:
            await asyncio.sleep(0.5)
            now, crowded = time.monotonic(), len(self._open) > self._limit - SPARE_CONNECTIONS // 2
            for connection in [each for each in self._open if each.is_idle]:
                allowed = self._read_timeout + (KEEP_ALIVE_SECONDS if connection.cycle else 0)
                if now - connection.idle_since <= (_CROWDED_IDLE_SECONDS if crowded else allowed):
                    continue
                if now - connection.idle_since <= allowed and connection.has_unread_data:
                    continue
                if handshake := self._handshakes.get(connection):
                    handshake.cancel()
                elif (
                    connection.transport.is_closing()
                    and not connection.transport.get_write_buffer_size()
                ):
                    connection.transport.abort()  # the peer does not answer TLS's goodbye
                else:
                    connection.transport.close()

    async def _connect(self, accepted: socket.socket, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
        except (OSError, asyncio.CancelledError):
            accepted.close()
            self._forget(connection)
        finally:
            del self._handshakes[connection]

    def _forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._closed_one.set()
