"""The scheduler and the cache manager, against a stand-in device that checks all that it reads."""

import random
import tracemalloc
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.engine.cache_split import RequestLimits
from core.messages import EngineRequest, ResumeState, Sampling
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.scheduler import Scheduler
from core.step.cache_group import CacheGroup
from core.step.schedule import StepResult
from tests.core.strict_device import Device, next_token

PAGE = 4
STOP = 0
FULL, STATE, WINDOW = CacheGroup(), CacheGroup("state"), CacheGroup("window", 6)


def alone(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Rig:
    def __init__(
        self,
        pages=64,
        seqs=8,
        budget=64,
        depth=0,
        caching=True,
        lookahead=0,
        stages=1,
        groups=None,
        page=PAGE,
    ):
        groups = groups or {FULL: pages}
        cache = KVCacheManager(groups, page, caching, lookahead=lookahead)
        self.scheduler = Scheduler(cache, seqs, budget, lookahead, stages)
        self.device = Device(list(groups), page, lookahead)
        self.depth, self.budget, self.seqs, self.queue = depth, budget, seqs, deque()
        self.plans, self.outputs, self.scores, self.cached, self.finished = [], {}, {}, {}, []

    def add(self, prompt, max_tokens=1, priority=0, salt=b"", parent=None, **sampling):
        sampling = Sampling(max_tokens, **sampling)
        request = EngineRequest(
            len(self.outputs), list(prompt), sampling, priority, salt, parent_id=parent
        )
        self.outputs[request.id], self.scores[request.id] = [], []
        self.scheduler.add(request)
        return request

    def step(self):
        if plan := self.scheduler.schedule():
            assert 0 < min(plan.token_counts) <= sum(plan.token_counts) <= self.budget
            assert len(set(plan.rows)) == len(plan.rows) <= self.seqs
            self.plans.append(plan)
            self.queue.append(plan)
        if len(self.queue) > (self.depth if plan else 0):
            for update in self.scheduler.commit(self.device.execute(self.queue.popleft())):
                assert update.id not in self.finished
                self.outputs[update.id] += update.tokens
                self.scores[update.id] += update.prompt_logprobs or []
                self.cached[update.id] = update.cached_tokens
                self.finished += [update.id] * bool(update.finish_reason)

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.busy:
                return
            self.step()
        pytest.fail("the scheduler makes no progress")


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    pages=st.integers(12, 40),
    seqs=st.integers(1, 8),
    budget=st.integers(1, 40),
    depth=st.integers(0, 2),
    caching=st.booleans(),
    lookahead=st.sampled_from([0, 0, 3]),
    pipelined=st.booleans(),
    kinds=st.sets(st.sampled_from(["full", "window", "state", "compressed"]), min_size=1),
    spare=st.integers(0, 12),
)
def test_every_request_gets_what_it_gets_alone(
    seed, pages, seqs, budget, depth, caching, lookahead, pipelined, kinds, spare
):
    stages = depth + 1 if pipelined else 1
    pages += 12
    limits = RequestLimits(pages * PAGE, seqs, budget, PAGE, lookahead)
    groups = {FULL: pages} if "full" in kinds or "window" not in kinds else {}
    if "window" in kinds:  # as few pages as sizing ever gives, or a little more
        groups[WINDOW] = limits.min_pages(WINDOW) + spare
    if "compressed" in kinds:
        groups |= {
            CacheGroup("compressed", ratio=r): -(-pages * PAGE // max(r, PAGE)) for r in (2, 16)
        }
    if "state" in kinds:
        groups[STATE] = seqs * (1 + lookahead) + spare
    rng, rig = (
        random.Random(seed),
        Rig(pages, seqs, budget, depth, caching, lookahead, stages, groups),
    )
    stems = [[rng.randrange(1, 23) for _ in range(65)] for _ in range(3)]
    requests, aborted = [], set()
    for _ in range(80):
        if rng.random() < 0.3:
            prompt = rng.choice(stems)[: rng.randint(1, 65)] + [5] * rng.randrange(4)
            options = {
                "stop_token_ids": frozenset([STOP] * rng.randrange(2)),
                "prompt_logprobs": rng.choice([None, None, 0]),
            }
            priority, parent = rng.randrange(3), len(requests)
            for _ in range(rng.choice([1, 1, 3])):
                requests.append(
                    rig.add(prompt, rng.randrange(25), priority, b"", parent, **options)
                )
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
    assert not any(rig.scheduler.stats.held_by_group.values())
    assert sorted(rig.scheduler._free_rows) == list(range(seqs))
    assert not rig.scheduler.cache._pending_pages
    assert not rig.scheduler.cache._pending_branches
    assert not rig.scheduler._waiting._later_choices


@pytest.mark.full
def test_many_more_requests_get_what_they_get_alone():
    rng, check = random.Random(0), test_every_request_gets_what_it_gets_alone.hypothesis.inner_test
    for seed in range(2000):
        kinds = set(rng.sample(["full", "window", "state", "compressed"], rng.randint(1, 4)))
        limits = (rng.randint(12, 40), rng.randint(1, 8), rng.randint(1, 40), rng.randint(0, 2))
        caching, pipelined = rng.random() < 0.8, rng.random() < 0.3
        check(seed, *limits, caching, rng.choice([0, 3]), pipelined, kinds, rng.randint(0, 12))


def test_chunks_and_decodes_share_the_budget():
    rig = Rig(budget=10)
    rig.add([1, 2], max_tokens=9)
    rig.step()
    rig.add(range(1, 21))
    rig.drain()
    assert [plan.token_counts for plan in rig.plans[:4]] == [[2], [1, 9], [1, 9], [1, 2]]


@pytest.mark.parametrize("choices", [1, 1024])
@pytest.mark.parametrize("cached", [0, 3000])
def test_a_short_request_behind_long_prefills_gets_a_token_within_three_steps(choices, cached):
    rig = Rig(pages=30_000, seqs=16, budget=512, depth=1, page=16)
    rig.add(text(cached + 1, 0))
    rig.drain()
    for seed, length in enumerate([100_000, 40_000, 90_000], 1):
        prompt = text(length, seed)
        for _ in range(choices if seed == 1 else 1):
            rig.scheduler.add(
                EngineRequest(
                    len(rig.scheduler._requests) - 9999, prompt, Sampling(1), parent_id=seed
                )
            )
    for _ in range(3):
        rig.step()
    short = rig.add(text(cached + 40, 0))
    for _ in range(3):
        rig.step()
    assert rig.outputs[short.id] == alone(short)


def test_a_flood_of_short_requests_leaves_a_long_prefill_half_of_each_step():
    rig = Rig(pages=2000, seqs=64, budget=64, depth=1)
    long = rig.add(text(3200, 0))
    for step in range(3200 // 32 + 1):
        for index in range(4):
            rig.add(text(20, 1 + 4 * step + index))
        rig.step()
    assert long.id in rig.finished
    assert len(rig.finished) > 140


def test_prompts_of_like_length_do_not_share_steps():
    rig = Rig(pages=200, budget=64)
    rig.add(text(256, 0))
    rig.add(text(192, 1))
    rig.drain()
    assert [plan.token_counts for plan in rig.plans] == [[64]] * 7


def test_choices_share_their_prompt_and_are_admitted_a_few_at_a_time():
    cache = KVCacheManager({FULL: 7000}, 16, True)
    scheduler, prompt, admitted = Scheduler(cache, 24, 1 << 17), text(100_000, 0), []
    tracemalloc.start()
    for choice in range(1024):
        scheduler.add(EngineRequest(choice, prompt, Sampling(50), parent_id=0))
    while scheduler.stats.running < 24:
        plan = scheduler.schedule()
        scheduler.commit(StepResult({index: [1] for index in plan.sampled}))
        admitted.append(len(plan.admissions))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 12 << 20  # a copy for each running choice would alone be 18 MiB
    assert max(admitted) == 3


def test_the_next_step_is_scheduled_before_this_one_returns():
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
    assert sum(sum(plan.token_counts) for plan in rig.plans) == 16 + 4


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


def test_resumed_requests_come_first_and_the_rest_by_id_whenever_they_are_added():
    scheduler = Scheduler(KVCacheManager({FULL: 64}, PAGE, True), 8, 64)
    for request_id, output in ((1, []), (0, []), (2, [9])):
        scheduler.add(
            EngineRequest(request_id, [request_id], Sampling(5), resume=ResumeState(output))
        )
    assert [each.tokens for each in scheduler.schedule().admissions] == [[2, 9], [0], [1]]


@pytest.mark.parametrize(
    ("rows", "has_own_stream", "second_step"),
    [(8, False, [8]), (8, True, [1, 1, 6]), (1, False, [1])],
    ids=["restarted", "a healthy replica", "no free row"],
)
def test_after_a_restart_decodes_wait_until_every_request_has_resumed(
    rows, has_own_stream, second_step
):
    rig = Rig(seqs=rows, budget=8)
    if has_own_stream:
        rig.add([1], max_tokens=9)
        rig.step()
    for request_id in (10, 11, 12):
        prompt = [request_id] * (6 if has_own_stream else 7)
        rig.outputs[request_id], rig.scores[request_id] = [], []
        rig.scheduler.add(EngineRequest(request_id, prompt, Sampling(5), resume=ResumeState([9])))
    rig.step()
    rig.step()
    assert rig.plans[-1].token_counts == second_step
    rig.drain()
    assert {10, 11, 12} <= {*rig.finished}


def test_a_pipeline_keeps_a_disjoint_batch_in_each_stage():
    rig = Rig(depth=2, stages=3)
    for index in range(6):
        rig.add([index + 1], max_tokens=9)
    rig.drain()
    steady = [set(plan.rows) for plan in rig.plans[1:19]]
    assert all(len(set.union(*steady[at : at + 3])) == 6 for at in range(16))
    assert {len(rows) for rows in steady} == {2}


HYBRIDS = {
    "window": {FULL: 900, CacheGroup("window", 128): 120},
    "state": {FULL: 900, STATE: 8 * 4 + 12},
    "all": {
        FULL: 900,
        CacheGroup("window", 128): 120,
        CacheGroup("compressed", ratio=128): 120,
        STATE: 8 * 4 + 12,
    },
}


NAMES = ["all", *(pytest.param(name, marks=pytest.mark.full) for name in ("window", "state"))]


def hybrid(name, **options):
    return Rig(groups=HYBRIDS[name], page=16, budget=200, depth=1, **options)


def text(length, seed):
    return random.Random(seed).choices(range(1, 23), k=length)


@pytest.mark.parametrize("lookahead", [0, 3])
@pytest.mark.parametrize("name", NAMES)
def test_the_next_turn_recomputes_at_most_64_old_tokens(name, lookahead):
    rig, history, rng = hybrid(name, lookahead=lookahead), [], random.Random(0)
    for turn in range(12):
        request = rig.add(history + text(rng.randint(1, 90), turn), rng.randint(1, 150))
        rig.add(text(700, 100 + turn), 40)  # other traffic, which runs through the bounded pools
        rig.drain()
        assert len(history) - rig.cached[request.id] <= 64
        assert rig.outputs[request.id] == alone(request)
        # A template may drop the answer with the prompt's last tokens, or rewrite the answer's end.
        whole = request.prompt + rig.outputs[request.id]
        history = [whole, whole[:-3], request.prompt[:-4]][turn % 3]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("shared", [70, 333, 1024, 2047, 2500])
@pytest.mark.parametrize("name", NAMES)
def test_the_third_branch_from_a_prefix_recomputes_at_most_64_of_its_tokens(name, shared, together):
    rig, requests = hybrid(name), []
    for branch in range(3):
        requests.append(rig.add(text(shared, 0) + text(1100, 1 + branch), 5))
        if not together:
            rig.add(text(2000, 10 + branch))
            rig.drain()
    rig.drain()
    assert shared - rig.cached[requests[2].id] <= 64


def test_a_window_holds_few_pages_even_during_a_long_prefill():
    rig, most = Rig(groups=HYBRIDS["window"], page=16, budget=64), 0
    rig.add(text(4000, 0), 200)
    while rig.scheduler.busy:
        rig.step()
        most = max(most, rig.scheduler.stats.held_by_group["window-128"])
    assert 128 // 16 <= most <= 128 // 16 + 3


def test_a_long_prompt_has_checkpoints_at_intervals():
    rig = hybrid("all")
    rig.add(text(5000, 0))
    rig.drain()
    second = rig.add(text(5000, 0)[:4500] + [1] * 9)
    rig.drain()
    assert rig.cached[second.id] >= 4096


def test_a_prompt_is_cut_to_the_window_pages_that_are_free():
    rig = Rig(groups={FULL: 2000, CacheGroup("window", 128): 80}, page=16, budget=1024, depth=1)
    for seed in range(3):
        rig.add(text(200, seed), 500)
    for _ in range(5):
        rig.step()
    long, short = rig.add(text(3000, 7)), rig.add(text(20, 8))
    rig.drain()
    assert set(rig.finished[:2]) == {long.id, short.id}
    assert rig.scheduler.preemptions == 0


def test_running_requests_do_not_evict_the_checkpoint_of_a_finished_turn():
    rig = Rig(seqs=16, groups={FULL: 2000, STATE: 16 * 3}, page=16, budget=200, depth=1)
    for seed in range(14):
        rig.add(text(100, 10 + seed), 600)
    first = rig.add(text(200, 0), 200)
    for _ in range(400):
        rig.step()
    second = rig.add(first.prompt + rig.outputs[first.id] + [1] * 9)
    rig.drain()
    assert rig.cached[second.id] >= 400 - 64


@pytest.mark.parametrize(("in_common", "suffix"), [(1, 300), (0, 14_000)])
def test_a_branch_checkpoint_outlasts_chance_matches_and_long_suffixes(in_common, suffix):
    rig, prefix = Rig(groups={FULL: 2000, STATE: 8 + 7}, page=16, budget=4096), text(1007, 0)
    for tail in ([23] * in_common + [24] * 300, [23] * in_common + [25] * suffix, [26] * 300):
        request = rig.add(prefix + tail)
        rig.drain()
    assert rig.cached[request.id] >= 1007 - 64
