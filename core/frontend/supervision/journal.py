"""The record from which a replica's requests are resumed after a crash or a pause.

A request may itself be the cause of a crash. So after one, every request that may have been running
is quarantined: each runs alone for a few steps before the others go on. A request that crashes the
engine twice in a row while it runs alone is failed.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from core.messages import EngineOutput, EngineRequest, ResumeState

_QUARANTINE_STEPS = 3  # more than can be in flight at once
_MAX_CONSECUTIVE_CRASHES = 2
_MAX_TOTAL_CRASHES = 4  # for a request that gets through quarantine each time, and crashes later


@dataclass(eq=False)
class _Entry:
    """A request, with everything that the engine has returned for it so far."""

    request: EngineRequest
    dp_rank: int
    output_tokens: list[int] = field(default_factory=list)
    num_prompt_logprobs: int = 0
    cached_tokens: int = -1
    submission_id: int | None = None
    """Its id inside the engine, or None while it is not there. Each submission gets a new id, so a
    late output from an earlier submission is never mistaken for a current one."""
    quarantine_steps_left: int = 0
    consecutive_crashes: int = 0
    total_crashes: int = 0
    """Both counts include only crashes during which it was the sole running request."""
    paused: bool = False


class RequestJournal:
    """Owns the requests of one replica: which DP rank has each, and how far it has got.

    The front end adds, aborts and pauses requests from its own thread. The supervisor's thread
    takes the resulting messages for the engine, and records the engine's outputs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[int, _Entry] = {}
        self._counts = Counter[int]()  # of entries, by DP rank
        # An entry is submitted, pending, or else paused. A quarantined one is also in that queue.
        self._submitted: dict[int, _Entry] = {}  # by submission id
        self._pending: dict[int, _Entry] = {}
        self._quarantined: dict[int, _Entry] = {}
        self._pending_aborts: defaultdict[int, list[int]] = defaultdict(list)  # by DP rank
        self._ranks_with_vocabulary: set[int] = set()
        self._submission_ids = itertools.count()

    @property
    def has_submitted(self) -> bool:
        return bool(self._submitted)

    @property
    def has_quarantined(self) -> bool:
        return bool(self._quarantined)

    def __len__(self) -> int:
        return len(self._entries)

    def count(self, dp_rank: int) -> int:
        return self._counts[dp_rank]

    def add(self, requests: Iterable[tuple[EngineRequest, int]]) -> None:
        """Enter requests, each with its DP rank. They are submitted together."""
        with self._lock:
            for request, dp_rank in requests:
                self._entries[request.id] = self._pending[request.id] = _Entry(request, dp_rank)
                self._counts[dp_rank] += 1

    def abort(self, request_ids: Iterable[int]) -> None:
        """Ids that have finished, or that belong to another replica, are ignored."""
        with self._lock:
            for request_id in request_ids:
                if entry := self._entries.get(request_id):
                    self._withdraw(entry)
                    self._remove(entry)

    def pause(self, request_ids: Iterable[int], paused: bool) -> None:
        """A paused request leaves the engine, and later resumes as it would after a crash."""
        with self._lock:
            for request_id in request_ids:
                entry = self._entries.get(request_id)
                if entry and entry.paused != paused and request_id not in self._quarantined:
                    entry.paused = paused
                    self._withdraw(entry)
                    if paused:
                        self._pending.pop(request_id, None)
                    else:
                        self._pending[request_id] = entry

    def take_pending(self) -> tuple[dict[int, list[int]], dict[int, list[EngineRequest]]]:
        """Return what to send to each DP rank: the submission ids to abort, then the requests."""
        with self._lock:
            if self._quarantined:
                due = [next(iter(self._quarantined.values()))]
            else:
                due = list(self._pending.values())
            requests = defaultdict(list)
            for entry in due:
                if entry.submission_id is None:
                    requests[entry.dp_rank].append(self._submit(entry))
            aborts, self._pending_aborts = self._pending_aborts, defaultdict(list)
            return aborts, requests

    def record(self, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Return the outputs that are not stale, with submission ids replaced by request ids."""
        current = []
        with self._lock:
            for output in outputs:
                if not (entry := self._submitted.get(output.id)):
                    continue
                output.id, entry.cached_tokens = entry.request.id, output.cached_tokens
                entry.output_tokens += output.tokens
                entry.num_prompt_logprobs += len(output.prompt_logprobs or ())
                current.append(output)
                if output.finish_reason:
                    self._remove(entry)
                elif entry.quarantine_steps_left and output.tokens:
                    self._count_quarantine_step(entry)
        return current

    def record_crash(self, max_num_seqs: int) -> list[EngineOutput]:
        """Make every request pending again. Returns the final output of one that is now failed."""
        with self._lock:
            lost = sorted(
                self._submitted.values(), key=lambda e: (e.request.priority, e.submission_id)
            )
            self._pending_aborts.clear()
            self._submitted.clear()
            self._ranks_with_vocabulary.clear()
            for entry in lost:
                entry.submission_id = None
            self._pending = {key: entry for key, entry in self._entries.items() if not entry.paused}
            if len(lost) == 1 and self._count_crash(entry := lost[0]):
                self._remove(entry)
                return [EngineOutput(entry.request.id, [], max(entry.cached_tokens, 0), 0, "error")]

            # Of the requests with no output yet, only the first max_num_seqs can have been running.
            unstarted = Counter[int]()
            for entry in lost:
                unstarted[entry.dp_rank] += not entry.output_tokens
                if entry.output_tokens or unstarted[entry.dp_rank] <= max_num_seqs:
                    entry.quarantine_steps_left = _QUARANTINE_STEPS
                    self._quarantined[entry.request.id] = entry
            return []

    def _submit(self, entry: _Entry) -> EngineRequest:
        entry.submission_id = next(self._submission_ids)
        self._submitted[entry.submission_id] = self._pending.pop(entry.request.id)
        resume = ResumeState(
            list(entry.output_tokens), entry.num_prompt_logprobs, entry.cached_tokens
        )
        request = replace(entry.request, id=entry.submission_id, resume=resume)
        if request.vocabulary:  # the grammar vocabulary is large, so each rank is sent it once
            if entry.dp_rank in self._ranks_with_vocabulary:
                return replace(request, vocabulary=None)
            self._ranks_with_vocabulary.add(entry.dp_rank)
        return request

    def _count_crash(self, entry: _Entry) -> bool:
        """Return whether the request has now crashed the engine too often."""
        entry.consecutive_crashes += 1
        entry.total_crashes += 1
        return (
            entry.consecutive_crashes == _MAX_CONSECUTIVE_CRASHES
            or entry.total_crashes == _MAX_TOTAL_CRASHES
        )

    def _count_quarantine_step(self, entry: _Entry) -> None:
        entry.quarantine_steps_left -= 1
        if not entry.quarantine_steps_left:
            entry.consecutive_crashes = 0
            del self._quarantined[entry.request.id]
            if self._quarantined:  # the next one must run alone too
                self._withdraw(entry)
                self._pending[entry.request.id] = entry

    def _withdraw(self, entry: _Entry) -> None:
        """Take a request out of the engine, if it is there."""
        if entry.submission_id is not None:
            self._pending_aborts[entry.dp_rank].append(entry.submission_id)
            del self._submitted[entry.submission_id]
            entry.submission_id = None

    def _remove(self, entry: _Entry) -> None:
        if entry.submission_id is not None:
            del self._submitted[entry.submission_id]
        for table in (self._entries, self._pending, self._quarantined):
            table.pop(entry.request.id, None)
        self._counts[entry.dp_rank] -= 1
