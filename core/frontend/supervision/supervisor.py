"""Keeps one replica running, on a thread of its own."""

import io
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from core.engine.messages import (
    Abort,
    Add,
    EngineOutputs,
    FromEngine,
    Hello,
    Ready,
    Start,
    StoreAddress,
)
from core.errors import CoreError, StartupError, printable, summarize
from core.frontend.supervision.journal import RequestJournal
from core.frontend.supervision.launchers import Launcher
from core.frontend.supervision.ranks import RankError, Ranks
from core.loading.source import ModelSource
from core.messages import EngineOutput, EngineRequest, SchedulerStats
from core.parallel.layout import ParallelLayout
from core.settings import EngineSettings

log = logging.getLogger(__name__)

_FORGIVEN_AFTER = 600.0


class _ClosedError(Exception):
    pass


class Supervisor:
    def __init__(
        self,
        replica: int,
        settings: EngineSettings,
        plugins: list[str],
        launcher: Launcher,
        on_updates: Callable[[list[EngineOutput]], None],
        on_death: Callable[[str], None],
    ) -> None:
        """The ranks begin their imports at once. The callbacks run on the supervisor's thread."""
        self.started: Future[Ready] = Future()
        self.ready = False
        self.restarts = 0
        self.loads = [SchedulerStats()] * ParallelLayout.of(settings).dp_ranks
        self.earlier_preemptions = 0
        """Those of the ranks that were restarted."""
        self._settings, self._layout, self._plugins = settings, ParallelLayout.of(settings), plugins
        self._numbers = range(replica * self._layout.size, (replica + 1) * self._layout.size)
        self._launcher, self._on_updates, self._on_death = launcher, on_updates, on_death
        self._source: ModelSource | None = None
        self._ledger = RequestJournal()
        self._causes: list[str] = []  # since the replica last showed itself healthy
        self._closed = False
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._wake, self._waker = io.FileIO(reading), io.FileIO(writing, "w")
        self._thread = threading.Thread(target=self._run, name="core-supervisor", daemon=True)
        self._thread.start()

    def start(self, source: ModelSource) -> None:
        self._ask(lambda: setattr(self, "_source", source))

    def add(self, requests: list[tuple[EngineRequest, int]]) -> None:
        """Each with its lane."""

        def enter() -> None:
            for request, lane in requests:
                self._ledger.add(request, lane)

        self._ask(enter)

    def abort(self, request_id: int) -> None:
        self._ask(partial(self._ledger.abort, request_id))

    def pause(self, request_ids: list[int], paused: bool) -> None:
        self._ask(partial(self._ledger.pause, request_ids, paused))

    def close(self) -> None:
        self._closed = True
        self._ask(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _ask(self, chore: Callable[[], None]) -> None:
        self._chores.put(chore)
        self._waker.write(b".")

    def _attend(self) -> None:
        self._wake.read(1 << 16)
        if self._closed:
            raise _ClosedError
        with suppress(queue.Empty):
            while True:
                self._chores.get_nowait()()

    def _run(self) -> None:
        try:
            while True:
                try:
                    self._live()
                except (RankError, StartupError) as error:
                    self._recover(error)
        except _ClosedError:
            self.started.cancel()
        except Exception as error:
            if not isinstance(error, CoreError):
                log.exception("The supervisor failed")
            if self.started.done():
                self._on_death(summarize(error))
            else:
                self.started.set_exception(error)

    def _live(self) -> None:
        peers = self._launcher.launch(self._numbers, self._attend)
        names = [
            "the engine's process"
            if self._layout.world == 1
            else f"rank {number}"
            + ("" if peer.address.startswith("127.") else f" on {peer.address}")
            for number, peer in zip(self._numbers, peers, strict=True)
        ]
        ranks = Ranks(peers, names)
        try:
            facts = self._boot(ranks, names)
            self.ready = True
            if self.started.done():
                log.info("The engine is back, and resumes %d requests.", len(self._ledger))
            else:  # what has been promised to clients must hold after a restart
                self._settings = self._settings.model_copy(
                    update={"max_model_len": facts.max_model_len}
                )
                self.started.set_result(facts)
            ranks.start_counting()
            self._serve(ranks)
        finally:
            self.ready = False
            loads, self.loads = self.loads, [SchedulerStats()] * len(self.loads)
            self.earlier_preemptions += sum(load.preemptions for load in loads)
            ranks.stop()

    def _messages(self, ranks: Ranks, working: bool) -> Iterator[tuple[int, FromEngine]]:
        yield from ranks.poll(self._wake.fileno())
        self._attend()
        if self.ready:
            ranks.check(working, self._settings.step_timeout, "--step-timeout")
        else:
            ranks.check(working, self._settings.load_timeout, "--load-timeout")

    def _boot(self, ranks: Ranks, names: list[str]) -> Ready:
        begun, ready = False, list[Ready]()
        while len(ready) < len(names):
            for rank, message in self._messages(ranks, working=bool(self._source)):
                match message:
                    case Hello(plugins):
                        self._compare(names[rank], plugins)
                    case StoreAddress():
                        for peer in ranks.peers[1:]:
                            peer.channel.post(message)
                    case Ready():
                        ready.append(message)
            if self._source and not begun:
                begun, secret = True, secrets.token_hex(16)
                for rank, peer in enumerate(ranks.peers):
                    quiet = bool(
                        self._numbers[0] or rank % (self._layout.tensor * self._layout.dp_ranks)
                    )
                    where = (rank, peer.place, peer.address, secret, quiet)
                    peer.channel.post(Start(self._settings.model_dump_json(), self._source, *where))
        return replace(ready[0], kernels={k: v for each in ready for k, v in each.kernels.items()})

    def _compare(self, name: str, plugins: list[str]) -> None:
        lacks, adds = (
            sorted(set(a) - set(b)) for a, b in ((self._plugins, plugins), (plugins, self._plugins))
        )
        if lacks or adds:
            differences = [
                f"{verb} {', '.join(items)}"
                for verb, items in (("lacks", lacks), ("has", adds))
                if items
            ]
            raise StartupError(
                f"The plugins differ: {name} {' and '.join(differences)}, unlike the front end. "
                "Install the same wheels everywhere."
            )

    def _serve(self, ranks: Ranks) -> None:
        leaders, since = ranks.peers[: self._layout.dp_ranks], time.monotonic()
        while True:
            withdrawn, added = self._ledger.due()
            for lane, tickets in withdrawn.items():
                leaders[lane].channel.post(Abort(tickets))
            for lane, leader in enumerate(leaders if added else ()):
                leader.channel.post(Add(added.get(lane, [])))
            for lane, message in self._messages(ranks, self._ledger.working):
                if not isinstance(message, EngineOutputs):
                    continue
                self.loads[lane] = message.load
                if updates := self._ledger.apply(message.updates):
                    self._on_updates(updates)
                    finished = self._causes and any(update.finish_reason for update in updates)
                    if finished and not self._ledger.suspicious:
                        self._causes.clear()
            if self._causes and time.monotonic() - since > _FORGIVEN_AFTER:
                self._causes.clear()

    def _recover(self, error: RankError | StartupError) -> None:
        """Returns if the ranks should be started again."""
        cause = str(error).rstrip(".")
        if not self.started.done():
            if isinstance(error, StartupError):
                raise error
            raise StartupError(error.refusal or f"While starting, {cause}.")
        self._causes.append(cause)
        if not self._launcher.restarts or len(self._causes) > self._settings.max_restarts:
            again = len(self._causes) - 1
            then = f" It failed again after each of {again} restarts." if again else ""
            raise CoreError(f"The engine stopped: {self._causes[0]}.{then}")
        self.restarts += 1
        log.error("Restarting the engine: %s.", printable(cause))
        if given_up := self._ledger.crashed(self.started.result().max_num_seqs):
            log.error("A request stopped the engine again while it ran alone, and is failed.")
            # It counts once, since an engine that every request kills must still be given up on.
            del self._causes[max(1, len(self._causes) - 1) :]
            self._on_updates(given_up)
