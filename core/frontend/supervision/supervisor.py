"""Starts one replica's ranks, relays its requests and outputs, and restarts it when it fails."""

import io
import logging
import os
import secrets
import select
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from enum import IntEnum
from itertools import zip_longest

from msgspec.structs import replace

from core.engine.add_message import Add, in_messages
from core.engine.commands import Call, Reply
from core.engine.messages import (
    Abort,
    EngineOutputs,
    FromEngine,
    Hello,
    Ready,
    Start,
    StoreAddress,
)
from core.engine.report import RankReport
from core.errors import CoreError, StartupError, printable, summarize
from core.frontend.supervision.command_queue import CommandQueue
from core.frontend.supervision.journal import RequestJournal
from core.frontend.supervision.launchers import Launcher, RankHandle
from core.frontend.supervision.rank_monitor import RankError, RankMonitor
from core.loading.source import ModelSource
from core.messages import EngineOutput, EngineRequest, Sampling, SchedulerStats
from core.parallel.layout import ParallelLayout
from core.settings import EngineSettings

log = logging.getLogger(__name__)

_STABLE_SECONDS = 600.0  # after this long without a crash, earlier crashes no longer count
_MAX_BACKOFF_SECONDS = 30.0
_REMEMBERED_RESTARTS = 20
_CANARY = EngineRequest(-1, [0], Sampling(max_tokens=1))


class ReplicaState(IntEnum):
    """How soon a replica would serve a new request, soonest first."""

    READY = 0
    RECOMPUTING = 1  # after the requests that it has resumed
    UNAVAILABLE = 2  # it is starting, trying suspects, or stalled
    STOPPED = 3


class _ClosedError(Exception):
    """Unwinds the supervisor's thread after `close`."""


