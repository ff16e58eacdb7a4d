"""The NCCL or RCCL process groups of one rank."""

from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from core.parallel import Group


class ProcessGroups:
    """Creates a rank's NCCL backends, and keeps them so that a graph capture can wait for them.

    Each backend has a watchdog thread that polls the events of its eager collectives, for a while
    after they finish. Before ROCm 7.2.1, such a poll invalidates a capture on any other thread,
    whatever its capture mode, and the watchdog then aborts the process.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._groups: list[Any] = []

    def connect(self, store: Any, group: Group, timeout: float) -> Any:
        """ROCm's torch builds the same class on RCCL."""
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        backend = distributed.ProcessGroupNCCL(store, group.rank, group.size, options)
        # torch offers the wait for a watchdog on a ProcessGroup, but not on its backend.
        wrapper = distributed.ProcessGroup(store, group.rank, group.size)
        kind = distributed.ProcessGroup.BackendType.NCCL
        wrapper._set_default_backend(kind)
        wrapper._register_backend(self._device, kind, backend)
        self._groups.append(wrapper)
        return backend

    def drain(self) -> None:
        """Wait until every collective has finished, and its watchdog has seen that."""
        for group in self._groups:
            group._wait_for_pending_works()
