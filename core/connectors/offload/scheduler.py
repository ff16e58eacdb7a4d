"""Decides which pages go to host memory and to disk, and finds them there again."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from core.connectors import ConnectorRequest, Load, Page, SchedulerConnector, SchedulerContext
from core.connectors.offload.disk import DiskTier
from core.connectors.offload.host_index import HostIndex
from core.connectors.offload.jobs import Job, Keep, Key, Restore, Save, Touch, key_of, succeeded
from core.messages import EngineOutput

_AHEAD_PAGES, _AHEAD_BYTES = 64, 64 << 20  # the most to copy to the host ahead of its eviction
_MAX_WRITING_BYTES = 128 << 20  # on each rank; further pages wait where they are
_MAX_QUEUED_PAGES = 1 << 18  # to write, and as many to touch; a stalled disk misses the rest
_SAVE_EVERY_PAGES = 16  # of an answer


class OffloadScheduler(SchedulerConnector):
    """Host memory takes a page when the device evicts it, so it costs nothing while all fits. The
    disk takes a page soon after it is computed, since a crash gives no notice."""

    def __init__(
        self,
        context: SchedulerContext,
        ranks: Sequence[Sequence[int]],
        host_budget: int,
        disk: DiskTier | None,
    ) -> None:
        """`ranks` has each rank's page sizes by group. `disk` is the leader's, for lookups."""
        self._context, self._cache, self._disk = context, context.cache, disk
        self._page_bytes = [sum(sizes) for sizes in zip(*ranks, strict=True)]
        self._host = HostIndex(host_budget, self._page_bytes)
        self._unsaved: dict[Key, Page] = {}  # the pages to write to disk, oldest first
        self._writing: set[Key] = set()
        self._writing_bytes, self._max_writing = 0, _MAX_WRITING_BYTES * len(ranks)
        self._touching = 0  # how many pages are in unanswered `Touch` jobs
        self._saved_up_to: dict[ConnectorRequest, int] = {}
        self._on_disk: dict[ConnectorRequest, dict[Key, bool]] = {}  # lookups of waiting requests
        names = ("host_stored", "host_loaded", "disk_stored", "disk_loaded", "disk_skipped")
        self._bytes = Counter(dict.fromkeys(names, 0))

    @property
    def busy(self) -> bool:
        return bool(self._unsaved)

    def stats(self) -> Mapping[str, int]:
        totals = {f"offload_{name}_bytes_total": count for name, count in self._bytes.items()}
        return totals | {"offload_host_bytes": self._host.used}

    def poll(self) -> None:
        if self._unsaved:
            self._write(self._unsaved.values(), self._max_writing)

    def match(self, request: ConnectorRequest) -> Callable[[int, bytes], bool]:
        host, disk = self._host, self._disk
        if not disk:
            return lambda *key: key in host
        on_disk = self._on_disk.setdefault(request, {})

        def has(group: int, digest: bytes) -> bool:
            if (key := (group, digest)) in host or key in self._writing:
                return True
            if key not in on_disk:
                on_disk[key] = key in disk
            return on_disk[key]

        return has

    def will_load(self, pages: Sequence[Page]) -> None:
        for each in pages:
            self._host.pin(key_of(each))

    def load(self, load: Load) -> None:
        def finish(loaded: list[Page], failed: list[Page]) -> None:
            for each in reversed(loaded):  # so that a prefix is dropped from its end
                self._count("host_loaded" if key_of(each) in self._host else "disk_loaded", [each])
                self._host.unpin(key_of(each), loaded=True)
            if lost := [*map(key_of, failed)]:
                self._submit(Keep([], lost))
            for key in lost:
                self._host.unpin(key, loaded=False)
                self._on_disk.get(load.request, {})[key] = False  # the leader's share may be there
            load.finish(loaded)

        self._submit(Restore(list(load.pages)), finish)

    def evicted(self, pages: Sequence[Page]) -> None:
        if self._host.budget:
            self._keep(pages)
        if self._disk:
            self._save(pages)
            # This is the last chance for those that the host did not take.
            last = [p for p in pages if key_of(p) in self._unsaved and key_of(p) not in self._host]
            self._write(last, 2 * self._max_writing, evicted=True)

    def published(self, request: ConnectorRequest, start: int, stop: int) -> None:
        if not self._disk:
            return
        self._on_disk.pop(request, None)
        saved = self._saved_up_to.setdefault(request, start)
        in_prompt = start < len(request.request.prompt) // self._cache.page_size
        if in_prompt or stop - saved >= _SAVE_EVERY_PAGES:
            self._saved_up_to[request] = stop
            groups, pages = self._cache.groups, self._cache.pages_at(request, stop, saved)
            self._save(each for each in pages if each.page and groups[each.group].grows)
            passed = (each for each in request.checkpoints if saved < each <= stop)
            self._save(self._checkpoints(request, passed))

    def finished(self, request: ConnectorRequest, output: EngineOutput | None) -> None:
        """Save where a next turn would resume, and mark all that it needs as just used."""
        self._on_disk.pop(request, None)
        saved = self._saved_up_to.pop(request, None)
        if not self._disk or (saved is None and not output):
            return
        cache = self._cache
        end = cache.resume_point(request, request.length)
        # A chat template may rewrite the answer's last tokens, and then the one before serves.
        before = cache.resume_point(request, end * cache.page_size - 1)
        self._save(cache.pages_at(request, end, end if saved is None else saved))
        self._save(self._checkpoints(request, [before]))
        self.poll()
        earlier = {before, *(each for each in request.checkpoints if each < before)}
        self._touch(cache.pages_at(request, end) + self._checkpoints(request, earlier))

    def _touch(self, pages: list[Page]) -> None:
        """Mark pages on disk as just used, and queue those that are not there."""

        def touched(_: list[Page], missing: list[Page]) -> None:
            self._touching -= len(pages)
            self._save(missing, even_if_found=True)

        if pages and self._touching < _MAX_QUEUED_PAGES:
            self._touching += len(pages)
            self._submit(Touch(pages), touched)

    def _checkpoints(self, request: ConnectorRequest, boundaries: Iterable[int]) -> list[Page]:
        """The pages of windows and states that the device has at these boundaries."""
        cache = self._cache
        pages = (each for n in sorted(boundaries) for each in cache.pages_at(request, n, start=n))
        return [each for each in pages if each.page]

    def _keep(self, evicted: Sequence[Page]) -> None:
        """Copy evicted pages to the host, along with the next to go. Decodes evict a page at a
        time, and a longer run takes no more launches."""
        pages = list(evicted)
        for group in {each.group for each in evicted if key_of(each) not in self._host}:
            count = min(_AHEAD_BYTES, self._host.budget // 16) // max(1, self._page_bytes[group])
            pages += self._cache.next_evictions(group, min(_AHEAD_PAGES, count))
        new, dropped = self._host.add(map(key_of, pages))
        copies = [each for each in pages if key_of(each) in new]
        self._count("host_stored", copies)
        if copies or dropped:
            self._submit(Keep(copies, dropped))

    def _save(self, pages: Iterable[Page], even_if_found: bool = False) -> None:
        """Queue the pages that are not on disk."""
        assert self._disk
        for each in pages:
            key = key_of(each)
            if key in self._writing or key in self._unsaved:
                continue
            if even_if_found or key not in self._disk:
                if len(self._unsaved) < _MAX_QUEUED_PAGES:
                    self._unsaved[key] = each
                else:
                    self._count("disk_skipped", [each])

    def _write(self, queued: Iterable[Page], limit: int, evicted: bool = False) -> None:
        """Start to write queued pages, until `limit` bytes are under way. Those that were just
        `evicted` are still where they were. Any other is looked up, and skipped if it is gone."""
        batch, skipped = [], []
        for each in queued:
            if self._writing_bytes >= limit:
                break
            page = each.page if evicted else self._cache.find(each.group, each.digest)
            if page or key_of(each) in self._host:
                batch.append(each._replace(page=page))
                self._writing_bytes += self._page_bytes[each.group]
            else:
                skipped.append(each)
        for each in batch + skipped:
            del self._unsaved[key_of(each)]
        self._count("disk_skipped", skipped)
        if batch:
            self._writing.update(map(key_of, batch))
            self._submit(Save(batch), self._written)

    def _written(self, written: list[Page], failed: list[Page]) -> None:
        self._count("disk_stored", written)
        self._count("disk_skipped", failed)
        for each in written + failed:
            self._writing.remove(key_of(each))
            self._writing_bytes -= self._page_bytes[each.group]

    def _count(self, name: str, pages: Iterable[Page]) -> None:
        self._bytes[name] += sum(self._page_bytes[each.group] for each in pages)

    def _submit(
        self, job: Job, then: Callable[[list[Page], list[Page]], None] | None = None
    ) -> None:
        """`then` is given the job's pages that succeeded on every rank, and the others."""
        on_replies = (lambda replies: then(*succeeded(job.pages, replies))) if then else None
        self._context.submit(msgspec.msgpack.encode(job), on_replies)
