"""What a replica's live requests have been given so far, which is all it takes to resume them.

After a crash, each request that may have been running is a suspect, and runs alone for a few steps
before the rest go on. One that the engine dies with, alone, twice running, is failed.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from core.messages import EngineOutput, EngineRequest, ResumeState

_PROBATION = 3  # steps, which is more than can have been in flight
_STRIKES = 2
_CRASHES = 4  # for one that gets a little further each time


@dataclass(eq=False)
class _Entry:
    request: EngineRequest
    lane: int
    output: list[int] = field(default_factory=list)
    scored: int = 0
    cached_tokens: int = -1
    ticket: int | None = None
    """Its id in the engine, new for each submission, so that no stale update is taken for its."""
    probation: int = 0
    strikes: int = 0
    crashes: int = 0
    paused: bool = False


class RequestJournal:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._running: dict[int, _Entry] = {}  # by ticket
        self._held: dict[int, _Entry] = {}
        self._suspects: dict[int, _Entry] = {}
        self._withdrawn: defaultdict[int, list[int]] = defaultdict(list)
        self._have_lexicon: set[int] = set()  # lanes
        self._tickets = itertools.count()

    @property
    def working(self) -> bool:
        return bool(self._running)

    @property
    def suspicious(self) -> bool:
        return bool(self._suspects)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, request: EngineRequest, lane: int) -> None:
        self._entries[request.id] = self._held[request.id] = _Entry(request, lane)

    def abort(self, request_id: int) -> None:
        if entry := self._entries.get(request_id):
            self._withdraw(entry)
            self._forget(entry)

    def pause(self, request_ids: list[int], paused: bool) -> None:
        """A paused request holds nothing in the engine. It resumes as it would after a crash."""
        for request_id in request_ids:
            entry = self._entries.get(request_id)
            if entry and entry.paused != paused and request_id not in self._suspects:
                entry.paused = paused
                self._withdraw(entry)
                if paused:
                    self._held.pop(request_id, None)
                else:
                    self._held[request_id] = entry

    def due(self) -> tuple[dict[int, list[int]], dict[int, list[EngineRequest]]]:
        """By lane: the tickets to abort, and then the requests to add."""
        added = defaultdict(list)
        for entry in list(
            itertools.islice(self._suspects.values(), 1) if self._suspects else self._held.values()
        ):
            if entry.ticket is None:
                entry.ticket = next(self._tickets)
                self._running[entry.ticket] = self._held.pop(entry.request.id)
                progress = ResumeState(list(entry.output), entry.scored, entry.cached_tokens)
                request = replace(entry.request, id=entry.ticket, progress=progress)
                if request.lexicon and entry.lane in self._have_lexicon:
                    request = replace(request, lexicon=None)
                elif request.lexicon:
                    self._have_lexicon.add(entry.lane)
                added[entry.lane].append(request)
        withdrawn, self._withdrawn = self._withdrawn, defaultdict(list)
        return withdrawn, added

    def apply(self, updates: list[EngineOutput]) -> list[EngineOutput]:
        """Returns those that are current, under their requests' own ids."""
        current = []
        for update in updates:
            if not (entry := self._running.get(update.id)):
                continue
            update.id, entry.cached_tokens = entry.request.id, update.cached_tokens
            entry.output += update.tokens
            entry.scored += len(update.prompt_logprobs or ())
            current.append(update)
            if update.finish_reason:
                self._forget(entry)
            elif entry.probation and update.tokens:
                self._serve_probation(entry)
        return current

    def crashed(self, max_num_seqs: int) -> list[EngineOutput]:
        """Take everything back. Returns the end of a request that is given up on, if any."""
        running = sorted(self._running.values(), key=lambda e: (e.request.priority, e.ticket))
        self._withdrawn.clear()
        self._running.clear()
        self._have_lexicon.clear()
        for entry in running:
            entry.ticket = None
        self._held = {key: entry for key, entry in self._entries.items() if not entry.paused}
        if len(running) == 1:
            (entry,) = running
            entry.strikes += 1
            entry.crashes += 1
            if entry.strikes == _STRIKES or entry.crashes == _CRASHES:
                self._forget(entry)
                return [EngineOutput(entry.request.id, [], max(entry.cached_tokens, 0), 0, "error")]

        waiting = defaultdict[int, int](int)
        for entry in running:
            waiting[entry.lane] += not entry.output
            if entry.output or waiting[entry.lane] <= max_num_seqs:  # or it had no row yet
                entry.probation = _PROBATION
                self._suspects[entry.request.id] = entry
        return []

    def _serve_probation(self, entry: _Entry) -> None:
        entry.probation -= 1
        if not entry.probation:
            entry.strikes = 0
            del self._suspects[entry.request.id]
            if self._suspects:
                self._withdraw(entry)
                self._held[entry.request.id] = entry

    def _withdraw(self, entry: _Entry) -> None:
        if entry.ticket is not None:
            self._withdrawn[entry.lane].append(entry.ticket)
            del self._running[entry.ticket]
            entry.ticket = None

    def _forget(self, entry: _Entry) -> None:
        self._running.pop(-1 if entry.ticket is None else entry.ticket, None)
        for table in (self._entries, self._held, self._suspects):
            table.pop(entry.request.id, None)
