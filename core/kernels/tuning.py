"""Tunes the kernels that matter most, within a bounded time, at a model's first start.

Tuning runs in the trial process, before the trials, so what it chooses is tried like any kernel.
"""

import hashlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from core.ipc import heartbeat
from core.kernels.compatibility import unsupported_reason
from core.kernels.messages import SizeClass
from core.kernels.size_classes import size_classes
from core.kernels.trials import START_DEADLINE, TrialRunner
from core.ops import ExpertsSpec, LinearSpec, Site
from core.platforms import Platform
from core.plugins import Kernel, Registry

log = logging.getLogger(__name__)

_MOST_SITES = 6
_DECODE_TOKENS = (32, 4, 256)


def tune_kernels(sites: Sequence[Site], registry: Registry, platform: Platform) -> None:
    """Tune the heaviest sites that no earlier start has. The platform saves the result."""
    seconds = platform.settings.tuning_seconds
    seconds = platform.tuning_seconds if seconds is None else seconds
    if not seconds or not (heaviest := list(_heaviest(sites, registry, platform))[:_MOST_SITES]):
        return
    folder = platform.settings.cache_dir / "tiles" / "visited"
    markers = {site: _marker(folder, site, platform) for _, site in heaviest}
    if all(marker.exists() for marker in markers.values()):
        return
    trials = TrialRunner(platform)
    with heartbeat.excused(), trials.timing_lock(START_DEADLINE + seconds), closing(trials):
        new = [(kernel, site) for kernel, site in heaviest if not markers[site].exists()]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _tune(new, platform, trials, seconds)
            for _, site in new:
                markers[site].touch()
        except OSError as error:
            log.warning("Kernels are not tuned, since the result cannot be kept: %s", error)


def _marker(folder: Path, site: Site, platform: Platform) -> Path:
    return folder / hashlib.sha256(f"{platform.describe()} {site.name}".encode()).hexdigest()[:32]


def _heaviest(
    sites: Sequence[Site], registry: Registry, platform: Platform
) -> Iterator[tuple[Kernel, Site]]:
    """Yield the tunable kernels with their sites, by how much a decode reads there."""
    for site in sorted(filter(_bytes_read, sites), key=_bytes_read, reverse=True):
        forced = platform.settings.kernel.get(site.op.name)
        for kernel in registry.kernels:
            if (
                (kernel.op, kernel.provider) == (site.op.name, platform.tuned_provider)
                and forced in (None, kernel.provider)
                and not unsupported_reason(kernel, site.spec, platform)
            ):
                yield kernel, site


def _bytes_read(site: Site) -> float:
    spec = site.spec
    if isinstance(spec, LinearSpec):
        return spec.packing.nbytes(spec.outputs, spec.inputs)
    if isinstance(spec, ExpertsSpec):
        return spec.experts * spec.gate_up.nbytes(3 * spec.inner, spec.width)
    return math.inf if site.op.name in ("attention", "mla", "compressed_attention") else 0


def _tune(
    pairs: list[tuple[Kernel, Site]], platform: Platform, trials: TrialRunner, seconds: float
) -> None:
    """Each search gets an equal share of the time that is left."""
    searches = []
    for tokens in _DECODE_TOKENS:
        for kernel, site in pairs:
            sizes = size_classes(site.op, platform)
            size = SizeClass(min(tokens, sizes[-1].limit), True)
            repeated = site.op.stateful and tokens != _DECODE_TOKENS[0]  # all decodes share a tile
            if not repeated and (kernel, site, size) not in searches:
                searches.append((kernel, site, size))
    if searches:
        log.info("Tuning kernels for about %g s, once. --tuning-seconds 0 skips this.", seconds)
    deadline = time.monotonic() + seconds
    for done, (kernel, site, size) in enumerate(searches):
        if (left := deadline - time.monotonic()) <= 0:
            return
        if fault := trials.tune(kernel, site, size, left / (len(searches) - done)):
            log.warning("Tuning stopped at %s [%s]: %s", kernel.name, site.spec, fault)
            return
