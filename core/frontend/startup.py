"""Starts an engine in other processes, for `LLM` and `AsyncLLM`."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from core.errors import StartupError
from core.frontend.assets import Assets
from core.frontend.supervision.replica_pool import ReplicaPool
from core.parallel.shared_experts import shared_instead
from core.plugins import PlatformEntry, Registry
from core.plugins.choice import platform_of_ranks
from core.settings import EngineSettings


class _Client(Protocol):
    """The part of an engine client that a start needs."""

    pool: ReplicaPool


C = TypeVar("C", bound=_Client)


def start_ranks(
    make_client: Callable[[EngineSettings, Registry, PlatformEntry], C],
    settings: EngineSettings,
    registry: Registry,
) -> tuple[C, Assets, int]:
    """Return the client of a ready engine, the model's assets, and the longest request's length."""
    platform = platform_of_ranks(registry, settings)  # fails before any download
    client = make_client(settings, registry, platform)  # the ranks import torch meanwhile
    try:
        assets = Assets.load(settings, registry)
        max_model_len = client.pool.start(assets.source)
        ready = client.pool.supervisors[0].started.result()
        assets.images.on_engine_start(max_model_len, ready.image_refusal)
        return client, assets, max_model_len
    except BaseException as error:
        client.pool.close()
        if isinstance(error, StartupError) and (shared := shared_instead(settings, str(error))):
            return start_ranks(make_client, shared, registry)
        raise
