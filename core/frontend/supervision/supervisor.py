"""Starts one replica's ranks, relays its requests and outputs, and restarts it when it fails."""

import io
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from msgspec.structs import replace

from core.engine.add_message import Add
from core.engine.messages import (
    Abort,
    EngineOutputs,
    FromEngine,
    Hello,
    Ready,
    Start,
    StoreAddress,
)
from core.errors import CoreError, StartupError, printable, summarize
from core.frontend.supervision.journal import RequestJournal
from core.frontend.supervision.launchers import Launcher, RankHandle
from core.frontend.supervision.rank_monitor import RankError, RankMonitor
from core.loading.source import ModelSource
from core.messages import EngineOutput, SchedulerStats
from core.parallel.layout import ParallelLayout
from core.settings import EngineSettings

log = logging.getLogger(__name__)

_STABLE_SECONDS = 600.0  # after this long without a crash, earlier crashes no longer count


class _ClosedError(Exception):
    """Unwinds the supervisor's thread after `close`."""


class Supervisor:
    """Keeps one replica running, on a thread of its own.

    Other threads hand it work by changing its `journal`, and then calling `wake`.
    """

    def __init__(
        self,
        replica: int,
        settings: EngineSettings,
        plugins: list[str],
        launcher: Launcher,
        on_outputs: Callable[[list[EngineOutput]], None],
        on_death: Callable[[str], None],
    ) -> None:
        """The ranks are launched at once, so that they import torch while the caller loads the
        tokenizer. The callbacks run on the supervisor's thread."""
        self._settings, self._layout, self._plugins = settings, ParallelLayout.of(settings), plugins
        self.journal = RequestJournal()
        self.started: Future[Ready] = Future()
        """The outcome of the first start."""
        self.ready = False
        self.restarts = 0
        self.scheduler_stats = [SchedulerStats()] * self._layout.dp_ranks
        self.preemptions_before_restart = 0
        self._global_ranks = range(replica * self._layout.size, (replica + 1) * self._layout.size)
        self._launcher, self._on_outputs, self._on_death = launcher, on_outputs, on_death
        self._source: ModelSource | None = None
        self._crash_causes: list[str] = []  # since the replica last proved healthy
        self._closed = False
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._wake_reader, self._wake_writer = io.FileIO(reading), io.FileIO(writing, "w")
        self._thread = threading.Thread(target=self._run, name="core-supervisor", daemon=True)
        self._thread.start()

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

    def _run(self) -> None:
        try:
            while True:
                try:
                    self._run_ranks()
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

    def _run_ranks(self) -> None:
        """Launch the ranks, and serve with them until something raises."""
        handles = self._launcher.launch(self._global_ranks, self._check_closed)
        monitor = RankMonitor(handles, list(map(self._rank_name, self._global_ranks, handles)))
        try:
            ready = self._start_ranks(monitor)
            self.ready = True
            if self.started.done():
                log.info("The engine is back, and resumes %d requests.", len(self.journal))
            else:  # clients rely on this length, so a restart must not choose another
                self._settings = self._settings.model_copy(
                    update={"max_model_len": ready.max_model_len}
                )
                self.started.set_result(ready)
            monitor.reset_progress()
            self._serve(monitor)
        finally:
            self.ready = False
            last = self.scheduler_stats
            self.scheduler_stats = [SchedulerStats()] * len(last)
            self.preemptions_before_restart += sum(stats.preemptions for stats in last)
            monitor.stop()

    def _rank_name(self, global_rank: int, handle: RankHandle) -> str:
        if self._layout.world == 1:
            return "the engine's process"
        is_local = handle.address.startswith("127.")
        return f"rank {global_rank}" if is_local else f"rank {global_rank} on {handle.address}"

    def _poll(self, monitor: RankMonitor, has_work: bool) -> Iterator[tuple[int, FromEngine]]:
        yield from monitor.poll(self._wake_reader.fileno())
        self._check_closed()
        if self.ready:
            monitor.check(has_work, self._settings.step_timeout, "--step-timeout")
        else:
            monitor.check(has_work, self._settings.load_timeout, "--load-timeout")

    def _start_ranks(self, monitor: RankMonitor) -> Ready:
        """Run the start-up handshake, and return the ranks' `Ready` messages merged into one."""
        start_sent, ready = False, list[Ready]()
        while len(ready) < len(monitor.handles):
            for rank, message in self._poll(monitor, has_work=start_sent):
                match message:
                    case Hello(plugins):
                        self._check_plugins(monitor.names[rank], plugins)
                    case StoreAddress():
                        for handle in monitor.handles[1:]:
                            handle.channel.post(message)
                    case Ready():
                        ready.append(message)
            if self._source and not start_sent:
                self._send_start(monitor.handles, self._source)
                start_sent = True
        return replace(ready[0], kernels={k: v for each in ready for k, v in each.kernels.items()})

    def _send_start(self, handles: list[RankHandle], source: ModelSource) -> None:
        settings, secret = self._settings.model_dump_json(), secrets.token_hex(16)
        stage_size = self._layout.tensor * self._layout.dp_ranks
        for rank, handle in enumerate(handles):
            # Only the first rank of each stage of the first replica logs. The rest would repeat it.
            quiet = bool(self._global_ranks[0] or rank % stage_size)
            start = Start(settings, source, rank, handle.place, handle.address, secret, quiet)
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

    def _serve(self, monitor: RankMonitor) -> None:
        leaders = monitor.handles[: self._layout.dp_ranks]  # the ranks that run a scheduler
        journal, ready_at = self.journal, time.monotonic()
        while True:
            aborts, requests = journal.take_pending()
            for dp_rank, submission_ids in aborts.items():
                leaders[dp_rank].channel.post(Abort(submission_ids))
            if requests:  # DP ranks step together, so even those with nothing new must wake
                for dp_rank, leader in enumerate(leaders):
                    leader.channel.post(Add.pack(requests.get(dp_rank, [])))
            for dp_rank, message in self._poll(monitor, journal.has_submitted):
                if not isinstance(message, EngineOutputs):
                    continue
                self.scheduler_stats[dp_rank] = message.stats
                if outputs := journal.record(message.outputs):
                    self._on_outputs(outputs)
                    finished = self._crash_causes and any(each.finish_reason for each in outputs)
                    if finished and not journal.has_quarantined:
                        self._crash_causes.clear()
            if self._crash_causes and time.monotonic() - ready_at > _STABLE_SECONDS:
                self._crash_causes.clear()

    def _recover(self, error: RankError | StartupError) -> None:
        """Prepare for a restart, or raise if there is to be none."""
        cause, causes = str(error).rstrip("."), self._crash_causes
        if not self.started.done():
            if isinstance(error, StartupError):
                raise error
            raise StartupError(error.user_message or f"While starting, {cause}.")
        causes.append(cause)
        if not self._launcher.can_restart or len(causes) > self._settings.max_restarts:
            again = len(causes) - 1
            then = f" It failed again after each of {again} restarts." if again else ""
            raise CoreError(f"The engine stopped: {causes[0]}.{then}")
        self.restarts += 1
        log.error("Restarting the engine: %s.", printable(cause))
        if failed := self.journal.record_crash(self.started.result().max_num_seqs):
            log.error("A request stopped the engine again while it ran alone, and is failed.")
            # Count that request's crashes as one rather than none. Otherwise an engine that
            # crashes on every request would be restarted for ever.
            del causes[max(1, len(causes) - 1) :]
            self._on_outputs(failed)
