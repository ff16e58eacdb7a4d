"""The decoder's side: it claims a request's lease, has the ranks read the pages, and gives it back.

A failure at any point only leaves the request with a shorter prefix hit, so it computes the rest.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from enum import Enum, auto
from functools import partial

import msgspec
from msgspec import Struct

from core.connectors import ConnectorRequest, Load, SchedulerContext
from core.connectors.nixl import side_channel
from core.connectors.nixl.agent import TransferError
from core.connectors.nixl.side_channel import (
    Claim,
    Connection,
    Offer,
    Refusal,
    Release,
    Released,
    Renew,
)
from core.errors import printable
from core.messages import KVLease
from core.scheduler.connector import HasPage
from core.settings import EngineSettings

log = logging.getLogger(__name__)

_MAX_OFFER_BYTES = 64 << 20
_RENEWALS_PER_DURATION = 4
_OTHER_PROMPT = (
    "its pages are of other tokens, or of another image, LoRA adapter, cache_salt or version of "
    "the weights. Give both the same tokenizer, chat template and adapters"
)


def patience(settings: EngineSettings) -> float:
    """The seconds for which a decoder waits on a silent prefiller."""
    config = settings.kv_transfer_config
    assert config
    return min(10, config.kv_connector_extra_config.kv_lease_duration, settings.step_timeout / 4)


class ReadJob(Struct):
    """Tells each rank to read its share of some pages."""

    ranks: list[bytes]
    """As in the `Offer`."""
    pages: list[tuple[int, int, int]]
    """Each page's cache group, its number on the prefiller, and its number here."""


class ReadResult(Struct):
    """One rank's reply to a `ReadJob`."""

    nbytes: int = 0
    failure: str | None = None


class _Stage(Enum):
    """How far a claim has got."""

    CLAIMING = auto()
    OFFERED = auto()
    READING = auto()
    RELEASING = auto()
    ENDED = auto()


class _Claim:
    """A decoder's hold on one lease, which the choices of a prompt share."""

    def __init__(self, lease: KVLease) -> None:
        self.lease, self.stage = lease, _Stage.CLAIMING
        self.requests: set[ConnectorRequest] = set()
        self.ranks: list[bytes] = []
        self.pages: dict[tuple[int, bytes], int] = {}
        """The prefiller's pages, by group and hash."""
        self.load: Load | None = None
        """The load that waits for the prefiller to confirm that it held the pages to the end."""
        self.failure: str | None = None
        self.unneeded = asyncio.Event()


