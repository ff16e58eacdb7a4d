"""Continuous batching, with chunked prefill and preemption."""

import bisect
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from msgspec.structs import replace

from core.messages import EngineOutput, EngineRequest, SchedulerStats
from core.scheduler.adapter_slots import AdapterSlots
from core.scheduler.cache_manager import KVCacheManager, PrefixMatch
from core.scheduler.connector_manager import ConnectorManager
from core.scheduler.request import Request, Status
from core.scheduler.sequence import SharedPrompt
from core.scheduler.waiting_queue import WaitingQueue
from core.step.images import overlapping, without_cached_pixels
from core.step.lookahead import max_overrun
from core.step.pages import cdiv
from core.step.schedule import (
    Admission,
    GrammarMasks,
    PromptLogprobsSpan,
    SchedulerOutput,
    StepResult,
)

if TYPE_CHECKING:
    from core.scheduler.grammar import GrammarMatcher

_MAX_ADMITTED_TOKENS = 1 << 18
"""Admission takes host time for each token, cached or not. A step stops admitting at this many."""
_OVERTAKING_REQUESTS = 32
"""How far into the waiting queue a long prefill looks for short ones to share its step with."""


@dataclass
class _Step:
    """The scheduler's record of a step, from `schedule` until `commit`."""

    token_budget: int
    admitted_tokens: int = 0
    output: SchedulerOutput = field(default_factory=SchedulerOutput)
    requests: list[tuple[Request, int, bool]] = field(default_factory=list)
    """Each request, how many of its tokens are computed after this step, and whether it samples."""