class Supervisor:
    """Keeps one replica running, on a thread of its own.

    Other threads hand it work by changing its `journal` or its `commands`, and then calling `wake`.
    """

    def __init__(
        self,
        replica: int,
        settings: EngineSettings,
        plugins: list[str],
        launcher: Launcher,
        on_outputs: Callable[[list[EngineOutput]], None],
        on_change: Callable[[], None],
    ) -> None:
        """The ranks are launched at once, so that they import torch while the caller loads the
        tokenizer. The callbacks run on its thread, `on_change` after `state` is set."""
        self._settings, self._layout, self._plugins = settings, ParallelLayout.of(settings), plugins
        self.replica, self.journal = replica, RequestJournal()
        self.commands = CommandQueue(self._layout.size)
        self.started: Future[Ready] = Future()
        """The outcome of the first start."""
        self.state = ReplicaState.UNAVAILABLE
        self.failure = ""
        """Why it has stopped for good, if it has."""
        self.failed_starts = 0
        """How many restarts in a row have failed."""
        self.restarts = 0
        self.recent_restarts: list[tuple[float, str]] = []
        """The time and cause of each. It is replaced, never changed, so any thread may read it."""
        self.reports: list[RankReport] = []
        """Each rank's, from the latest start."""
        self.scheduler_stats = [SchedulerStats()] * self._layout.dp_ranks
        self.preemptions_before_restart = 0
        self._global_ranks = range(replica * self._layout.size, (replica + 1) * self._layout.size)
        self._launcher, self._on_outputs, self._on_change = launcher, on_outputs, on_change
        self._source: ModelSource | None = None
        self._crash_causes: list[str] = []  # since the replica last proved healthy
        self._up = self._needs_canary = self._closed = False
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._wake_reader, self._wake_writer = io.FileIO(reading), io.FileIO(writing, "w")
        self._thread = threading.Thread(target=self._run, name="core-supervisor", daemon=True)
        self._thread.start()

    @property
    def is_up(self) -> bool:
        """Whether the ranks have started, and have not failed since."""
        return self._up

    def start(self, source: ModelSource) -> None:
        """Tell the ranks which model to load."""
        self._source = source
        self.wake()

    def wake(self) -> None:
        """Interrupt the thread's wait for messages from the ranks."""
        self._wake_writer.write(b".")

    def close(self) -> None:
        self._closed = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_closed(self) -> None:
        """Also clears the wake-up pipe, so the journal must be read after this, not before."""
        self._wake_reader.read(1 << 16)
        if self._closed:
            raise _ClosedError

    def _set_state(self, state: ReplicaState) -> None:
        self.state = state
        self._on_change()

    def _run(self) -> None:
        try:
            while True:
                self._run_ranks()
                if self.failed_starts:  # whatever stopped it may pass, such as a lost mount
                    self._sleep(min(2.0 ** min(self.failed_starts - 1, 8), _MAX_BACKOFF_SECONDS))
        except _ClosedError:
            self.started.cancel()
            self.commands.close("The engine was closed.")
        except Exception as error:
            if not isinstance(error, CoreError):
                log.exception("The supervisor failed")
            if not self.started.done():
                return self.started.set_exception(error)
            self.failure = summarize(error)
            self.journal.withdraw_all()
            self._set_state(ReplicaState.STOPPED)
            self.commands.close(self.failure)

    def _sleep(self, seconds: float) -> None:
        poller, deadline = select.poll(), time.monotonic() + seconds
        poller.register(self._wake_reader, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            poller.poll(left * 1000)
            self._check_closed()

    def _run_ranks(self) -> None:
        """Launch the ranks, and serve with them until they fail. Returns if a restart is due."""
        monitor = None
        try:
            handles = self._launcher.launch(self._global_ranks, self._check_closed)
            monitor = RankMonitor(handles, list(map(self._rank_name, self._global_ranks, handles)))
            ready = self._start_ranks(monitor)
            monitor.reset_progress()
            self._up, self.failed_starts = True, 0
            if self.started.done():
                log.info("%s is back, and resumes %d requests.", self._name, len(self.journal))
            else:  # clients rely on this length, so a restart must not choose another
                self._settings = self._settings.model_copy(
                    update={"max_model_len": ready.max_model_len}
                )
                self.state = ReplicaState.READY
                self.started.set_result(ready)
            if self._needs_canary:
                self._run_canary(monitor)
            self._restore(monitor)  # after the canary, since it may put the ranks to sleep
            self._serve(monitor)
        except (RankError, StartupError) as error:
            self._recover(error)  # first, since a lost rank can take a while to stop
        finally:
            self._up, last = False, self.scheduler_stats
            self.scheduler_stats = [SchedulerStats()] * len(last)
            self.preemptions_before_restart += sum(stats.preemptions for stats in last)
            if monitor:
                monitor.stop()

    @property
    def _name(self) -> str:
        return f"Replica {self.replica}" if self._layout.replicas > 1 else "The engine"

    def _rank_name(self, global_rank: int, handle: RankHandle) -> str:
        if self._layout.world == 1:
            return "the engine's process"
        is_local = handle.address.startswith("127.")
        return f"rank {global_rank}" if is_local else f"rank {global_rank} on {handle.address}"

    def _poll(self, monitor: RankMonitor, has_work: bool) -> Iterator[tuple[int, FromEngine]]:
        yield from monitor.poll(self._wake_reader.fileno())
        self._check_closed()
        if self._up:
            monitor.check(has_work, self._settings.step_timeout, "--step-timeout")
        else:
            monitor.check(has_work, self._settings.load_timeout, "--load-timeout")

    def _start_ranks(self, monitor: RankMonitor) -> Ready:
        """Run the start-up handshake, and return the ranks' `Ready` messages merged into one."""
        start_sent, by_rank = False, dict[int, Ready]()
        while len(by_rank) < len(monitor.handles):
            for rank, message in self._poll(monitor, has_work=start_sent):
                match message:
                    case Hello(plugins):
                        self._check_plugins(monitor.names[rank], plugins)
                    case StoreAddress():
                        for handle in monitor.handles[1:]:
                            handle.channel.post(message)
                    case Ready():
                        by_rank[rank] = message
            if self._source and not start_sent:
                self._send_start(monitor.handles, self._source)
                start_sent = True
        ready = [by_rank[rank] for rank in sorted(by_rank)]
        self.reports = [each.report for each in ready]
        kernels = {site: name for each in ready for site, name in each.kernels.items()}
        weights = list({stamp for each in ready for stamp in each.weights})
        return replace(ready[0], kernels=kernels, weights=weights)

    def _send_start(self, handles: list[RankHandle], source: ModelSource) -> None:
        settings, secret = self._settings.model_dump_json(), secrets.token_hex(16)
        stage_size = self._layout.tensor * self._layout.dp_ranks
        weights = self.started.result().weights if self.started.done() else []
        for rank, handle in enumerate(handles):
            # Only the first rank of each stage of the first replica logs. The rest would repeat it.
            quiet = bool(self._global_ranks[0] or rank % stage_size)
            start = Start(
                settings, source, rank, handle.place, handle.address, secret, quiet, weights
            )
            handle.channel.post(start)

    def _check_plugins(self, rank_name: str, plugins: list[str]) -> None:
        ours, theirs = set(self._plugins), set(plugins)
        differences = [
            f"{verb} {', '.join(sorted(names))}"
            for verb, names in (("lacks", ours - theirs), ("has", theirs - ours))
            if names
        ]
        if differences:
            raise StartupError(
                f"The plugins differ: {rank_name} {' and '.join(differences)}, unlike the front "
                "end. Install the same wheels everywhere."
            )

    def _submit(self, monitor: RankMonitor, requests: dict[int, list[EngineRequest]]) -> None:
        """DP ranks step together, so even those with nothing new are woken."""
        by_rank = (in_messages(requests.get(each, [])) for each in range(self._layout.dp_ranks))
        for messages in zip_longest(*by_rank, fillvalue=Add()):
            for leader, message in zip(monitor.handles, messages, strict=False):
                leader.channel.post(message)

    def _send_command(self, monitor: RankMonitor, call: Call | None) -> None:
        if call:
            for leader in monitor.handles[: self._layout.dp_ranks]:
                leader.channel.post(call)

    def _restore(self, monitor: RankMonitor) -> None:
        """After a restart, run the kept commands and any that wait, before any request."""
        while self.commands:
            self._send_command(monitor, self.commands.take_pending())
            for rank, message in self._poll(monitor, has_work=True):
                if isinstance(message, Reply):
                    self.commands.record(rank, message)

    def _run_canary(self, monitor: RankMonitor) -> None:
        """Run a trivial request, to show that the crashes were the failed request's fault.

        They then do not count towards --max-restarts. An engine that crashes on every request
        crashes on this one too, and so is not restarted for ever.
        """
        self._submit(monitor, {0: [_CANARY]})
        while self._needs_canary:
            for _, message in self._poll(monitor, has_work=True):
                if isinstance(message, EngineOutputs) and message.outputs:
                    self._needs_canary = False
        self._crash_causes.clear()

    def _serve(self, monitor: RankMonitor) -> None:
        journal, ready_at = self.journal, time.monotonic()
        while True:
            call = self.commands.take_pending()  # first, so that it follows every earlier abort
            aborts, requests = journal.take_pending()
            for dp_rank, submission_ids in aborts.items():
                monitor.handles[dp_rank].channel.post(Abort(submission_ids))
            if requests:
                self._submit(monitor, requests)
            self._send_command(monitor, call)
            if (state := self._serving_state(monitor)) != self.state:
                self._set_state(state)
            has_work = journal.has_submitted or bool(self.commands)
            for rank, message in self._poll(monitor, has_work):
                if isinstance(message, Reply):
                    self.commands.record(rank, message)
                if not isinstance(message, EngineOutputs):
                    continue
                self.scheduler_stats[rank] = message.stats
                if outputs := journal.record(message.outputs):
                    self._on_outputs(outputs)
                    finished = self._crash_causes and any(each.finish_reason for each in outputs)
                    if finished and not journal.in_quarantine:
                        self._crash_causes.clear()
            if self._crash_causes and time.monotonic() - ready_at > _STABLE_SECONDS:
                self._crash_causes.clear()

    def _serving_state(self, monitor: RankMonitor) -> ReplicaState:
        stalled = monitor.stalled_seconds > max(2, self._settings.step_timeout / 4)
        if stalled or self.journal.in_quarantine:
            return ReplicaState.UNAVAILABLE
        return ReplicaState.RECOMPUTING if self.journal.is_recomputing else ReplicaState.READY

    def _recover(self, error: RankError | StartupError) -> None:
        """Prepare for a restart, or raise if there is to be none."""
        cause, causes = str(error).rstrip("."), self._crash_causes
        if not self.started.done():
            if isinstance(error, StartupError):
                raise error
            raise StartupError(error.user_message or f"While starting, {cause}.")
        self.state = ReplicaState.UNAVAILABLE
        self.failed_starts += not self._up
        # A crash in quarantine narrows the suspects down, so there can only be a few of those.
        if not (self.journal.in_quarantine and self.journal.has_submitted):
            causes.append(cause)
        if not self._launcher.can_restart or len(causes) > self._settings.max_restarts:
            raise CoreError(f"The engine stopped: {causes[0]}.{_later_failures(causes)}")
        self.restarts += 1
        self.recent_restarts = [*self.recent_restarts, (time.time(), cause)][-_REMEMBERED_RESTARTS:]
        self.commands.record_crash(cause)
        log.error("Restarting %s: %s.", self._name.lower(), printable(cause))
        running = [stats.running for stats in self.scheduler_stats]
        if failed := self.journal.record_crash(self.started.result().max_num_seqs, running):
            log.error("A request stopped the engine again while it ran alone, and is failed.")
            self._needs_canary = True
            self._on_outputs(failed)
        self._set_state(ReplicaState.UNAVAILABLE)


def _later_failures(causes: list[str]) -> str:
    """A sentence about the failures after the first, or nothing if there were none."""
    if len(causes) == 1:
        return ""
    last = "" if causes[-1] == causes[0] else f", the last time because {causes[-1]}"
    return f" It failed again after each of {len(causes) - 1} restarts{last}."
