"""Continuous batching.

`plan` may run ahead of `commit`, so a request that ends or is preempted can still be part of a step
in flight. It keeps its row and pages until its last step returns; `_settle` alone frees them.
"""

import bisect
import heapq
import itertools
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from core.messages import EngineOutput, EngineRequest, SchedulerStats
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.request import Request, State
from core.step.schedule import Admission, PromptLogprobsSpan, SchedulerOutput, StepResult

if TYPE_CHECKING:
    from core.scheduler.grammar import GrammarMatcher


@dataclass
class _Step:
    budget: int
    plan: SchedulerOutput = field(default_factory=SchedulerOutput)
    entries: list[tuple[Request, int, bool]] = field(default_factory=list)
    """Each request, how much of it is computed after this step, and whether it samples."""


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        lookahead: int = 0,
        stages: int = 1,
    ) -> None:
        """`lookahead` is the most tokens beyond one that a step may give a request."""
        self._lookahead, self._stages = lookahead, stages
        self.cache = cache
        self.preemptions = 0
        self._budget = max_num_batched_tokens
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._requests: dict[int, Request] = {}  # all but the finished
        self._waiting: list[Request] = []  # a heap; aborted ones are dropped as they surface
        self._running: list[Request] = []  # most urgent first
        self._leaving: set[Request] = set()  # no longer running, but still in flight
        self._in_flight: deque[_Step] = deque()
        self._arrivals = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight)

    @property
    def load(self) -> SchedulerStats:
        pool = self.cache.pool
        return SchedulerStats(len(self._running), pool.size - pool.free, self.preemptions)

    def add(self, new: EngineRequest, guide: "GrammarMatcher | None" = None) -> None:
        request = self._requests[new.id] = Request(new, next(self._arrivals), guide)
        heapq.heappush(self._waiting, request)

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self._finish(request)

    def schedule(self) -> SchedulerOutput | None:
        """Decodes first, so that streams keep flowing; then prefills, with what budget is left."""
        step = _Step(self._budget)
        starved = self._plan_decodes(step)
        self._plan_prefills(step, admitting=not starved)
        if not step.entries:
            return None
        self._in_flight.append(step)
        return step.plan

    def commit(self, result: StepResult) -> list[EngineOutput]:
        """Take the result of the oldest step in flight."""
        updates, finished, page = [], State.FINISHED, self.cache.page_size
        detailed = result.logprobs or result.prompt_logprobs or result.drafted
        for entry, (request, computed, sampled) in enumerate(self._in_flight.popleft().entries):
            request.steps_in_flight -= 1
            request.drawing -= sampled
            if request.state is not finished:
                sequence, tokens = request.sequence, result.tokens.get(entry) or []
                kept, reason = request.extend(tokens, computed)
                if kept:
                    request.planned += kept - 1  # accepted drafts were computed too
                    computed = len(sequence.tokens) - 1
                if computed // page > sequence.published:
                    self.cache.publish(sequence, computed)
                update = EngineOutput(request.id, tokens, request.cached_tokens, request.queued)
                if detailed:
                    result.add_details(update, entry, kept)
                if reason:
                    update.tokens, update.finish_reason = tokens[:kept], reason
                    update.fault = request.guide.fault if request.guide else None
                    self._finish(request)
                if kept or reason or update.prompt_logprobs:
                    updates.append(update)
            if self._leaving and request in self._leaving:
                self._settle(request)
        return updates

    def _plan_decodes(self, step: _Step) -> bool:
        """Returns whether a request had to wait for pages."""
        share = -(-len(self._running) // self._stages)  # so that every stage has a batch
        most, starved = min(share, step.budget), False
        for request in self._running:  # whose end a preemption may take away
            sequence, drawing = request.sequence, request.drawing
            known = len(sequence.tokens) + drawing
            # Is a drawn token next to run? The last of the output never is.
            if not request.prefill_len <= request.planned < known < request.end:
                continue
            # A grammar's next mask depends on the token in flight, and a pipeline's first stage
            # learns that token only once its step has returned.
            if drawing and (request.guide or self._stages > 1):
                continue
            full = self._lookahead or known > len(sequence.pages) * self.cache.page_size
            if full and not self._grow(request, step):
                starved = True
                continue
            self._enter(request, step, 1, True)
            if len(step.entries) == most:
                break
        return starved

    def _plan_prefills(self, step: _Step, admitting: bool) -> None:
        """Serve begun and waiting prompts together, in order of urgency."""
        begun = deque(r for r in self._running if r.planned < r.prefill_len)
        deferred: list[Request] = []
        while step.budget:
            while self._waiting and self._waiting[0].state is State.FINISHED:
                heapq.heappop(self._waiting)
            if admitting and self._waiting and (not begun or self._waiting[0] < begun[0]):
                request = heapq.heappop(self._waiting)
                matched, computing = self.cache.match(request.sequence, request.reusable)
                if computing and self._is_as_urgent(computing, request):
                    deferred.append(request)  # its prefix is on the way: wait, and share it
                    admitting = len(deferred) < len(self._free_rows)
                elif self._admit(request, matched, step):
                    self._prefill(request, step)
                else:
                    deferred.append(request)
                    admitting = False  # nobody overtakes, or a long prompt would never run
            elif begun:
                if (request := begun.popleft()).state is State.RUNNING:
                    self._prefill(request, step)
            else:
                break
        for request in deferred:
            heapq.heappush(self._waiting, request)

    def _is_as_urgent(self, sequence: object, request: Request) -> bool:
        return any(r.sequence is sequence and r.priority <= request.priority for r in self._running)

    def _admit(self, request: Request, matched: list[int], step: _Step) -> bool:
        """Give it a row, and pages for all its tokens: a prefill never runs out midway."""
        sequence, reach = request.sequence, request.reach(self._lookahead)
        while not (self._free_rows and self.cache.admit(sequence, matched, reach)):
            if self._leaving or not self._running or self._running[-1].priority <= request.priority:
                return False
            self._preempt_last()
        request.state, request.row = State.RUNNING, self._free_rows.pop()
        request.prefill_len = len(sequence.tokens)
        request.planned = len(matched) * self.cache.page_size
        if request.cached_tokens < 0:
            request.cached_tokens = request.planned
            request.queued = time.monotonic() - request.arrived
        bisect.insort(self._running, request)
        step.plan.admissions.append(
            Admission(
                row=request.row,
                tokens=list(sequence.tokens),
                prompt_len=request.prompt_len,
                computed=request.planned,
                pages=list(sequence.pages),
                sampling=request.sampling,
            )
        )
        return True

    def _grow(self, request: Request, step: _Step) -> bool:
        """Find room for its next token, preempting the least urgent, which may be itself."""
        pages = request.sequence.pages
        had, reach = len(pages), request.reach(self._lookahead)
        if reach <= had * self.cache.page_size:
            return True
        while not self.cache.grow(request.sequence, reach):
            if self._leaving:  # pages come back with the next commit
                return False
            if self._preempt_last() is request:
                return False
        for index in range(had, len(pages)):
            step.plan.new_pages.append((request.row, index, pages[index]))
        return True

    def _prefill(self, request: Request, step: _Step) -> None:
        start = request.planned
        end = min(request.prefill_len, start + step.budget)
        if (scorable := min(end, request.prompt_len - 1) - request.unscored) > 0:
            entry, top = len(step.entries), request.sampling.prompt_logprobs or 0
            step.plan.scorings.append(
                PromptLogprobsSpan(entry, request.unscored - start, scorable, top)
            )
            request.unscored += scorable
        sampled = end == request.prefill_len and request.sampling.max_tokens > 0
        self._enter(request, step, end - start, sampled)

    def _enter(self, request: Request, step: _Step, count: int, sampled: bool) -> None:
        plan = step.plan
        request.planned = end = request.planned + count
        request.steps_in_flight += 1
        if (reach := end + 1 + self._lookahead * (request.drawing + 2)) > plan.longest:
            plan.longest = reach
        if sampled:
            request.drawing += 1
            if request.guide:
                plan.masks[len(plan.sampled)] = request.guide.mask()
            plan.sampled.append(len(plan.rows))
        plan.rows.append(request.row)
        plan.counts.append(count)
        step.budget -= count
        step.entries.append((request, end, sampled))

    def _preempt_last(self) -> Request:
        request = self._running.pop()
        request.state = State.PREEMPTED
        self.preemptions += 1
        self._settle(request)
        return request

    def _finish(self, request: Request) -> None:
        del self._requests[request.id]
        was, request.state = request.state, State.FINISHED
        if was is State.RUNNING:
            del self._running[bisect.bisect_left(self._running, request)]
            self._settle(request)

    def _settle(self, request: Request) -> None:
        """Free the row and pages of a request that has stopped running, once no step uses them."""
        if request.steps_in_flight:
            self._leaving.add(request)
            return
        self._leaving.discard(request)
        self.cache.release(request.sequence)
        self._free_rows.append(request.row)
        if request.state is State.PREEMPTED:
            request.state = State.WAITING
            heapq.heappush(self._waiting, request)