class Scheduler:
    """Decides how many tokens of each request run in each step, under one token budget.

    `schedule` may run ahead of `commit`, so a request that finishes or is preempted can still be
    part of a step in flight. It keeps its row and pages until that step has returned.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        lookahead: int = 0,
        stages: int = 1,
        connectors: ConnectorManager | None = None,
        max_loras: int = 1,
        chunked_prefill: bool = True,
    ) -> None:
        """`lookahead` is the most drafts that a request may have in a step. Without
        `chunked_prefill`, every prompt must fit the token budget."""
        self._chunked_prefill = chunked_prefill
        self._lookahead, self._stages = lookahead, stages
        self._max_ahead = max_overrun(lookahead)
        self.cache, self._connectors = cache, connectors
        self.preemptions = 0
        self._token_budget = max_num_batched_tokens
        self._group_names = [str(each.group) for each in cache.allocators]
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._requests: dict[int, Request] = {}  # all but the finished
        self._prompts = WeakValueDictionary[int, SharedPrompt]()  # by parent id
        self._waiting = WaitingQueue()
        self._adapters = AdapterSlots(max_loras)
        self._running: list[Request] = []  # most urgent first
        self._deferred_free: set[Request] = set()  # no longer running, but still in flight
        self._in_flight: deque[_Step] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight)

    @property
    def stats(self) -> SchedulerStats:
        held = [each.held for each in self.cache.allocators]
        by_group = dict(zip(self._group_names, held, strict=True))
        connectors = self._connectors.stats() if self._connectors else {}
        return SchedulerStats(
            len(self._running),
            held[0],
            self.preemptions,
            by_group,
            connectors,
            self._adapters.names(),
        )

    def add(self, new: EngineRequest, grammar: "GrammarMatcher | None" = None) -> None:
        prompt = SharedPrompt(new.prompt, new.salt, images=new.images)
        if new.parent_id is not None:
            prompt = self._prompts.setdefault(new.parent_id, prompt)
        request = self._requests[new.id] = Request(new, prompt, grammar)
        self._waiting.add(request)
        self._adapters.add(request)
        if self._connectors:
            self._connectors.add(request, new)

    def abort(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self._finish(request)

    def abort_users_of(self, adapter_digest: str) -> None:
        for request in list(self._requests.values()):
            if request.adapter and request.adapter.digest == adapter_digest:
                self._finish(request)

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if no request can run now."""
        if not (step := self._recovery_step() or self._regular_step()):
            return None
        self._in_flight.append(step)
        return step.output

    def grammar_masks(self, drafts: int) -> GrammarMasks:
        """The masks of the step that was scheduled last, which verifies so many drafts.

        The earlier steps of its requests must have been committed.
        """
        step, masks = self._in_flight[-1], {}
        for sample_index in step.output.guided:
            request = step.requests[step.output.sampled[sample_index]][0]
            if request.grammar and request.status is not Status.FINISHED:
                masks[sample_index] = request.grammar.masks(drafts)
        return GrammarMasks(masks)

    def commit(self, result: StepResult) -> list[EngineOutput]:
        """Apply the result of the oldest step in flight, and return what it added to requests."""
        outputs, page_size = [], self.cache.page_size
        finished = Status.FINISHED  # looked up once, since this loop is the host's hottest
        detailed = result.has_details
        for index, (request, computed, sampled) in enumerate(self._in_flight.popleft().requests):
            request.steps_in_flight -= 1
            request.pending_outputs -= sampled
            if request.status is not finished:
                sequence, tokens = request.sequence, result.tokens.get(index) or []
                kept, reason = request.extend(tokens, computed)
                if kept:
                    request.scheduled_tokens += kept - 1  # accepted drafts were computed too
                    computed = sequence.length - 1
                if computed // page_size > sequence.published_pages:
                    self._publish(request, computed)
                output = EngineOutput(request.id, tokens, request.cached_tokens, request.queue_time)
                if detailed:
                    result.add_details(output, index, kept)
                    if request.grammar:
                        request.grammar.drafts = result.guided_drafts.get(index, [])
                if reason:
                    output.tokens, output.finish_reason = tokens[:kept], reason
                    output.grammar_error = request.grammar.error if request.grammar else None
                    self._finish(request, output)
                if kept or reason or output.prompt_logprobs:
                    outputs.append(output)
            if self._deferred_free and request in self._deferred_free:
                self._free(request)
        return outputs

    def _publish(self, request: Request, computed: int) -> None:
        start = request.sequence.published_pages
        self.cache.commit(request.sequence, computed)
        if self._connectors:
            self._connectors.published(request, start)

    def _regular_step(self) -> _Step | None:
        """Decodes come first, so that streams keep flowing. Prefills get the remaining budget."""
        step = _Step(self._token_budget)
        starved = self._schedule_decodes(step)
        self._schedule_prefills(step, admitting=not starved)
        return step if step.requests else None

    def _recovery_step(self) -> _Step | None:
        """Prefills alone, while a resumed request is next in line and only resumed ones run.

        That is so after a restart. Their decodes would delay every request that has yet to resume,
        and every new one. A healthy replica's own streams never wait for requests that moved to it.
        """
        waiting = self._waiting.requests
        if not (waiting and waiting[0].awaits_resumption):
            return None
        if not all(request.resumed for request in self._running):
            return None
        if not self._adapters.admits(waiting[0]):  # only their decodes can free a slot
            return None
        step = _Step(self._token_budget)
        self._schedule_prefills(step, admitting=True)
        return step if step.requests else None

    def _schedule_decodes(self, step: _Step) -> bool:
        """Add a token for each request that can decode. Returns whether any lacked pages."""
        per_stage = cdiv(len(self._running), self._stages)  # so that every stage has a batch
        most, starved = min(per_stage, step.token_budget), False
        for request in self._running:  # _grow_decode may preempt, which pops from this list's end.
            sequence, pending = request.sequence, request.pending_outputs
            length = sequence.length + pending
            if request.scheduled_tokens < request.prefill_len:
                continue
            # Its newest token may be scheduled already, or be the last that it may generate.
            if request.scheduled_tokens >= length or length >= request.max_len:
                continue
            # A pipeline's first stage learns the token in flight only once its step has returned.
            if pending and self._stages > 1:
                continue
            if (self._lookahead or length > sequence.capacity) and not self._grow_decode(
                request, step
            ):
                starved = True
                continue
            self._add_to_step(request, step, 1)
            if len(step.requests) == most:
                break
        return starved

    def _schedule_prefills(self, step: _Step, admitting: bool) -> None:
        """Serve partly computed and waiting prompts together, in order of urgency."""
        partial = deque(r for r in self._running if r.scheduled_tokens < r.prefill_len)
        waiting, skipped = self._waiting.requests, 0
        kept_rows = 0  # for the skipped requests that wait only for a prefix
        while step.token_budget:
            can_admit = admitting and skipped < len(waiting)
            if can_admit and (not partial or waiting[skipped] < partial[0]):
                request = waiting[skipped]
                if not self._adapters.admits(request):
                    skipped, admitting = skipped + 1, bool(self._free_rows)
                    continue
                if not (match := self._match(request)):
                    skipped, kept_rows = skipped + 1, kept_rows + 1
                    admitting = kept_rows < len(self._free_rows)
                    continue
                if not self._admit(request, match, step):
                    # Unless it has its pages, admit nothing behind it: a long prompt would starve.
                    admitting = bool(self._connectors and self._connectors.is_loading(request))
                    continue
            elif not partial:
                break
            elif (request := partial.popleft()).status is not Status.RUNNING:
                continue
            if request.prefill_left > self._token_budget:
                self._share_step(request, partial, step, admitting)
            if not self._schedule_chunk(request, step):
                break  # likewise, so that it does not starve

    def _share_step(
        self, long: Request, partial: deque[Request], step: _Step, admitting: bool
    ) -> None:
        """Let short prefills overtake a long one, the shortest first, in half of its budget.

        A short one has the same priority, and under half as many tokens left to compute. It then
        gains more time than the long one loses. One that was preempted waits its turn, or the two
        could take the same pages from each other for ever.
        """
        left = {r: r.prefill_left for r in partial if r.status is Status.RUNNING}
        if admitting and self._free_rows:
            for request in self._waiting.requests[:_OVERTAKING_REQUESTS]:
                if request.never_admitted and long < request and (match := self._match(request)):
                    left[request] = request.sequence.length - match.hit_pages * self.cache.page_size
        short = [r for r in left if r.priority == long.priority and 2 * left[r] < long.prefill_left]
        reserved = min(step.token_budget, max(cdiv(step.token_budget, 2), long.smallest_chunk))
        step.token_budget -= reserved
        for request in sorted(short, key=left.__getitem__):
            if not step.token_budget:
                break
            if request in partial:
                partial.remove(request)
            elif match := self._match(request):  # again, since an admission may evict pages
                self._admit(request, match, step)
            if request.status is Status.RUNNING:
                self._schedule_chunk(request, step)
        step.token_budget += reserved

    def _match(self, request: Request) -> PrefixMatch | None:
        """A waiting request's prefix hit, or None if it should wait for a longer one, which a
        request at least as urgent is computing or a connector is loading."""
        match = self.cache.match(request.sequence, request.reusable_tokens)
        waits = match.in_progress and any(
            r.sequence is match.in_progress and r.priority <= request.priority
            for r in self._running
        )
        if waits:
            return None
        return self._connectors.match(request, match) if self._connectors else match

    def _admit(self, request: Request, match: PrefixMatch, step: _Step) -> bool:
        """Give a request a row and pages, preempting requests of lower priority if need be.

        If some of its prefix is elsewhere, this only starts the load, and the request waits on.
        """
        if step.admitted_tokens >= _MAX_ADMITTED_TOKENS or not self._adapters.admits(request):
            return False
        if not self._chunked_prefill and request.sequence.length > step.token_budget:
            return False
        request.awaits_resumption = False  # even if there is no room, which only decodes can make
        sequence, cached = request.sequence, match.hit_pages * self.cache.page_size
        request.prefill_len, request.scheduled_tokens = sequence.length, cached
        if (smallest := request.smallest_chunk) > step.token_budget:
            return False
        # It starts only if there is room to fill a window, or it would soon stall.
        first_chunk = min(step.token_budget, self.cache.largest_window or step.token_budget)
        length = request.tokens_to_reserve(self._lookahead)
        chunk_length = self._chunk_reservation(request, cached + max(first_chunk, smallest))
        while not (self._free_rows and self._take_pages(request, match, length, chunk_length)):
            least_urgent = self._running[-1].priority if self._running else request.priority
            if self._deferred_free or least_urgent <= request.priority:
                return False
            self._preempt_last()
        if match.needs_load:
            return False
        self._waiting.remove(request)
        sampling = replace(request.sampling, stop_token_ids=frozenset())  # only we need those
        step.admitted_tokens += sequence.length + sum(map(len, sampling.processors.values())) // 4
        request.status, request.row = Status.RUNNING, self._free_rows.pop()
        if request.never_admitted:
            request.cached_tokens = cached
            request.queue_time = time.monotonic() - request.arrival_time
        bisect.insort(self._running, request)
        step.output.admissions.append(
            Admission(
                row=request.row,
                tokens=sequence.tokens(0, sequence.length),
                prompt_len=request.prompt_len,
                computed=cached,
                pages=[list(each.pages) for each in sequence.page_tables],
                sampling=sampling,
                adapter=self._adapters.take(request),
                images=without_cached_pixels(request.images, cached),
            )
        )
        return True

    def _take_pages(self, request: Request, match: PrefixMatch, length: int, chunk: int) -> bool:
        if self._connectors and match.needs_load:
            return self._connectors.start_load(request, match, length, chunk)
        return self.cache.admit(request.sequence, match, length, chunk)

    def _chunk_reservation(self, request: Request, end: int) -> int:
        """How many tokens need pages for a prefill chunk that ends at `end`."""
        return end if end < request.prefill_len else request.tokens_to_reserve(self._lookahead)

    def _grow_decode(self, request: Request, step: _Step) -> bool:
        """Find room for a decode by preempting the least urgent requests, even this one."""
        while not self._grow(request, request.tokens_to_reserve(self._lookahead), step):
            # With a deferred free, pages come back with the next commit.
            if self._deferred_free or self._preempt_last() is request:
                return False
        return True

    def _grow_prefill(self, request: Request, step: _Step) -> int:
        """Find room for the next chunk, and return where it ends. Windows may cut it short."""
        start = request.scheduled_tokens
        while True:
            end = request.chunk_end(min(request.prefill_len, start + step.token_budget))
            if end <= start:  # it waits for a step with room for its next image
                return start
            wanted = self._chunk_reservation(request, end)
            # A page stays free for each other request, so that its next decode preempts nobody.
            room = self.cache.max_length(request.sequence, wanted, len(self._running) - 1)
            if room < wanted:
                end = request.chunk_end(min(room, end - 1))
            if end > start:
                self._grow(request, room, step)
                return end
            # Steps in flight will release pages, its own last chunk among them.
            if request.steps_in_flight or self._deferred_free or self._running[-1] is request:
                return start
            self._preempt_last()

    def _grow(self, request: Request, length: int, step: _Step) -> bool:
        if length <= request.sequence.capacity:
            return True
        if (entries := self.cache.grow(request.sequence, length)) is None:
            return False
        for group, column, page in entries:
            step.output.new_pages.append((group, request.row, column, page))
        return True

    def _schedule_chunk(self, request: Request, step: _Step) -> bool:
        """Add a request's next prefill chunk to the step. Returns False if it has to wait."""
        start, first = request.scheduled_tokens, request.next_prompt_logprob
        if (end := self._grow_prefill(request, step)) == start:
            return False
        if (count := min(end, request.prompt_len - 1) - first) > 0:
            top = request.sampling.prompt_logprobs or 0
            span = PromptLogprobsSpan(len(step.requests), first - start, count, top)
            step.output.prompt_logprobs.append(span)
            request.next_prompt_logprob += count
        if request.images and overlapping(request.images, start, end):
            step.output.image_chunks.append((len(step.requests), start))
        samples = end == request.prefill_len and request.sampling.max_tokens > 0
        self._add_to_step(request, step, end - start, samples)
        return True

    def _add_to_step(self, request: Request, step: _Step, count: int, samples: bool = True) -> None:
        output = step.output
        request.scheduled_tokens = end = request.scheduled_tokens + count
        request.steps_in_flight += 1
        if end + self._max_ahead > output.max_seq_len:
            output.max_seq_len = end + self._max_ahead
        if samples:
            request.pending_outputs += 1
            if request.grammar:
                output.guided.append(len(output.sampled))
            if (top := request.sampling.logprobs) is not None:
                output.top_logprobs[len(output.sampled)] = top
            output.sampled.append(len(output.rows))
        output.rows.append(request.row)
        output.token_counts.append(count)
        step.token_budget -= count
        step.requests.append((request, end, samples))

    def _preempt_last(self) -> Request:
        request = self._running.pop()
        request.status = Status.PREEMPTED
        self.preemptions += 1
        self._free(request)
        return request

    def _finish(self, request: Request, output: EngineOutput | None = None) -> None:
        if self._connectors:
            self._connectors.finished(request, output)
        del self._requests[request.id]
        self._adapters.finish(request)
        was, request.status = request.status, Status.FINISHED
        if was is Status.RUNNING:
            del self._running[bisect.bisect_left(self._running, request)]
            self._free(request)
        elif was is Status.WAITING:
            self._waiting.remove(request)

    def _free(self, request: Request) -> None:
        """Free the row and pages of a request that has stopped running, once no step uses them."""
        if request.steps_in_flight:
            self._deferred_free.add(request)
            return
        self._deferred_free.discard(request)
        self.cache.release(request.sequence)
        self._free_rows.append(request.row)
        self._adapters.release(request)
        if request.status is Status.PREEMPTED:
            request.status = Status.WAITING
            self._waiting.put_back(request)
