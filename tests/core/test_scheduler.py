"""The scheduler against a stand-in device, whose every token depends on all that its pages hold."""

import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.messages import EngineRequest, Sampling
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.scheduler import Scheduler
from core.step.schedule import StepResult

PAGE = 4
STOP = 0


def next_token(context):
    return hash(tuple(context)) % 23


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def slot_of(pages, at):
    """Past a row's pages lies the null page, here a single slot that everybody overwrites."""
    return (pages[at // PAGE], at % PAGE) if at < len(pages) * PAGE else None


class Rig:
    def __init__(self, pages=64, seqs=8, budget=64, depth=0, caching=True, lookahead=0, stages=1):
        self.scheduler = Scheduler(
            KVCacheManager(pages, PAGE, caching), seqs, budget, lookahead, stages
        )
        self.lookahead, self.luck = lookahead, random.Random(0)
        self.depth, self.budget, self.seqs = depth, budget, seqs
        self.memory, self.rows, self.queue = {}, {}, deque()
        self.plans, self.outputs, self.scores, self.cached, self.finished = [], {}, {}, {}, []

    def add(self, prompt, max_tokens=1, priority=0, salt=b"", **sampling):
        sampling = Sampling(max_tokens, **sampling)
        request = EngineRequest(len(self.outputs), list(prompt), sampling, priority, salt)
        self.outputs[request.id], self.scores[request.id] = [], []
        self.scheduler.add(request)
        return request

    def step(self):
        if plan := self.scheduler.schedule():
            assert 0 < min(plan.counts) <= sum(plan.counts) <= self.budget
            assert len(set(plan.rows)) == len(plan.rows) <= self.seqs
            self.plans.append(plan)
            self.queue.append(plan)
        if len(self.queue) > (self.depth if plan else 0):
            for update in self.scheduler.commit(self.execute(self.queue.popleft())):
                assert update.id not in self.finished
                self.outputs[update.id] += update.tokens
                self.scores[update.id] += update.prompt_logprobs or []
                self.cached[update.id] = update.cached_tokens
                self.finished += [update.id] * bool(update.finish_reason)

    def execute(self, plan):
        for new in plan.admissions:
            self.rows[new.row] = [list(new.tokens), list(new.pages), new.computed]
        for row, index, page in plan.new_pages:
            assert index == len(self.rows[row][1])
            self.rows[row][1].append(page)
        result, starts = StepResult({}), []
        for entry, (row, count) in enumerate(zip(plan.rows, plan.counts, strict=True)):
            tokens, pages, start = self.rows[row]
            slots = [slot_of(pages, at) for at in range(start + count)]
            self.memory.update((slots[at], tokens[at]) for at in range(start, start + count))
            self.rows[row][2] += count
            starts.append(start)
            if entry in plan.sampled:
                tokens.append(next_token([self.memory[slot] for slot in slots]))
                result.tokens[entry] = tokens[-1:]
                for _ in range(self.luck.randint(0, self.lookahead)):  # accepted drafts
                    at = self.rows[row][2]
                    slots.append(slot_of(pages, at))
                    self.memory[slots[-1]] = tokens[at]
                    self.rows[row][2] += 1
                    tokens.append(next_token([self.memory[slot] for slot in slots]))
                    result.tokens[entry].append(tokens[-1])
        for each in plan.scorings:  # a "score" is its position
            first = starts[each.entry] + each.skip
            assert 0 <= each.skip < each.skip + each.count <= plan.counts[each.entry]
            result.prompt_logprobs[each.entry] = list(range(first, first + each.count))
        return result

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.busy:
                return
            self.step()
        pytest.fail("the scheduler makes no progress")


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    pages=st.integers(12, 40),
    seqs=st.integers(1, 8),
    budget=st.integers(1, 40),
    depth=st.integers(0, 2),
    caching=st.booleans(),
    lookahead=st.sampled_from([0, 0, 3]),
    pipelined=st.booleans(),
)
def test_every_request_gets_what_it_gets_alone(
    seed, pages, seqs, budget, depth, caching, lookahead, pipelined
):
    stages = depth + 1 if pipelined else 1
    rng, rig = random.Random(seed), Rig(pages, seqs, budget, depth, caching, lookahead, stages)
    stems = [[rng.randrange(1, 23) for _ in range(20)] for _ in range(3)]
    requests, aborted = [], set()
    for _ in range(80):
        if rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 20)] + [5] * rng.randrange(4)
            options = {
                "stop_token_ids": frozenset([STOP] * rng.randrange(2)),
                "prompt_logprobs": rng.choice([None, None, 0]),
            }
            requests.append(rig.add(prompt, rng.randrange(25), rng.randrange(3), **options))
        if requests and rng.random() < 0.08:
            aborted.add(victim := rng.choice(requests).id)
            rig.scheduler.abort(victim)
        rig.step()
    rig.drain()

    for request in requests:
        got, want = rig.outputs[request.id], alone(request)
        if request.id in aborted:
            assert got == want[: len(got)]
            continue
        assert got == want
        assert request.id in rig.finished
        if request.sampling.prompt_logprobs is not None:
            assert rig.scores[request.id] == list(range(len(request.prompt) - 1))
    assert rig.scheduler.cache.pool.free == pages
    assert sorted(rig.scheduler._free_rows) == list(range(seqs))
    assert not rig.scheduler.cache._promised


