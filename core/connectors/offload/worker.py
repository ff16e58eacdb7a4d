"""Holds one rank's share of the offloaded pages, and copies them on threads of its own."""

import hashlib
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import msgspec
import numpy as np

from core.connectors import (
    CachePages,
    Page,
    RankContext,
    SchedulerConnector,
    SchedulerContext,
    WorkerConnector,
)
from core.connectors.offload.disk import DiskTier
from core.connectors.offload.jobs import Job, Keep, Key, Restore, Save, Touch, key_of, runs
from core.connectors.offload.scheduler import OffloadScheduler
from core.errors import StartupError
from core.log import size
from core.parallel.layout import ParallelLayout
from core.platforms.resources import host_memory
from core.step.pages import cdiv

log = logging.getLogger(__name__)

_GIB = 1 << 30
_MAX_STAGED_RUNS = 8  # evicted runs that wait on the device; a further one holds up the next step
_decode_job = msgspec.msgpack.Decoder(Job).decode

Reply = Callable[[bytes], None]


@dataclass(slots=True)
class _HostPage:
    """A page in host memory, or on its way there."""

    copied: Future[None] | None = None
    data: np.ndarray | None = None

    def result(self) -> np.ndarray:
        assert self.copied
        self.copied.result()
        assert self.data is not None
        return self.data


class OffloadConnector(WorkerConnector):
    """Runs the jobs of an `OffloadScheduler`. A slow disk delays only the loads that need it."""

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._host_budget = _host_budget(context)
        self._disk = _open_disk(context)
        self._host: dict[Key, _HostPage] = {}  # changed only by `run`, in the order of the jobs
        self._staged: deque[Future[None]] = deque()
        self._last_write: list[Future[None]] = []
        self._write_failed = False
        self._copier = ThreadPoolExecutor(1, "core-offload")
        self._writer = ThreadPoolExecutor(1, "core-disk-write")
        self._loaders = ThreadPoolExecutor(4, "core-restore")
        self._readers = ThreadPoolExecutor(4, "core-disk-read")

    def attach(self, pages: CachePages) -> bytes:
        self._pages = pages
        return msgspec.msgpack.encode(pages.page_bytes)

    def scheduler_half(
        self, context: SchedulerContext, ranks: Sequence[bytes]
    ) -> SchedulerConnector:
        sizes = [msgspec.msgpack.decode(each, type=list[int]) for each in ranks]
        budgets = {"size": self._host_budget, "dir-size": self._disk.budget if self._disk else 0}
        for group, *shares in zip(context.cache.groups, *sizes, strict=True):
            for flag, budget in budgets.items():
                if 0 < budget < sum(shares):
                    raise StartupError(
                        f"--kv-offloading-{flag} leaves a scheduler {size(budget)}, and one page "
                        f"of the {group} cache group takes {size(sum(shares))}. Raise it."
                    )
        if self._host_budget:
            log.info("KV offloading: up to %s of host memory", size(self._host_budget))
        if self._disk:
            folder = self.context.settings.kv_offloading_dir
            log.info("KV offloading: up to %s in %s", size(self._disk.budget), folder)
        return OffloadScheduler(context, sizes, self._host_budget, self._disk)

    def run(self, job: bytes, reply: Reply) -> None:
        match _decode_job(job):
            case Keep(pages, dropped):
                self._keep(pages, dropped)
            case Save(pages):
                self._save(pages, reply)
            case Touch(pages):
                self._writer.submit(_answer, reply, pages, lambda: self._touch(pages))
            case Restore(pages):
                self._restore(pages, reply)

    def close(self) -> None:
        for threads in (self._copier, self._writer, self._loaders, self._readers):
            threads.shutdown()
        self._host.clear()

    def _keep(self, pages: list[Page], dropped: list[Key]) -> None:
        def copy(download: Callable[[], np.ndarray], entries: list[_HostPage]) -> None:
            for entry, row in zip(entries, download(), strict=True):
                entry.data = row.copy()  # or one page would keep its whole run in memory

        for key in dropped:
            self._host.pop(key, None)
        for run in runs(pages, self._pages.page_bytes):
            if len(self._staged) == _MAX_STAGED_RUNS:
                wait([self._staged.popleft()])
            entries = [_HostPage() for _ in run]
            self._staged.append(copied := self._copier.submit(copy, self._read(run), entries))
            for each, entry in zip(run, entries, strict=True):
                entry.copied, self._host[key_of(each)] = copied, entry

    def _save(self, pages: list[Page], reply: Reply) -> None:
        on_device = runs((each for each in pages if each.page), self._pages.page_bytes)
        downloads = [(run, self._read(run)) for run in on_device]
        on_host = [(key_of(each), self._host[key_of(each)]) for each in pages if not each.page]

        def write() -> list[bool]:
            assert self._disk
            files = [(key, entry.result().data) for key, entry in on_host]
            for run, download in downloads:
                files += [(key_of(p), row.data) for p, row in zip(run, download(), strict=True)]
            try:
                self._disk.write(files)
                self._write_failed = False
            except OSError as error:
                if not self._write_failed:
                    log.warning("Cannot write to --kv-offloading-dir, and serving on: %s", error)
                self._write_failed = True
            return [not self._write_failed] * len(pages)

        self._last_write = [self._writer.submit(_answer, reply, pages, write)]

    def _touch(self, pages: list[Page]) -> list[bool]:
        assert self._disk
        return self._disk.touch([(key_of(each), each.position) for each in pages])

    def _restore(self, pages: list[Page], reply: Reply) -> None:
        on_host = {each: entry for each in pages if (entry := self._host.get(key_of(each)))}
        fence, last_write = self._pages.fence(), self._last_write
        timeout = self.context.settings.step_timeout / 4

        def read(page: Page, row: np.ndarray) -> bool:
            if not self._disk:
                return False
            if key_of(page) not in self._disk:
                wait(last_write, timeout)
            return self._disk.read(key_of(page), row.data)

        def restore() -> list[bool]:
            restored = set[Page]()
            for run in runs(pages, self._pages.page_bytes):
                rows = np.empty((len(run), self._pages.page_bytes[run[0].group]), np.uint8)
                good, reads = [], {}
                for number, each in enumerate(run):
                    if each in on_host:
                        rows[number] = on_host[each].result()
                        good.append(number)
                    else:
                        reads[self._readers.submit(read, each, rows[number])] = number
                done, late = wait(reads, timeout)
                good = sorted(good + [reads[each] for each in done if each.result()])
                if good:
                    fence()
                    data = rows if len(good) == len(run) else rows[good]
                    self._pages.write(run[0].group, [run[n].page for n in good], data)
                    restored.update(run[n] for n in good)
                if late:
                    log.warning("--kv-offloading-dir gave no answer in %g s. Recomputing.", timeout)
                    for future in late:
                        future.cancel()
                    break
            return [each in restored for each in pages]

        self._loaders.submit(_answer, reply, pages, restore)

    def _read(self, run: list[Page]) -> Callable[[], np.ndarray]:
        return self._pages.read(run[0].group, [each.page for each in run])


