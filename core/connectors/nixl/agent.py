"""The calls to NIXL, which reads another process's memory over RDMA, NVLink or TCP."""

import importlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from msgspec import Struct
from torch import Tensor

from core.errors import StartupError, summarize
from core.settings.transfer import KVTransferConfig

_PACKAGES = ("nixl", "nixl_rocm", "nixl_cu13", "nixl_cu12")
_HOST = -1
_IDLE_MICROSECONDS = 100_000


class TransferError(Exception):
    """Pages could not be read. The message says why, as a phrase."""


class AgentAddress(Struct, frozen=True):
    """What another agent needs in order to read this one's cache."""

    name: str
    metadata: bytes
    device: int
    """The index of the GPU that holds the cache, or -1 for host memory."""


class Agent:
    """One rank's NIXL agent. It may be called from several threads."""

    def __init__(self, config: KVTransferConfig) -> None:
        if not (package := next(filter(find_spec, _PACKAGES), None)):
            raise StartupError(
                "--kv-transfer-config needs NIXL, the `nixl` extra: pip install nixl-cu12, which "
                "also runs without a GPU, or the build that suits your torch."
            )
        if config.stays_on_loopback:  # or UCX listens on every interface
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        # NIXL's own wrapper has no option for the delay, and its progress thread then spins on a
        # whole core. With a delay, the thread sleeps until the network has an event.
        self._nixl = nixl = importlib.import_module(f"{package}._bindings")
        options = nixl.nixlAgentConfig()
        options.useProgThread, options.pthrDelay = True, _IDLE_MICROSECONDS
        options.useListenThread, options.syncMode = False, nixl.NIXL_THREAD_SYNC_STRICT
        self._name = uuid.uuid4().hex
        self._agent = nixl.nixlAgent(self._name, options)
        for backend in config.kv_connector_extra_config.backends:
            try:
                self._agent.createBackend(backend, {})
            except Exception as error:  # NIXL's errors have no base class of their own
                raise StartupError(
                    f"NIXL could not start its backend {backend!r} ({summarize(error)}). It has "
                    f"{', '.join(self._agent.getAvailPlugins())}. Check `backends` in "
                    "--kv-transfer-config, and any UCX_* variables."
                ) from None

    def expose(self, tensors: list[Tensor]) -> AgentAddress:
        """Let other agents read these tensors, which are all on one device."""
        try:
            self.register(tensors)
        except Exception as error:
            raise StartupError(
                f"NIXL could not register the KV cache ({summarize(error)}). Check that its build "
                "suits this device, and that `ulimit -l` is unlimited."
            ) from None
        self._exposed = tensors  # which must outlive the agent that serves them
        device = tensors[0].get_device() if tensors else _HOST
        return AgentAddress(self._name, self._agent.getLocalMD(), device)

    def register(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._agent.registerMem(self._region(tensor), [])

    def deregister(self, tensor: Tensor) -> None:
        self._agent.deregisterMem(self._region(tensor), [])

    def connect(self, peer: AgentAddress) -> None:
        self._agent.loadRemoteMD(peer.metadata)

    def disconnect(self, peer: AgentAddress) -> None:
        with suppress(self._nixl.nixlNotFoundError):  # NIXL forgets a peer that has gone
            self._agent.invalidateRemoteMD(peer.name)

    def read(self, peer: AgentAddress, runs: np.ndarray) -> Any:
        """Begin to read into host memory, and return a handle. Each run is an address of the
        peer's, one of ours, and a length."""

        def side(column: int, device: int) -> Any:
            rows = np.stack([runs[:, column], runs[:, 2], np.full(len(runs), max(device, 0))], 1)
            return self._nixl.nixlXferDList(self._memory(device), rows.astype(np.uint64))

        sides = (side(1, _HOST), side(0, peer.device))
        handle = self._agent.createXferReq(self._nixl.NIXL_READ, *sides, peer.name, b"", [])
        try:
            self._agent.postXferReq(handle, b"")
        except Exception:
            self._agent.releaseXferReq(handle)
            raise
        return handle

    def is_done(self, handle: Any) -> bool:
        """Raises if the read has failed."""
        return self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS

    def release_if_ended(self, handle: Any) -> bool:
        """Releasing a read would not stop it, so one that is under way is left alone."""
        with suppress(Exception):  # a read that failed has ended too
            if not self.is_done(handle):
                return False
        self._agent.releaseXferReq(handle)
        return True

    def _memory(self, device: int) -> Any:
        return self._nixl.DRAM_SEG if device == _HOST else self._nixl.VRAM_SEG

    def _region(self, tensor: Tensor) -> Any:
        device = tensor.get_device()
        region = (tensor.data_ptr(), tensor.nbytes, max(device, 0), "")
        return self._nixl.nixlRegDList(self._memory(device), [region])
