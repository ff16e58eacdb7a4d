"""The scheduler gives adapters their slots, against a stand-in device that checks them."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from core.messages import Adapter, EngineRequest, ResumeState, Sampling
from core.scheduler.scheduler import Scheduler
from tests.core.test_scheduler import Rig, alone


class SlotRig(Rig):
    """It checks that each row of each step finds its own adapter in its slot."""

    def __init__(self, slots, **options):
        super().__init__(**options)
        self.scheduler = Scheduler(self.scheduler.cache, self.seqs, self.budget, max_loras=slots)
        self._slots, self._rows, self._names = [None] * slots, {}, {}

    def add(self, name, length=3, max_tokens=6, priority=0, output=()):
        number = len(self.outputs)
        request = EngineRequest(
            *(number, [number + 1] * length, Sampling(max_tokens), priority, b""),
            resume=ResumeState(list(output)),
            adapter=name and Adapter(name, f"digest of {name}"),
        )
        self.outputs[number], self.scores[number], self._names[number + 1] = [], [], name
        self.scheduler.add(request)
        return request

    def step(self):
        before = len(self.plans)
        super().step()
        for plan in self.plans[before:]:
            for new in plan.admissions:
                name = self._names[new.tokens[0]]
                assert (new.adapter and new.adapter[1]) == (name and f"digest of {name}")
                self._rows[new.row] = new.adapter
                if new.adapter:
                    self._slots[new.adapter[0]] = new.adapter[1]
            used = filter(None, (self._rows[row] for row in plan.rows))
            assert all(self._slots[slot] == digest for slot, digest in used)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    slots=st.integers(1, 3),
    pages=st.integers(12, 40),
    seqs=st.integers(1, 8),
    budget=st.integers(4, 40),
    depth=st.integers(0, 2),
)
def test_every_request_runs_with_its_adapter_and_ends(seed, slots, **sizes):
    rig, choose, requests = SlotRig(slots, **sizes), random.Random(seed), []
    for _ in range(25):
        lengths = (choose.randint(1, 20), choose.randint(1, 15))
        requests.append(rig.add(choose.choice([None, *"abcde"]), *lengths, choose.randint(0, 1)))
        for _ in range(choose.randint(0, 3)):
            rig.step()
        if choose.random() < 0.1:
            rig.scheduler.abort(requests.pop(choose.randrange(len(requests))).id)
    rig.drain()
    assert [rig.outputs[each.id] for each in requests] == [alone(each) for each in requests]
    assert rig.scheduler.stats.adapters == ([], [])


def test_the_base_overtakes_an_adapter_that_waits_for_a_slot():
    rig = SlotRig(1)
    first, second, base = rig.add("a", max_tokens=20), rig.add("b"), rig.add(None)
    rig.step()
    assert rig.scheduler.stats.adapters == (["a"], ["b"])
    rig.drain()
    assert rig.finished == [base.id, first.id, second.id]


def test_a_busy_adapter_does_not_starve_another():
    rig = SlotRig(1, pages=200)
    rig.add("busy")
    rare = rig.add("rare")
    for _ in range(20):
        rig.add("busy")
        rig.step()
    assert rare.id in rig.finished


def test_resumed_requests_decode_while_another_waits_for_their_slot():
    rig = SlotRig(1)
    resumed = [rig.add(name, output=[9]).id for name in "ab"]
    for _ in range(12):  # there is always a prompt to compute
        rig.add(None, max_tokens=1)
        rig.step()
    assert {*resumed} <= {*rig.finished}


def test_unloading_ends_requests_whose_abort_is_still_on_its_way():
    rig = SlotRig(1)
    kept, _, _ = rig.add(None), rig.add("a"), rig.add("b")
    rig.step()
    for name in "ab":
        rig.scheduler.abort_users_of(f"digest of {name}")
    rig.drain()
    assert rig.finished == [kept.id]
