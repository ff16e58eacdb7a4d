"""Starts the KV connectors that the settings turn on, on one rank."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from core.connectors import CachePages, RankContext, WorkerConnector
from core.engine.connector_link import ConnectorJob, ConnectorLink, JobReply
from core.engine.fingerprints import layout_fingerprint, model_fingerprint
from core.engine.meta_model import MetaModel
from core.engine.rendezvous import Rendezvous
from core.engine.weight_files import stamp_weights
from core.ipc.channels import Channel
from core.layers.caching import cache_group
from core.platforms import Stream
from core.plugins import Registry
from core.scheduler.cache_manager import KVCacheManager
from core.step.cache_group import CacheGroup

_REPLIES = "connector replies"


class RankConnectors:
    """One rank's `WorkerConnector`s, of which there are usually none."""

    def __init__(
        self,
        model: MetaModel,
        kernels: Mapping[str, str],
        registry: Registry,
        rendezvous: Rendezvous,
    ) -> None:
        """Build the connectors, which may refuse to start. No weights need be loaded yet."""
        self._model, self._rendezvous = model, rendezvous
        self._connectors: list[WorkerConnector] = []
        self._descriptions: list[list[bytes]] = []
        settings = model.platform.settings
        if not (entries := [e for e in registry.connectors.values() if e.enabled(settings)]):
            return
        self._weights = stamp_weights(model.source, [])
        context = RankContext(
            settings,
            model.platform,
            model.planned.context.groups,
            gather=lambda key, value: rendezvous.gather(f"connector: {key}", value),
            model_fingerprint=cache(partial(model_fingerprint, model, rendezvous)),
            layout_fingerprint=layout_fingerprint(model, kernels, registry),
        )
        self._connectors = [registry.load(each.load, settings)(context) for each in entries]

    def attach(self, groups: Sequence[CacheGroup], stream: Stream) -> None:
        """Give the connectors the cache, once it is allocated."""
        if not self._connectors:
            return
        # Files that changed after they were hashed would put pages under another model's name.
        stamp_weights(self._model.source, self._weights)
        layers = {
            name: (groups.index(cache_group(layer)), layer)
            for name, layer in self._model.caching_layers().items()
            if layer.page_bytes  # or else it reads another layer's cache
        }
        pages = CachePages(layers, len(groups), self._model.platform, stream)
        for number, connector in enumerate(self._connectors):
            own = connector.attach(pages)
            alone = self._rendezvous.layout.dp_ranks > 1  # each DP rank leads only itself
            ranks = [own] if alone else self._rendezvous.gather(f"connector {number}", own)
            self._descriptions.append(ranks)

    def lead(
        self, cache: KVCacheManager, followers: Sequence[Channel[Any]]
    ) -> ConnectorLink | None:
        """On a leader: make the scheduler's halves, and link them to the ranks."""
        if not self._connectors:
            return None
        replies = self._rendezvous.accept_followers(JobReply, _REPLIES)
        return ConnectorLink(self._connectors, self._descriptions, cache, followers, replies)

    def follow(self) -> Callable[[ConnectorJob], None]:
        """On a follower: connect to the leader, and return the function that runs its jobs."""
        if not self._connectors:
            return lambda _: None
        leader = self._rendezvous.connect_to_leader(JobReply, _REPLIES)
        return lambda job: job.run(self._connectors, leader.send)
