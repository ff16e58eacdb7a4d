"""The scheduler with the offloading connector, over a rank that checks every page that it reads."""

import random
from collections import deque

import msgspec
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from core.connectors import CacheView, SchedulerContext
from core.connectors.offload.jobs import Job, Keep, Restore, Save, Touch, key_of
from core.connectors.offload.scheduler import OffloadScheduler
from core.engine.cache_split import RequestLimits
from core.messages import Adapter, EngineRequest, Sampling
from core.scheduler.cache_manager import KVCacheManager
from core.scheduler.connector_manager import ConnectorManager
from core.scheduler.scheduler import Scheduler
from core.step.cache_group import CacheGroup
from tests.core.strict_device import Device, next_token

PAGE = 4
FULL, WINDOW, STATE = CacheGroup(), CacheGroup("window", 11), CacheGroup("state")


class Rig:
    """An engine whose jobs run in order with its steps, and whose loads end whenever they like."""

    def __init__(self, groups, seqs=4, budget=32, lookahead=0, host=1000, disk=False, seed=0):
        self.cache = KVCacheManager(groups, PAGE, True, lookahead=lookahead)
        self.device, self.luck = Device(list(groups), PAGE, lookahead), random.Random(seed)
        self.host, self.disk, self.host_budget = {}, {None: None} if disk else {}, host
        self.queue, self.late, self.failure_rate, self.stalled = deque(), [], 0, False
        context = SchedulerContext(CacheView(self.cache), self.submit, lambda: None)
        offload = OffloadScheduler(context, [[1] * len(groups)], host, self.disk or None)
        self.manager = ConnectorManager(self.cache, [offload])
        self.scheduler = Scheduler(self.cache, seqs, budget, lookahead, connectors=self.manager)
        self.results, self.outputs, self.cached = deque(), {}, {}

    def add(self, prompt, max_tokens=1, priority=0, adapter=None):
        fields = (len(self.outputs), prompt, Sampling(max_tokens), priority)
        request = EngineRequest(*fields, adapter=adapter and Adapter(adapter, adapter))
        self.outputs[request.id] = []
        self.scheduler.add(request)
        return request

    def submit(self, job, on_replies):
        self.queue.append((msgspec.msgpack.decode(job, type=Job), on_replies))

    def step(self):
        for each in [] if self.stalled else [f for f in self.late if self.luck.random() < 0.4]:
            self.late.remove(each)
            each()
        self.manager.poll()
        step = self.scheduler.schedule()
        self.manager.report_evictions()
        while self.queue:
            self.run(*self.queue.popleft())
        if step:
            self.results.append(self.device.execute(step))
        if len(self.results) > bool(step):
            for output in self.scheduler.commit(self.results.popleft()):
                self.outputs[output.id] += output.tokens
                self.cached[output.id] = output.cached_tokens

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.busy or self.manager.busy or self.late or self.queue):
                assert not any(self.scheduler.stats.held_by_group.values())
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def run(self, job, on_replies):
        verdicts = [True] * len(job.pages)
        if isinstance(job, Keep):
            for key in job.dropped:
                self.host.pop(key, None)
            self.host |= {key_of(each): self.read(each) for each in job.pages}
            assert len(self.host) <= self.host_budget
            return
        if isinstance(job, Save):
            for each in job.pages:
                self.disk[key_of(each)] = self.read(each) if each.page else self.host[key_of(each)]
        elif isinstance(job, Touch):
            verdicts = [key_of(each) in self.disk for each in job.pages]
        contents = []
        if isinstance(job, Restore):
            contents = [(self.disk | self.host)[key_of(each)] for each in job.pages]
            verdicts = [self.luck.random() >= self.failure_rate for _ in job.pages]

        def finish():
            for each, content, good in zip(job.pages, contents, verdicts, strict=False):
                for place, value in zip(self.places(each), content, strict=True):
                    self.device.memory[place] = value if good else "garbage"
            on_replies([bytes(verdicts)])

        self.late.append(finish)

    def places(self, page):
        group = self.device.groups[page.group]
        if group == STATE:
            return [(page.group, page.page)]
        return [(page.group, page.page, n) for n in range(group.tokens_per_page(PAGE))]

    def read(self, page):
        return [self.device.memory.get(place) for place in self.places(page)]


