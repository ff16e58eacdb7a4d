"""The ways to start ranks: mp, Ray and torchrun. Each gives a channel to every rank."""

from core.errors import StartupError
from core.frontend.supervision.launchers.base import Launcher, RankHandle
from core.frontend.supervision.launchers.local import LocalLauncher
from core.parallel.layout import ParallelLayout
from core.plugins import PlatformEntry
from core.settings import EngineSettings

__all__ = ["Launcher", "RankHandle", "open_launcher"]


def open_launcher(settings: EngineSettings, platform: PlatformEntry) -> Launcher:
    """Return the launcher that --distributed-executor-backend names."""
    world, backend = ParallelLayout.of(settings).world, settings.distributed_executor_backend
    uses_devices = bool(platform.count) and not settings.emulate
    if backend == "torchrun":
        from core.frontend.supervision.launchers.torchrun import TorchrunLauncher

        return TorchrunLauncher(world, settings.load_timeout)
    if backend == "ray":
        from core.frontend.supervision.launchers.ray import RayLauncher

        visibility = platform.visibility if uses_devices else ()
        return RayLauncher(world, visibility, settings.load_timeout, settings.platform == "auto")
    if platform.count and uses_devices and (count := platform.count()) < world:
        raise StartupError(
            f"-tp, -pp and -dp ask for {world} devices, and this host has {count}. Lower them, or "
            "span hosts with --distributed-executor-backend ray, or with torchrun."
        )
    return LocalLauncher(world)
