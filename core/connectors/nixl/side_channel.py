"""The conversation in which a decoder claims a lease, keeps it alive and gives it back.

No page travels here. A decoder opens a connection for each lease:

    decoder                      prefiller
    Claim(lease)          ->
                          <-     Offer: where the pages are, or Refusal
    Renew, now and then   ->     (as long as the request waits, and while NIXL reads)
    Release               ->
                          <-     Released, which proves that the pages were held until now

A lease also ends when its connection does, so a decoder that dies holds nothing.
"""

import asyncio
import threading
from typing import Any

import msgspec
from msgspec import Struct

VERSION = 1
_PREFIX = 4

FAILURES = (OSError, EOFError, msgspec.MsgspecError, UnicodeError)
"""What a connection raises if its peer has gone, is silent, or speaks another protocol."""


class Claim(Struct, tag=True):
    """A decoder's first message."""

    version: int
    lease: str


class Offer(Struct, tag=True):
    """What a lease holds."""

    fingerprint: bytes
    """Identifies the prefiller's weights, and the settings that decide its cache's values."""
    ranks: list[bytes]
    """Each prefill rank's `RankLayout`, encoded."""
    pages: list[tuple[int, bytes, int]]
    """Each page's cache group, the hash of the prefix that it ends, and its number."""
    seconds: float
    """How long the lease lasts without a renewal."""


class Refusal(Struct, tag=True):
    """Why a claim failed, as a phrase."""

    reason: str


class Renew(Struct, tag=True):
    """Starts the lease's duration again."""


class Release(Struct, tag=True):
    """Says that the decoder needs the pages no longer."""


class Released(Struct, tag=True):
    """Confirms that no page of the lease was reused before its release."""


class Connection:
    """Length-prefixed MessagePack. The peer is another server, so every read has two limits."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, max_bytes: int
    ) -> None:
        self._reader, self._writer, self._max_bytes = reader, writer, max_bytes

    def send(self, message: Struct) -> None:
        payload = msgspec.msgpack.encode(message)
        self._writer.write(len(payload).to_bytes(_PREFIX) + payload)

    async def receive(self, kind: Any, seconds: float | None) -> Any:
        async with asyncio.timeout(seconds):
            if (size := int.from_bytes(await self._reader.readexactly(_PREFIX))) > self._max_bytes:
                raise msgspec.DecodeError(f"a message of {size} bytes")
            return msgspec.msgpack.decode(await self._reader.readexactly(size), type=kind)

    def close(self) -> None:
        self._writer.close()


class EventLoopThread:
    """The thread on which a scheduler's side-channel connections run."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="core-side-channel", daemon=True)
        self._closing = asyncio.Event()
        self._thread.start()

    def close(self) -> None:
        """Cancel every task, which closes its connection."""
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._closing.wait())