def text(length, seed):
    return random.Random(seed).choices(range(1, 23), k=length)


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])  # a seed does not shrink
@example(  # a short prompt overtakes a long one, which then preempts it
    seed=2490,
    seqs=4,
    budget=4,
    lookahead=0,
    kinds={"window"},
    spare=0,
    tiers=(40, False),
    failure_rate=0,
)
@given(
    seed=st.integers(0, 2**32),
    seqs=st.integers(1, 6),
    budget=st.integers(4, 40),
    lookahead=st.sampled_from([0, 3]),
    kinds=st.sets(st.sampled_from(["full", "window", "state", "compressed"]), min_size=1),
    spare=st.integers(0, 8),
    tiers=st.sampled_from([(5, False), (40, False), (1000, False), (0, True), (10, True)]),
    failure_rate=st.sampled_from([0, 0.05, 1]),
)
def test_every_request_gets_what_it_gets_alone(
    seed, seqs, budget, lookahead, kinds, spare, tiers, failure_rate
):
    pages = 24 + spare
    groups = {FULL: pages} if "full" in kinds or "window" not in kinds else {}
    if "window" in kinds:  # as few pages as sizing ever gives, or a little more
        limits = RequestLimits(pages * PAGE, seqs, budget, PAGE, lookahead)
        groups[WINDOW] = limits.min_pages(WINDOW) + spare
    if "compressed" in kinds:
        groups |= {CacheGroup("compressed", ratio=2): pages, CacheGroup("compressed", ratio=16): 8}
    if "state" in kinds:
        groups[STATE] = seqs * (1 + lookahead) + spare
    rng, rig = random.Random(seed), Rig(groups, seqs, budget, lookahead, *tiers, seed)
    rig.failure_rate, requests, aborted = failure_rate, [], set()
    for _ in range(150):
        if rng.random() < 0.2:
            prompt = text(65, rng.randrange(4))[: rng.choice([9, 40, 65])] + [5] * rng.randrange(4)
            requests.append(rig.add(prompt, rng.randint(1, 20), rng.randrange(3)))
        if requests and rng.random() < 0.05:
            aborted.add(victim := rng.choice(requests[-5:]).id)
            rig.scheduler.abort(victim)
        rig.step()
    rig.drain()
    for request in requests:
        tokens = list(request.prompt)
        for _ in (
            rig.outputs[request.id] if request.id in aborted else range(request.sampling.max_tokens)
        ):
            tokens.append(next_token(tokens))
        assert request.prompt + rig.outputs[request.id] == tokens


def evicted(prompt, groups, **options):
    """A rig that has computed a prompt, and then evicted it."""
    rig = Rig(groups, **options)
    for each in (prompt, *(text(90, seed) for seed in range(10, 14))):
        rig.add(each)
        rig.drain()
    return rig


def test_a_load_holds_up_no_other_request_and_is_shared():
    rig = evicted(prompt := text(41, 0), {FULL: 24})
    rig.stalled = True
    first, second, other = rig.add(prompt), rig.add(prompt), rig.add([1, 2, 3], 5)
    for _ in range(10):
        rig.step()
    assert [len(rig.outputs[each.id]) for each in (first, second, other)] == [0, 0, 5]
    rig.stalled = False
    rig.drain()
    assert rig.cached[first.id] == rig.cached[second.id] == 40
    assert rig.manager.stats()["loaded_tokens_total"] == 40


def test_a_load_holds_up_no_other_request_while_some_wait_for_an_adapter_slot():
    rig = evicted(prompt := text(41, 0), {FULL: 24})
    rig.stalled = True
    for adapter in "abbb":
        rig.add([7], 20, adapter=adapter)
    loading, other = rig.add(prompt), rig.add([1, 2, 3], 5)
    for _ in range(10):
        rig.step()
    assert [len(rig.outputs[each.id]) for each in (loading, other)] == [0, 5]
    rig.stalled = False
    rig.drain()


def test_an_aborted_load_holds_its_pages_until_it_ends():
    rig = evicted(prompt := text(41, 0), {FULL: 24})
    rig.stalled, request = True, rig.add(prompt)
    rig.step()
    rig.scheduler.abort(request.id)
    assert rig.scheduler.stats.held_pages == 11
    rig.stalled = False
    rig.drain()


def test_an_urgent_request_preempts_to_load():
    rig = evicted(prompt := text(81, 0), {FULL: 24})
    background = rig.add(text(30, 1), 60, priority=1)
    for _ in range(4):
        rig.step()
    urgent = rig.add(prompt)
    while not rig.outputs[urgent.id]:
        rig.step()
    assert rig.cached[urgent.id] == 80
    assert len(rig.outputs[background.id]) < 10


def test_a_branch_from_an_offloaded_prefix_takes_a_checkpoint():
    system = text(60, 0)
    rig = evicted(system + text(30, 1), {FULL: 24, STATE: 8})
    requests = []
    for seed in (2, 3):
        requests.append(rig.add(system + text(30, seed)))
        rig.drain()
    assert [rig.cached[each.id] for each in requests] == [0, 56]


def test_the_host_and_the_device_hold_nearly_the_sum_of_their_sizes():
    rig, prompts = Rig({FULL: 44}, host=44), [text(41, seed) for seed in range(7)]
    for prompt in prompts * 3:
        rig.add(prompt)
        rig.drain()
    assert list(rig.cached.values())[7:] == [40] * 14


def test_a_disk_that_stalls_leaves_a_bounded_backlog(monkeypatch):
    monkeypatch.setattr("core.connectors.offload.scheduler._MAX_WRITING_BYTES", 5)
    monkeypatch.setattr("core.connectors.offload.scheduler._MAX_QUEUED_PAGES", 30)
    rig = Rig({FULL: 24}, host=0, disk=True)
    rig.stalled = True
    for seed in range(40):
        request = rig.add(text(41, seed))
        while not rig.outputs[request.id]:
            rig.step()
    (offload,) = rig.manager._connectors
    assert len(offload._unsaved) <= 30
    assert len(rig.late) < 10  # the jobs that the ranks have yet to answer
    rig.stalled = False
    rig.drain()
    assert rig.manager.stats()["offload_disk_skipped_bytes_total"] > 0
    assert not offload._touching
