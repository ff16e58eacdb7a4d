"""The two halves of the NIXL connector, which join the rest of this package to the engine."""

import logging
from collections.abc import Callable, Mapping, Sequence

import msgspec

from core.connectors import (
    CachePages,
    ConnectorRequest,
    Load,
    RankContext,
    SchedulerConnector,
    SchedulerContext,
    WorkerConnector,
)
from core.connectors.nixl.agent import Agent
from core.connectors.nixl.claims import ClaimTable, ReadJob
from core.connectors.nixl.layout import RankLayout, TensorLayout
from core.connectors.nixl.leases import LeaseTable, listen
from core.connectors.nixl.reader import PageReader
from core.connectors.nixl.side_channel import EventLoopThread
from core.messages import EngineOutput
from core.scheduler.connector import HasPage

log = logging.getLogger(__name__)


class NixlScheduler(SchedulerConnector):
    """Passes the scheduler's calls to the prefiller's leases, or to the decoder's claims."""

    def __init__(self, leases: LeaseTable | None, claims: ClaimTable) -> None:
        self._leases, self._claims = leases, claims

    def added(self, request: ConnectorRequest) -> None:
        transfer = request.request.kv_transfer
        # A request that resumes after a crash or a pause has used its lease already.
        if transfer and transfer.source and not request.request.resume.output:
            self._claims.add(request, transfer.source)

    def ready(self, request: ConnectorRequest) -> bool:
        return self._claims.ready(request)

    def match(self, request: ConnectorRequest) -> HasPage | None:
        return self._claims.match(request)

    def load(self, load: Load) -> None:
        self._claims.load(load)

    def finished(self, request: ConnectorRequest, output: EngineOutput | None) -> None:
        self._claims.remove(request)
        transfer = request.request.kv_transfer
        if self._leases and transfer and transfer.hold and output:
            output.kv_lease = self._leases.grant(request)

    def poll(self) -> None:
        self._claims.poll()
        if self._leases:
            self._leases.poll()

    def stats(self) -> Mapping[str, int]:
        return {**self._claims.stats(), **(self._leases.stats() if self._leases else {})}


class NixlConnector(WorkerConnector):
    """Exposes a rank's cache to decoders, reads pages into it from prefillers, or does both."""

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        config = context.settings.kv_transfer_config
        assert config
        self._config, self._agent = config, Agent(config)
        listens = config.prefills and context.groups.leads
        self._listener = listen(config.kv_connector_extra_config) if listens else None
        self._fingerprint = context.model_fingerprint()
        self._reader: PageReader | None = None
        self._side_channel: EventLoopThread | None = None
        if config.decodes and not config.peers:
            log.warning(
                "--kv-transfer-config has no allowed_peers, so this server can prefill for others "
                "but will read from none."
            )
        if config.kv_load_failure_policy == "fail":
            log.warning(
                "kv_load_failure_policy is ignored: a failed transfer is always recomputed."
            )

    def attach(self, pages: CachePages) -> bytes:
        layouts, tensors = {}, []
        for name, (group, layer) in pages.layers.items():
            layout = layer.backend.layout or type(layer.backend).__qualname__
            for key, tensor in layer.cache.tensors.items():
                form = f"{layout} in {tensor.dtype}, scaled by {layer.cache.scales.get(key, 1)}"
                page = (tuple(tensor.shape[1:]), tensor.itemsize, layer.cache_shares)
                layouts[f"{name}.{key}"] = TensorLayout(group, form, *page, tensor.data_ptr())
                tensors.append(tensor)
        address = self._agent.expose(tensors if self._config.prefills else [])
        ranks = self.context.groups.tensor
        own = RankLayout(address, ranks.rank, ranks.size, layouts)
        self._reader = PageReader(self._agent, pages, own, self.context.settings)
        return msgspec.msgpack.encode(own)

    def scheduler_half(self, context: SchedulerContext, ranks: Sequence[bytes]) -> NixlScheduler:
        self._side_channel = EventLoopThread()
        common = (context, self.context.settings, self._side_channel.loop, self._fingerprint)
        leases = LeaseTable(*common, self._listener, ranks) if self._listener else None
        return NixlScheduler(leases, ClaimTable(*common))

    def run(self, job: bytes, reply: Callable[[bytes], None]) -> None:
        assert self._reader
        read = msgspec.msgpack.decode(job, type=ReadJob)
        self._reader.submit(read, lambda result: reply(msgspec.msgpack.encode(result)))

    def close(self) -> None:
        for part in (self._side_channel, self._reader, self._listener):
            if part:
                part.close()