def test_chunks_and_decodes_share_the_budget():
    rig = Rig(budget=10)
    rig.add([1, 2], max_tokens=9)
    rig.step()
    rig.add(range(1, 21))
    rig.drain()
    assert [plan.counts for plan in rig.plans[:4]] == [[2], [1, 9], [1, 9], [1, 2]]


def test_the_next_step_is_planned_before_this_one_returns():
    rig = Rig(depth=1)
    rig.add([1, 2], max_tokens=3)
    rig.step()
    assert (len(rig.plans), rig.outputs[0]) == (1, [])
    rig.drain()
    assert len(rig.plans) == 3  # and none is wasted past the last token


@pytest.mark.parametrize(("salt", "cached"), [(b"", 12), (b"other", 0)])
def test_a_wholly_cached_prompt_recomputes_its_last_page_unless_salted(salt, cached):
    rig = Rig()
    rig.add(range(1, 17))
    rig.drain()
    again = rig.add(range(1, 17), salt=salt)
    rig.drain()
    assert rig.cached[again.id] == cached
    assert rig.outputs[again.id] == alone(again)


def test_prompts_that_arrive_together_compute_their_prefix_once():
    rig = Rig(depth=1)
    for last in range(1, 5):
        rig.add([*range(1, 17), last])
    rig.drain()
    assert sum(sum(plan.counts) for plan in rig.plans) == 16 + 4


def test_the_least_recently_used_prefix_is_evicted():
    rig = Rig(pages=5)
    old, new, third = ([token] * 9 for token in (1, 2, 3))
    for prompt in (old, new, old, third, old, new):
        rig.add(prompt)
        rig.drain()
    assert list(rig.cached.values()) == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize("depth", [0, 1])
def test_an_urgent_request_takes_the_place_of_a_running_one(depth):
    rig = Rig(seqs=1, depth=depth)
    slow, queued = rig.add([1], 20, priority=5), rig.add([2], 2, priority=5)
    for _ in range(3):
        rig.step()
    urgent = rig.add([3], 2, priority=-1)
    rig.drain()
    assert rig.finished == [urgent.id, slow.id, queued.id]
    assert rig.scheduler.preemptions == 1
    assert rig.outputs[slow.id] == alone(slow)


def test_a_pipeline_keeps_a_disjoint_batch_in_each_stage():
    rig = Rig(depth=2, stages=3)
    for index in range(6):
        rig.add([index + 1], max_tokens=9)
    rig.drain()
    steady = [set(plan.rows) for plan in rig.plans[1:19]]
    assert all(len(set.union(*steady[at : at + 3])) == 6 for at in range(16))
    assert {len(rows) for rows in steady} == {2}