class ClaimTable:
    """Tracks the claims of the requests that wait for pages. All its state belongs to the engine's
    thread, to which the side channel's thread posts what happens."""

    def __init__(
        self,
        context: SchedulerContext,
        settings: EngineSettings,
        loop: asyncio.AbstractEventLoop,
        fingerprint: bytes,
    ) -> None:
        config = settings.kv_transfer_config
        assert config
        self._context, self._loop, self._fingerprint = context, loop, fingerprint
        self._peers, self._patience = config.peers, patience(settings)
        self._by_lease: dict[tuple[str, int, str], _Claim] = {}
        self._by_request: dict[ConnectorRequest, _Claim] = {}
        self._posted: list[Callable[[], None]] = []
        self._counts = {"transfer_failures_total": 0, "transfer_received_bytes_total": 0}

    def add(self, request: ConnectorRequest, lease: KVLease) -> None:
        if not (claim := self._by_lease.get(key := (lease.host, lease.port, lease.id))):
            claim = self._by_lease[key] = _Claim(lease)
            asyncio.run_coroutine_threadsafe(self._converse(claim), self._loop)
        claim.requests.add(request)
        self._by_request[request] = claim
        if request.request.sampling.prompt_logprobs is not None:  # it computes every token anyway
            self.remove(request)

    def remove(self, request: ConnectorRequest) -> None:
        if claim := self._by_request.pop(request, None):
            claim.requests.discard(request)
            if not claim.requests and claim.stage in (_Stage.CLAIMING, _Stage.OFFERED):
                self._release(claim)

    def ready(self, request: ConnectorRequest) -> bool:
        """A prompt's other choices wait for the one that loads it. Each wait ends by `patience`."""
        claim = self._by_request.get(request)
        return not claim or not (claim.stage in (_Stage.CLAIMING, _Stage.READING) or claim.load)

    def match(self, request: ConnectorRequest) -> HasPage | None:
        claim, cache = self._by_request.get(request), self._context.cache
        if not claim or claim.stage is not _Stage.OFFERED:
            return None
        if not {digest for _, digest in claim.pages}.issubset(request.hashes):
            self._fail(claim, _OTHER_PROMPT)
        if claim.failure or all(cache.find(*each) for each in claim.pages):
            self._release(claim)
            return None
        return lambda group, digest: (group, digest) in claim.pages

    def load(self, load: Load) -> None:
        claim = self._by_request[load.request]
        claim.stage = _Stage.READING
        pages = [(p.group, claim.pages[p.group, p.digest], p.page) for p in load.pages]
        job = msgspec.msgpack.encode(ReadJob(claim.ranks, pages))
        self._context.submit(job, partial(self._on_read, claim, load))

    def poll(self) -> None:
        while self._posted:
            self._posted.pop(0)()
        # A request runs without its lease if another connector had all its pages.
        for request in [r for r in self._by_request if r.length > len(r.request.prompt)]:
            self.remove(request)

    def stats(self) -> Mapping[str, int]:
        return self._counts

    def _on_offer(self, claim: _Claim, offer: Offer) -> None:
        if claim.stage is _Stage.CLAIMING:
            claim.stage, claim.ranks = _Stage.OFFERED, offer.ranks
            claim.pages = {(group, digest): page for group, digest, page in offer.pages}

    def _on_read(self, claim: _Claim, load: Load, replies: list[bytes]) -> None:
        results = [msgspec.msgpack.decode(each, type=ReadResult) for each in replies]
        self._counts["transfer_received_bytes_total"] += sum(each.nbytes for each in results)
        for result in results:
            self._fail(claim, result.failure)
        if claim.failure:
            load.finish([])
        else:
            claim.load = load
        self._release(claim)

    def _on_end(self, claim: _Claim, failure: str | None) -> None:
        """The connection has closed. With no failure, the prefiller confirmed the release."""
        if claim.load or claim.stage is not _Stage.RELEASING:
            self._fail(claim, failure)
        if claim.load:
            claim.load.finish([] if claim.failure else claim.load.pages)
        claim.stage, claim.load, claim.pages = _Stage.ENDED, None, {}
        del self._by_lease[claim.lease.host, claim.lease.port, claim.lease.id]

    def _release(self, claim: _Claim) -> None:
        if claim.stage is not _Stage.ENDED:
            claim.stage = _Stage.RELEASING
            self._loop.call_soon_threadsafe(claim.unneeded.set)

    def _fail(self, claim: _Claim, failure: str | None) -> None:
        if failure and not claim.failure:
            claim.failure = failure
            self._counts["transfer_failures_total"] += 1
            log.warning(
                "Computing a prompt here, as the prefiller at %s, port %d, cannot supply it: %s.",
                *(claim.lease.host, claim.lease.port, printable(failure[:500])),
            )

    # What follows runs on the side channel's thread.

    def _post(self, event: Callable[[], None]) -> None:
        self._posted.append(event)
        self._context.wake()

    async def _converse(self, claim: _Claim) -> None:
        failure: str | None = "the side channel failed"
        try:
            with closing(await self._connect(claim.lease)) as connection:
                await self._hold(claim, connection)
            failure = None
        except TransferError as error:
            failure = str(error)
        except TimeoutError:
            failure = f"it did not answer within {self._patience:g} s"
        except EOFError:
            failure = "it has stopped, or has ended the lease"
        except OSError as error:
            failure = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        except side_channel.FAILURES:
            failure = "what answers there is no side channel of Core"
        finally:
            self._post(partial(self._on_end, claim, failure))

    async def _connect(self, lease: KVLease) -> Connection:
        """This is the one place where an address from a request is used."""
        if not any(peer.matches(lease.host, lease.port) for peer in self._peers):
            raise TransferError("it is not among the allowed_peers of --kv-transfer-config")
        async with asyncio.timeout(self._patience):
            streams = await asyncio.open_connection(lease.host, lease.port)
        return Connection(*streams, _MAX_OFFER_BYTES)

    async def _hold(self, claim: _Claim, connection: Connection) -> None:
        connection.send(Claim(side_channel.VERSION, claim.lease.id))
        offer = await connection.receive(Offer | Refusal, self._patience)
        if isinstance(offer, Refusal):
            raise TransferError(offer.reason)
        if offer.fingerprint != self._fingerprint:
            connection.send(Release())
            raise TransferError(
                "the two servers differ in their weights, or in --dtype, --kv-cache-dtype, "
                "--quantization, --block-size or --speculative-config"
            )
        self._post(partial(self._on_offer, claim, offer))
        # The prefiller says nothing until the release, so this also notices at once if it stops.
        confirmed = asyncio.create_task(connection.receive(Released, None))
        unneeded = asyncio.create_task(claim.unneeded.wait())
        interval, first = offer.seconds / _RENEWALS_PER_DURATION, asyncio.FIRST_COMPLETED
        try:
            while not (confirmed.done() or unneeded.done()):
                connection.send(Renew())
                await asyncio.wait([confirmed, unneeded], timeout=interval, return_when=first)
            if confirmed.done():
                confirmed.result()
                raise TransferError("it ended the lease early")
            connection.send(Release())
            await asyncio.wait_for(confirmed, self._patience)
        finally:
            confirmed.cancel()
            unneeded.cancel()