def _answer(reply: Reply, pages: list[Page], work: Callable[[], list[bool]]) -> None:
    """Reply whatever happens, since a request may be waiting."""
    try:
        verdicts = bytes(work())
    except Exception:
        log.exception("Copying offloaded pages failed. Their tokens are recomputed.")
        verdicts = bytes(len(pages))
    reply(verdicts)


def _host_budget(context: RankContext) -> int:
    """One scheduler's equal share of `--kv-offloading-size`, if this host has the memory."""
    layout = ParallelLayout.of(context.settings)
    total = math.ceil((context.settings.kv_offloading_size or 0) * _GIB)
    here, (memory, available) = total * context.platform.place.count // layout.world, host_memory()
    if here > memory:
        raise StartupError(
            f"--kv-offloading-size takes {size(here)} of this host, which has {size(memory)}. "
            "Lower it: its unit is GiB."
        )
    if here > available:
        log.warning(
            "--kv-offloading-size may grow to %s on this host, and only %s is available.",
            *(size(here), size(available)),
        )
    return cdiv(total, layout.replicas * layout.dp_ranks)


def _open_disk(context: RankContext) -> DiskTier | None:
    settings = context.settings
    if not (folder := settings.kv_offloading_dir):
        return None
    namespace = hashlib.sha256(context.model_fingerprint() + context.layout_fingerprint).digest()
    budget = math.ceil(settings.kv_offloading_dir_size * _GIB)
    try:
        return DiskTier(folder, budget, namespace, lock_timeout=settings.step_timeout / 4)
    except OSError as error:
        fix = "Name a folder that this user can write to."
        if isinstance(error, TimeoutError):
            fix = "Resume or end the suspended server that shares it."
        raise StartupError(
            f"Cannot use {folder} as --kv-offloading-dir: {error.strerror}. {fix}"
        ) from None
