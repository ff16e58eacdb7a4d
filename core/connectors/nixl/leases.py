"""The prefiller's side: it holds a prompt's pages until a decoder has read them, or time is up."""

import asyncio
import errno
import logging
import secrets
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from core.connectors import ConnectorRequest, Page, SchedulerContext
from core.connectors.nixl import side_channel
from core.connectors.nixl.side_channel import (
    Claim,
    Connection,
    Offer,
    Refusal,
    Release,
    Released,
    Renew,
)
from core.errors import StartupError
from core.ipc import heartbeat
from core.messages import KVLease
from core.settings import EngineSettings
from core.settings.transfer import SIDE_CHANNEL_PORTS, NixlOptions

log = logging.getLogger(__name__)

MAX_RENEWED_DURATIONS = 20
"""However often it is renewed, a lease ends after so many durations. Two servers that each wait
for room, which their leases to the other take up, would otherwise wait for ever."""

_GREETING_SECONDS = 10
_MAX_MESSAGE_BYTES = 1024


def listen(options: NixlOptions) -> socket.socket:
    """Open the side channel, on the first free port from `side_channel_port` on."""
    host, first = options.side_channel_host, options.side_channel_port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first, min(first + SIDE_CHANNEL_PORTS, 65536)):
        try:
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            cause = error.strerror
            if error.errno != errno.EADDRINUSE:
                break
    raise StartupError(
        f"The side channel cannot listen on {host}, from port {first}: {cause}. Set "
        "side_channel_host and side_channel_port in --kv-transfer-config's "
        "kv_connector_extra_config."
    )


@dataclass(frozen=True)
class _Unclaimed:
    """A lease that no decoder has asked for yet."""

    pages: list[Page]
    expiry: asyncio.TimerHandle


class LeaseTable:
    """Grants leases and frees their pages on the engine's thread. In between, a lease belongs to
    the side channel's thread, which alone decides when it ends."""

    def __init__(
        self,
        context: SchedulerContext,
        settings: EngineSettings,
        loop: asyncio.AbstractEventLoop,
        fingerprint: bytes,
        listener: socket.socket,
        ranks: Sequence[bytes],
    ) -> None:
        config = settings.kv_transfer_config
        assert config
        self._context, self._loop = context, loop
        self._fingerprint, self._ranks = fingerprint, list(ranks)
        options = config.kv_connector_extra_config
        self._seconds = options.kv_lease_duration
        self._address = options.side_channel_host, listener.getsockname()[1]
        self._engine_id = config.engine_id or secrets.token_hex(8)
        self._tp_size = len(ranks) // settings.pipeline_parallel_size
        self._unclaimed: dict[str, _Unclaimed] = {}
        self._ended: deque[list[Page]] = deque()
        self._held = self._expired = 0
        self._server = asyncio.run_coroutine_threadsafe(self._accept(listener), loop)
        log.info("KV transfer: decoders reach this prefiller at %s, port %d", *self._address)

    def grant(self, request: ConnectorRequest) -> KVLease:
        """Hold the longest part of a finished request's prompt from which a decoder can resume."""
        cache = self._context.cache
        boundary = cache.resume_point(request, len(request.request.prompt) - 1)
        lease_id, by_group = "", [list[int]() for _ in cache.groups]
        if pages := cache.pages_at(request, boundary):
            cache.hold(pages)
            self._held += 1
            self._loop.call_soon_threadsafe(self._open, lease_id := secrets.token_hex(16), pages)
        for each in pages:
            by_group[each.group].append(each.page)
        tokens = boundary * cache.page_size
        return KVLease(*self._address, lease_id, self._engine_id, tokens, by_group, self._tp_size)

    def poll(self) -> None:
        while self._ended:
            self._context.cache.release(self._ended.popleft())
            self._held -= 1
        if self._held:  # requests may be waiting for these pages, and every lease has an end
            heartbeat.tick()

    def stats(self) -> Mapping[str, int]:
        return {"transfer_leases": self._held, "transfer_expired_leases_total": self._expired}

    # What follows runs on the side channel's thread.

    def _open(self, lease_id: str, pages: list[Page]) -> None:
        expiry = self._loop.call_later(self._seconds, self._expire, lease_id)
        self._unclaimed[lease_id] = _Unclaimed(pages, expiry)

    def _expire(self, lease_id: str) -> None:
        self._end(self._unclaimed.pop(lease_id).pages, "no decoder claimed it")

    def _end(self, pages: list[Page], fault: str | None) -> None:
        if fault:
            self._expired += 1
            log.warning("A lease on %d pages has ended, since %s.", len(pages), fault)
        self._ended.append(pages)
        self._context.wake()

    async def _accept(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._serve, sock=listener, backlog=1024)
        with closing(server):
            await asyncio.Event().wait()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer, _MAX_MESSAGE_BYTES)
        with closing(connection), suppress(*side_channel.FAILURES, asyncio.CancelledError):
            claim = await connection.receive(Claim, _GREETING_SECONDS)
            if claim.version != side_channel.VERSION:
                connection.send(Refusal("it runs a version of Core with another protocol"))
            elif lease := self._unclaimed.pop(claim.lease, None):
                lease.expiry.cancel()
                await self._hold(lease.pages, connection)
            else:
                connection.send(Refusal("the lease has expired, or was claimed before"))

    async def _hold(self, pages: list[Page], connection: Connection) -> None:
        fault: str | None = "its decoder went away or fell silent"
        last = time.monotonic() + MAX_RENEWED_DURATIONS * self._seconds
        try:
            listed = [(each.group, each.digest, each.page) for each in pages]
            connection.send(Offer(self._fingerprint, self._ranks, listed, self._seconds))
            while isinstance(await connection.receive(Renew | Release, self._seconds), Renew):
                if time.monotonic() > last:
                    fault = f"its decoder kept it for {MAX_RENEWED_DURATIONS} kv_lease_durations"
                    return
            connection.send(Released())
            fault = None
        finally:
            self._end(pages, fault)
