"""Releases and restores the memory of one rank's weights and cache."""

import logging
import tempfile
from collections.abc import Collection, Sequence
from typing import IO

import torch
from torch import Tensor

from core.engine.rollouts.model_tensors import all_weights
from core.errors import CoreError, StartupError, summarize
from core.ipc import heartbeat
from core.loading.model import PlannedModel
from core.log import size
from core.platforms import Platform, ReleasableMemory, host_memory
from core.platforms.resources import release_freed_memory

log = logging.getLogger(__name__)


def check_can_sleep(platform: Platform) -> None:
    if not platform.releasable([]):
        raise StartupError(
            f"The {platform.name} platform cannot release memory. Drop --enable-sleep-mode: "
            "weights can be updated without it."
        )


def _bytes(tensor: Tensor) -> Tensor:
    """View the whole storage of a tensor."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _Backup:
    """A copy of the weights. It is in host memory, or in a file if they are there themselves."""

    def __init__(self, tensors: Sequence[Tensor], platform: Platform) -> None:
        self._tensors = [_bytes(each) for each in tensors]
        self._file: IO[bytes] | None = None
        self._copies: list[Tensor] = []
        needed, folder = sum(map(len, self._tensors)), platform.settings.cache_dir
        try:
            if platform.device.type == "cpu":
                folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            elif needed > (free := host_memory()[1] // platform.place.count):
                raise MemoryError(f"the host has {size(free)} for each rank")
            for tensor in self._tensors:
                if self._file:
                    self._file.write(tensor.numpy().data)
                    self._file.flush()
                else:
                    self._copies.append(tensor.cpu())
                heartbeat.tick()
        except (OSError, MemoryError) as error:
            raise CoreError(
                f"Cannot keep {size(needed)} of weights for sleep level 1 ({summarize(error)}). "
                "Make room, or use level 2, which discards them."
            ) from None

    def restore(self) -> None:
        if self._file:
            self._file.seek(0)
        for index, tensor in enumerate(self._tensors):
            if self._file:
                self._file.readinto(tensor.numpy().data)  # type: ignore[attr-defined]
            else:
                tensor.copy_(self._copies[index])
            heartbeat.tick()

    def close(self) -> None:
        if self._file:
            self._file.close()


class Sleeper:
    """Owns a rank's releasable memory, under vLLM's two tags.

    "weights" is the model's matrices, and "kv_cache" the pages of every cache group. The rest
    stays where it is: norms, rotary tables, adapters, a vision tower and a drafter's own weights.
    """

    def __init__(self, planned: PlannedModel, platform: Platform) -> None:
        """Take the loaded weights. This may move them, so nothing may have been captured yet."""
        self._planned, self._platform = planned, platform
        self._memory: dict[str, tuple[ReleasableMemory, int]] = {}
        self._released: set[str] = set()
        self._backup: _Backup | None = None
        self._weights = all_weights(planned.model)
        self._adopt("weights", self._weights)

    def adopt_cache(self) -> None:
        """Take the cache, once it is allocated and before any step is captured."""
        layers = self._planned.caching_layers().values()
        tensors = {id(each): each for layer in layers for each in layer.cache.tensors.values()}
        self._adopt("kv_cache", list(tensors.values()))

    def release(self, tags: Collection[str], discard: bool) -> None:
        """Release the memory with these tags, and keep the weights' values unless `discard`."""
        if discard:
            self._drop_backup()
        for tag in sorted(set(tags) - self._released):
            if tag == "weights" and not discard:
                self._backup = _Backup(self._weights, self._platform)
            memory, nbytes = self._memory[tag]
            memory.release()
            self._released.add(tag)
            log.info("Asleep: released %s of %s", size(nbytes), tag)
        release_freed_memory()

    def restore(self, tags: Collection[str]) -> None:
        for tag in sorted(self._released & set(tags), reverse=True):
            self._memory[tag][0].restore()
            if tag == "weights" and self._backup:
                self._backup.restore()
                self._drop_backup()
            self._released.remove(tag)

    def _adopt(self, tag: str, tensors: list[Tensor]) -> None:
        memory = self._platform.releasable(tensors)
        assert memory
        self._memory[tag] = memory, sum(each.nbytes for each in tensors)

    def _drop_backup(self) -> None:
        if self._backup:
            self._backup.close()
        self._backup = None
