"""All the replicas of a model, behind the interface of one engine."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial

from core.engine.commands import Call, Command
from core.engine.messages import Ready
from core.errors import EngineDeadError, StartupError, printable
from core.frontend.supervision.command_queue import Results, gather
from core.frontend.supervision.journal import JournalEntry, new_entries
from core.frontend.supervision.launchers import open_launcher
from core.frontend.supervision.router import ReplicaRouter
from core.frontend.supervision.supervisor import ReplicaState, Supervisor
from core.loading.source import ModelSource
from core.messages import EngineOutput, EngineRequest
from core.parallel.layout import ParallelLayout
from core.plugins import PlatformEntry, Registry
from core.settings import EngineSettings

log = logging.getLogger(__name__)


class ReplicaPool:
    """Routes requests among the replicas, each of which has a supervisor that keeps it running.

    A replica has one scheduler, or with DP attention one on each DP rank. The pool keeps no record
    of requests: each supervisor's journal has those of its replica. When a replica fails, its
    requests move to one that is serving, and the pool fails only with the last replica.
    """

    def __init__(
        self,
        settings: EngineSettings,
        registry: Registry,
        platform: PlatformEntry,
        on_outputs: Callable[[int, list[EngineOutput]], None],
    ) -> None:
        """`on_outputs` is called from any thread, with a replica's index and its outputs. It gets
        an empty list when `failure` is set."""
        self.failure: str | None = None
        """Why the engine has stopped for good, if it has."""
        self._settings, self._on_outputs = settings, on_outputs
        self._launcher, self._closing = open_launcher(settings, platform), threading.Lock()
        self._router: ReplicaRouter | None = None
        self._routing = threading.RLock()  # so that no abort misses a request while it moves
        layout, plugins = ParallelLayout.of(settings), registry.inventory()
        self.supervisors = [
            Supervisor(
                replica,
                settings,
                plugins,
                self._launcher,
                partial(on_outputs, replica),
                partial(self._on_change, replica),
            )
            for replica in range(layout.replicas)
        ]
        self._schedulers = [
            (supervisor, dp_rank)
            for supervisor in self.supervisors
            for dp_rank in range(layout.dp_ranks)
        ]

    @property
    def ready(self) -> bool:
        """Whether a new request would be served now, rather than after a recovery."""
        return not self.failure and self._best_state is ReplicaState.READY

    @property
    def _best_state(self) -> ReplicaState:
        return min(supervisor.state for supervisor in self.supervisors)

    def request_counts(self) -> list[int]:
        """Return the number of requests that each scheduler has."""
        return [supervisor.journal.count(dp_rank) for supervisor, dp_rank in self._schedulers]

    def check_health(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)

    def start(self, source: ModelSource) -> int:
        """Block until every replica is ready, and return the smallest of their max_model_len."""
        for supervisor in self.supervisors:
            supervisor.start(source)
        futures = [supervisor.started for supervisor in self.supervisors]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        replicas, settings = [future.result() for future in futures], self._settings
        _check_alike(replicas)
        pages = [supervisor.started.result().pages for supervisor, _ in self._schedulers]
        self._router = ReplicaRouter(pages, settings.block_size, settings.enable_prefix_caching)
        return min(replica.max_model_len for replica in replicas)

    def add(self, requests: Iterable[EngineRequest]) -> dict[int, int]:
        """Route new requests, and return the index of each one's replica, by its id."""
        with self._routing:
            routed = self._route(new_entries(requests))
        return {e.request.id: each.replica for each, entries in routed.items() for e in entries}

    def abort(self, ids: list[int]) -> None:
        if not ids:
            return
        with self._routing:
            for supervisor in self.supervisors:
                supervisor.journal.abort(ids)
                supervisor.wake()

    def pause(self, ids: list[int], paused: bool) -> None:
        with self._routing:
            for supervisor in self.supervisors:
                supervisor.journal.pause(ids, paused)
                supervisor.wake()

    def call(
        self, command: Command, keep_as: str | None = None, forget: Sequence[str] = ()
    ) -> Results:
        """Run a command on every rank of every replica. Commands run in the order of these calls.

        A replica on which it succeeds drops the kept commands named in `forget`, and keeps this one
        under `keep_as`. After a restart it runs those again before any request, oldest name first.
        """
        call = Call.pack(command)
        with self._routing:
            results = [each.commands.add(call, keep_as, forget) for each in self.supervisors]
        for supervisor in self.supervisors:
            supervisor.wake()
        return gather(results)

    def close(self, reason: str = "The engine was closed.") -> None:
        self._fail(reason)
        if self._closing.acquire(blocking=False):  # never released: only the first call closes
            for supervisor in self.supervisors:
                supervisor.close()
            self._launcher.close()

    def _route(self, prompts: list[list[JournalEntry]]) -> dict[Supervisor, list[JournalEntry]]:
        """Give each prompt, with all its choices, to a scheduler that can serve it soonest."""
        assert self._router
        states = [supervisor.state for supervisor, _ in self._schedulers]
        candidates = [index for index, state in enumerate(states) if state == min(states)]
        counts = self.request_counts()
        routed: defaultdict[Supervisor, list[JournalEntry]] = defaultdict(list)
        for choices in prompts:
            chosen = self._router.choose(choices[0].request, counts, candidates)
            counts[chosen] += len(choices)
            supervisor, dp_rank = self._schedulers[chosen]
            for entry in choices:
                entry.dp_rank = dp_rank
            routed[supervisor] += choices
        for supervisor, entries in routed.items():
            supervisor.journal.add(entries)
            supervisor.wake()
        return routed

    def _on_change(self, replica: int) -> None:
        """After a replica's state has changed, move requests to where they can be served sooner."""
        changed = self.supervisors[replica]
        if changed.state is ReplicaState.STOPPED:
            if self._best_state is ReplicaState.STOPPED or not self._launcher.can_restart:
                self._fail(changed.failure)
                return
            log.error("Serving on without replica %d. %s", replica, printable(changed.failure))
        if not self._router:
            return
        with self._routing:
            for index, (supervisor, _) in enumerate(self._schedulers):
                if supervisor.state >= ReplicaState.UNAVAILABLE:
                    self._router.forget(index)
            for supervisor in self.supervisors:
                if supervisor.state <= max(self._best_state, ReplicaState.RECOMPUTING):
                    continue
                # Suspects would endanger a healthy replica, so they stay where they can be tried.
                cannot_run = supervisor.state is ReplicaState.STOPPED or supervisor.failed_starts
                if moved := supervisor.journal.hand_over(suspects_too=bool(cannot_run)):
                    count = sum(map(len, moved))
                    log.info("Moving %d requests away from replica %d.", count, supervisor.replica)
                    self._route(moved)

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._on_outputs(0, [])


def _check_alike(replicas: list[Ready]) -> None:
    """An answer must not depend on which replica gives it, so devices and kernels must match."""
    first, *others = ({"the device": replica.device} | replica.kernels for replica in replicas)
    for index, other in enumerate(others, 1):
        for key, expected in first.items():
            if other.get(key) != expected:
                raise StartupError(
                    f"For {key}, copy {index} of the model has {other.get(key)}, and copy 0 has "
                    f"{expected}. Make the hosts alike, or choose with --kernel."
                )
