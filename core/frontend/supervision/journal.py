"""The record from which a replica's requests are resumed after a crash or a pause."""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from core.frontend.supervision.quarantine import CrashHistory, Quarantine
from core.messages import EngineOutput, EngineRequest, ResumeState


@dataclass(eq=False, slots=True)
class JournalEntry:
    """A request, with everything that an engine has returned for it so far."""

    request: EngineRequest
    history: CrashHistory
    """It is shared by the choices of one prompt."""
    dp_rank: int = 0
    output_tokens: list[int] = field(default_factory=list)
    num_prompt_logprobs: int = 0
    cached_tokens: int = -1
    submission_id: int | None = None
    """Its id inside the engine, or None while it is not there. Each submission gets a new id, so a
    late output from an earlier submission is never mistaken for a current one."""
    paused: bool = False


def new_entries(requests: Iterable[EngineRequest]) -> list[list[JournalEntry]]:
    """Return the entries for new requests, in a list for each prompt."""
    prompts: dict[int, list[JournalEntry]] = {}
    for request in requests:
        choices = prompts.setdefault(
            request.id if request.parent_id is None else request.parent_id, []
        )
        choices.append(JournalEntry(request, choices[0].history if choices else CrashHistory()))
    return list(prompts.values())


def _by_prompt(entries: Iterable[JournalEntry]) -> dict[CrashHistory, list[JournalEntry]]:
    prompts = defaultdict(list)
    for entry in entries:
        prompts[entry.history].append(entry)
    return prompts


class RequestJournal:
    """Owns the requests of one replica: which DP rank has each, and how far it has got.

    The front end adds, aborts and pauses requests from its own thread. The supervisor's thread
    takes the resulting messages for the engine, and records the engine's outputs.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._entries: dict[int, JournalEntry] = {}
        self._counts = Counter[int]()  # of entries, by DP rank
        # An entry is submitted, pending, or else paused.
        self._submitted: dict[int, JournalEntry] = {}  # by submission id
        self._pending: dict[int, JournalEntry] = {}
        self._quarantine = Quarantine()
        self._recomputing: set[int] = set()
        self._pending_aborts: defaultdict[int, list[int]] = defaultdict(list)  # by DP rank
        self._ranks_with_vocabulary: set[int] = set()
        self._submission_ids = itertools.count()

    @property
    def has_submitted(self) -> bool:
        return bool(self._submitted)

    @property
    def in_quarantine(self) -> bool:
        return bool(self._quarantine)

    @property
    def is_recomputing(self) -> bool:
        """Whether a request that was running at the last crash has had no token since."""
        return bool(self._recomputing)

    def __len__(self) -> int:
        return len(self._entries)

    def count(self, dp_rank: int) -> int:
        return self._counts[dp_rank]

    def add(self, entries: Iterable[JournalEntry]) -> None:
        """Enter requests, which are submitted together. They may come from another journal."""
        with self._lock:
            for entry in entries:
                self._entries[entry.request.id] = entry
                self._counts[entry.dp_rank] += 1
                if not entry.paused:
                    self._pending[entry.request.id] = entry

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
                if entry and entry.paused != paused:
                    entry.paused = paused
                    self._withdraw(entry)
                    if paused:
                        self._stop_waiting_for(entry)
                    else:
                        self._pending[request_id] = entry

    def hand_over(self, suspects_too: bool) -> list[list[JournalEntry]]:
        """Remove and return, by prompt, the requests that another replica can take."""
        with self._lock:
            prompts = [
                choices
                for history, choices in _by_prompt(self._entries.values()).items()
                if (suspects_too or not history.is_suspect)
                and all(entry.submission_id is None for entry in choices)
            ]
            for entry in itertools.chain(*prompts):
                self._remove(entry)
            for choices in prompts:  # nothing would reset this, now that no steps are counted
                choices[0].history.crashes_alone_since_progress = 0
            return prompts

    def take_pending(self) -> tuple[dict[int, list[int]], dict[int, list[EngineRequest]]]:
        """Return what to send to each DP rank: the submission ids to abort, then the requests."""
        with self._lock:
            due = list(self._pending.values())
            if group := self._quarantine.current_group():
                due = [entry for entry in due if entry.history in group]
                for entry in [e for e in self._submitted.values() if e.history not in group]:
                    self._withdraw(entry)
                    self._pending[entry.request.id] = entry
            requests = defaultdict(list)
            for entry in due:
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
                elif (entry.history.steps_left or self._recomputing) and output.tokens:
                    entry.history.count_step(output.id)
                    self._recomputing.discard(output.id)
        return current

    def withdraw_all(self) -> None:
        """Make every submitted request pending again, because the engine is gone."""
        with self._lock:
            for entry in self._submitted.values():
                entry.submission_id = None
            self._submitted.clear()
            self._pending_aborts.clear()
            self._ranks_with_vocabulary.clear()
            self._pending = {key: entry for key, entry in self._entries.items() if not entry.paused}

    def record_crash(self, max_num_seqs: int, running: Sequence[int]) -> list[EngineOutput]:
        """Withdraw every request. Returns the final outputs of a prompt that is now failed.

        `running` is how many requests each DP rank last reported as running.
        """
        with self._lock:
            lost = sorted(
                self._submitted.values(), key=lambda e: (e.request.priority, e.request.id)
            )
            self.withdraw_all()
            for dp_rank, count in enumerate(running):
                started = [e.request.id for e in lost if e.dp_rank == dp_rank and e.output_tokens]
                self._recomputing.update(started[:count])

            prompts, unstarted, queued = _by_prompt(lost), Counter[int](), set()
            for history, choices in prompts.items():
                if not any(entry.output_tokens for entry in choices):
                    unstarted[dp_rank := choices[0].dp_rank] += 1
                    if unstarted[dp_rank] > max_num_seqs:
                        queued.add(history)
            ids = {
                key: [e.request.id for e in each[:max_num_seqs]] for key, each in prompts.items()
            }
            guilty = self._quarantine.record_crash(ids, queued)
            failed = [entry for entry in self._entries.values() if entry.history is guilty]
            for entry in failed:
                self._remove(entry)
            return [
                EngineOutput(e.request.id, [], max(e.cached_tokens, 0), 0, "error") for e in failed
            ]

    def _submit(self, entry: JournalEntry) -> EngineRequest:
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

    def _withdraw(self, entry: JournalEntry) -> None:
        """Take a request out of the engine, if it is there."""
        if entry.submission_id is not None:
            self._pending_aborts[entry.dp_rank].append(entry.submission_id)
            del self._submitted[entry.submission_id]
            entry.submission_id = None

    def _stop_waiting_for(self, entry: JournalEntry) -> None:
        """Expect no further step of a request, so that recovery can end without it."""
        self._pending.pop(entry.request.id, None)
        self._recomputing.discard(entry.request.id)
        entry.history.steps_left.pop(entry.request.id, None)

    def _remove(self, entry: JournalEntry) -> None:
        if entry.submission_id is not None:
            del self._submitted[entry.submission_id]
        self._stop_waiting_for(entry)
        del self._entries[entry.request.id]
        self._counts[entry.dp_rank] -= 1
