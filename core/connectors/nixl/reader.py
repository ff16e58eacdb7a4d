"""Reads pages from prefill servers into one rank's cache, on threads of its own."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from core.connectors import CachePages
from core.connectors.nixl.agent import Agent, TransferError
from core.connectors.nixl.claims import ReadJob, ReadResult, patience
from core.connectors.nixl.layout import RankLayout, ReadPlan, plan_reads
from core.errors import summarize
from core.ipc import heartbeat
from core.settings import EngineSettings

_THREADS = 4
"""Each reads from one prefiller at a time, so one that stalls does not hold up the others."""
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0001, 0.002


@dataclass(frozen=True)
class _Task:
    """A job that waits for its turn."""

    job: ReadJob
    fence: Callable[[], object]
    reply: Callable[[ReadResult], None]


@dataclass
class _Peer:
    """One run of a prefill server. Only the thread that has its turn uses more than its `tasks`."""

    tasks: deque[_Task] = field(default_factory=deque)
    last_used: float = 0
    ranks: list[RankLayout] = field(default_factory=list)
    plans: dict[int, ReadPlan] = field(default_factory=dict)
    """By cache group."""
    connected: set[int] = field(default_factory=set)
    reads: list[Any] = field(default_factory=list)
    """The handles of the reads that have not ended."""
    stalled_buffer: Tensor | None = None
    """A read cannot be cancelled. So one that stalls keeps its buffer until it ends."""


class PageReader:
    """Runs the `ReadJob`s of one rank.

    Pages arrive in a buffer, and are copied from there to the cache. Bytes that arrive after a
    timeout can therefore never land in a page that has gone to another request.
    """

    def __init__(
        self, agent: Agent, pages: CachePages, layout: RankLayout, settings: EngineSettings
    ) -> None:
        config = settings.kv_transfer_config
        assert config
        self._agent, self._pages, self._layout = agent, pages, layout
        self._patience, self._ttl = patience(settings), config.kv_connector_extra_config.engine_ttl
        self._buffer_bytes = max(config.kv_buffer_size // _THREADS, *pages.page_bytes)
        self._buffers: list[Tensor] = []
        self._peers: dict[bytes, _Peer] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "core-nixl")

    def submit(self, job: ReadJob, reply: Callable[[ReadResult], None]) -> None:
        task, now = _Task(job, self._pages.fence(), reply), time.monotonic()
        with self._lock:
            for key, peer in list(self._peers.items()):
                if not peer.tasks and now - peer.last_used > self._ttl and self._settle(peer):
                    self._disconnect(self._peers.pop(key))
            # A rank's description has its agent's name, which is new at every start.
            peer = self._peers.setdefault(b"".join(job.ranks[:1]), _Peer())
            peer.last_used = now
            peer.tasks.append(task)
            if len(peer.tasks) == 1:
                self._threads.submit(self._take_turn, peer)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _take_turn(self, peer: _Peer) -> None:
        task = peer.tasks[0]
        try:
            result = ReadResult(self._run(peer, task))
        except TransferError as error:
            result = ReadResult(failure=str(error))
        except Exception as error:  # NIXL's errors have no base class of their own
            result = ReadResult(failure=f"the read failed with {summarize(error)}")
        if result.failure and self._settle(peer):
            self._disconnect(peer)  # the next job connects afresh
        task.reply(result)
        with self._lock:
            peer.tasks.popleft()
            if peer.tasks:
                self._threads.submit(self._take_turn, peer)

    def _run(self, peer: _Peer, task: _Task) -> int:
        """Return the number of bytes that were read."""
        if not self._settle(peer):
            raise TransferError("an earlier read from it has stalled")
        peer.ranks = peer.ranks or [
            msgspec.msgpack.decode(each, type=RankLayout) for each in task.job.ranks
        ]
        by_group, nbytes = defaultdict(list), 0
        for group, source, target in sorted(task.job.pages):
            if self._pages.page_bytes[group]:
                by_group[group].append((source, target))
        buffer = self._take_buffer()
        try:
            for group, pairs in by_group.items():
                if group not in peer.plans:
                    peer.plans[group] = plan_reads(self._layout, peer.ranks, group)
                count = self._buffer_bytes // self._pages.page_bytes[group]
                for start in range(0, len(pairs), count):
                    sources, targets = zip(*pairs[start : start + count], strict=True)
                    rows = self._read(peer, peer.plans[group], sources, buffer)
                    task.fence()
                    self._pages.write(group, targets, rows)
                    nbytes += rows.nbytes
                    heartbeat.tick()
        finally:
            if self._settle(peer):
                self._buffers.append(buffer)
            else:
                peer.stalled_buffer = buffer
        return nbytes

    def _read(
        self, peer: _Peer, plan: ReadPlan, pages: tuple[int, ...], buffer: Tensor
    ) -> np.ndarray:
        """Return the prefiller's pages in this rank's layout, as uint8 [pages, page_bytes]."""
        ends = np.cumsum(plan.tensor_bytes) * len(pages)
        received = buffer.numpy()[: ends[-1]]
        if plan.has_padding:
            received.fill(0)
        for rank in plan.pieces:
            if rank not in peer.connected:
                self._agent.connect(peer.ranks[rank].agent)
                peer.connected.add(rank)
            runs = plan.runs(rank, pages, buffer.data_ptr())
            peer.reads.append(self._agent.read(peer.ranks[rank].agent, runs))
        began = time.monotonic()
        while not all(map(self._agent.is_done, peer.reads)):
            if (waited := time.monotonic() - began) > self._patience:
                raise TransferError(f"its pages did not arrive within {self._patience:g} s")
            time.sleep(min(max(waited / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP))
        self._settle(peer)
        tensors = np.split(received, ends[:-1])
        return np.concatenate([each.reshape(len(pages), -1) for each in tensors], axis=1)

    def _take_buffer(self) -> Tensor:
        with suppress(IndexError):
            return self._buffers.pop()
        self._agent.register([buffer := torch.empty(self._buffer_bytes, dtype=torch.uint8)])
        return buffer

    def _settle(self, peer: _Peer) -> bool:
        """Release a peer's reads that have ended, well or badly. Returns whether all have."""
        peer.reads = [each for each in peer.reads if not self._agent.release_if_ended(each)]
        if not peer.reads and peer.stalled_buffer is not None:
            self._agent.deregister(peer.stalled_buffer)
            peer.stalled_buffer = None
        return not peer.reads

    def _disconnect(self, peer: _Peer) -> None:
        while peer.connected:
            self._agent.disconnect(peer.ranks[peer.connected.pop()].agent)
