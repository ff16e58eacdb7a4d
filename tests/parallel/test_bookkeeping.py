"""The request journal, the output processor, the router and the listener, each alone."""

import random
import socket
from collections import Counter, defaultdict

import msgspec
import pytest
from msgspec.structs import replace

from core import SamplingParams, Stats
from core.engine.add_message import Add
from core.frontend.output_processor import OutputProcessor
from core.frontend.request_state import RequestState
from core.frontend.supervision.journal import JournalEntry, RequestJournal, new_entries
from core.frontend.supervision.quarantine import CrashHistory
from core.frontend.supervision.router import ReplicaRouter
from core.ipc.channels import Listener, dial
from core.messages import EngineOutput, EngineRequest, ResumeState, Sampling


def enter(journal, requests):
    for choices in new_entries(requests):
        journal.add(choices)


class FragileEngine:
    """Gives each request its next numbers, a step late, and dies when `crashes` says so."""

    def __init__(self, journal, crashes, rows=None):
        self.journal, self.dies, self.rows = journal, crashes, rows
        self.running, self.in_flight, self.outputs, self.ends = {}, [], defaultdict(list), {}
        self.crashes = self.steps = self.submissions = 0

    def run(self, length):
        while len(self.journal):
            assert self.steps < 5000
            aborts, added = self.journal.take_pending()
            for submission_id in aborts.get(0, ()):
                self.running.pop(submission_id, None)
            for new in added.get(0, ()):
                self.running[new.id] = [new.prompt[0], len(new.resume.output)]
                self.submissions += 1
            updates, self.in_flight = self.journal.record(self.in_flight), []
            self.steps += 1
            if self.dies(self):
                updates += self.journal.record_crash(256, [len(self.running)])
                self.running, self.crashes = {}, self.crashes + 1
            for submission_id, state in list(self.running.items())[: self.rows]:
                reason = "length" if state[1] == length - 1 else None
                self.in_flight.append(EngineOutput(submission_id, [state[1]], 0, 0, reason))
                state[1] += 1
                self.running.pop(submission_id if reason else None, None)
            for update in updates:
                self.outputs[update.id] += update.tokens
                self.ends[update.id] = update.finish_reason
        return self

    @property
    def failed(self):
        return {each for each, end in self.ends.items() if end == "error"}


def singles(count):
    journal = RequestJournal()
    enter(journal, (EngineRequest(each, [each], Sampling(20)) for each in range(count)))
    return journal


@pytest.mark.parametrize("seed", range(30))
def test_through_crashes_each_request_gets_its_tokens_once_and_only_poison_fails(seed):
    count = [1, 12, 256][seed // 10]
    poison = set(random.Random(seed).sample(range(count), min(count, seed % 4)))
    engine = FragileEngine(
        singles(count), lambda e: any(name in poison and n == 4 for name, n in e.running.values())
    ).run(20)
    assert engine.failed == poison
    assert all(engine.outputs[each] == [*range(20)] for each in set(range(count)) - poison)
    assert engine.crashes <= 2 + 4 * len(poison)
    assert engine.journal.count(0) == 0


def test_after_a_first_crash_everything_resumes_together_and_only_a_second_brings_quarantine():
    once = FragileEngine(singles(256), lambda e: e.steps == 5).run(20)
    assert (once.steps, once.submissions, once.failed) == (22, 2 * 256, set())
    twice = FragileEngine(singles(256), lambda e: e.steps in (5, 10)).run(20)
    assert not twice.failed
    assert 23 < twice.steps < 60  # one at a time, it would be over 768


@pytest.mark.parametrize("choices", [1, 8])
def test_a_quarantine_ends_soon_though_its_groups_do_not_fit_in_the_engine(choices):
    journal, quarantined = RequestJournal(), []
    ids = range(32 if choices == 1 else 2 * choices)
    enter(journal, (EngineRequest(i, [i], Sampling(9), parent_id=i // choices) for i in ids))

    def crashes(engine):
        quarantined.append(journal.in_quarantine)
        return engine.steps in (5, 10)

    assert not FragileEngine(journal, crashes, rows=2).run(290).failed
    assert 0 < sum(quarantined) < 290  # which is how long one request takes


def test_one_more_crash_during_a_quarantine_fails_no_request():
    assert not FragileEngine(singles(2), lambda e: e.steps in (5, 10, 11)).run(20).failed


def test_a_prompt_whose_choices_only_crash_together_fails_whole_and_alone():
    journal = singles(20)
    enter(journal, (EngineRequest(20 + i, [99], Sampling(20), parent_id=20) for i in range(1024)))
    engine = FragileEngine(journal, lambda e: len(e.running) > 500).run(20)
    assert (engine.failed, engine.crashes) == (set(range(20, 1044)), 5)


def test_a_request_that_crashes_only_after_passing_quarantine_is_failed_in_the_end():
    ages = Counter()

    def leaks(engine):
        ages.update(key for key, (name, _) in engine.running.items() if name == 3)
        return any(ages[key] > 30 for key in engine.running)

    engine = FragileEngine(singles(12), leaks).run(2000)
    assert engine.failed == {3}
    assert engine.crashes <= 9


def test_suspects_stay_with_their_replica_and_others_move_with_what_they_have():
    journal, other = singles(2), RequestJournal()
    for crash in range(2):
        enter(journal, [EngineRequest(2, [2], Sampling(9))] * crash)
        _, sent = journal.take_pending()
        journal.record([EngineOutput(each.id, [7]) for each in sent[0]])
        assert not journal.hand_over(suspects_too=True)  # they are in the engine
        journal.record_crash(8, [3])
        assert (journal.is_recomputing, journal.in_quarantine) == (True, bool(crash))
    (moved,) = journal.hand_over(suspects_too=False)
    other.add(moved)
    (request,) = other.take_pending()[1][0]
    assert (request.prompt, request.resume.output, len(journal)) == ([2], [7], 2)
    assert len(journal.hand_over(suspects_too=True)) == 2
    assert (journal.take_pending(), journal.is_recomputing, journal.in_quarantine) == (
        ({}, {}),
        False,
        False,
    )


def test_a_message_holds_what_choices_share_once_and_unpacks_to_the_same_requests():
    prompts, common = (
        [list(range(100_000)), [5]],
        Sampling(9, processors={"logit_bias": bytes(9999)}),
    )
    requests = [
        EngineRequest(
            i,
            prompts[i // 512],
            replace(common, seed=i, max_tokens=i),
            3,
            b"salt",
            ResumeState([i]),
            "g" * 9999,
            None,
            i // 512,
        )
        for i in range(1024)
    ]
    data = msgspec.msgpack.encode(Add.pack(requests))
    unpacked = msgspec.msgpack.decode(data, type=Add).unpack()
    assert len(data) < 500_000
    assert unpacked[::97] == requests[::97]
    assert unpacked[0].prompt is unpacked[511].prompt
    assert unpacked[0].sampling.processors is unpacked[-1].sampling.processors


def test_the_journal_counts_each_dp_ranks_requests_however_they_end():
    journal = RequestJournal()
    journal.add(
        JournalEntry(EngineRequest(i, [1], Sampling(9)), CrashHistory(), i % 2) for i in range(5)
    )
    _, sent = journal.take_pending()
    assert (journal.count(0), journal.count(1)) == (3, 2)
    journal.record([EngineOutput(sent[0][0].id, [7], finish_reason="stop")])
    journal.abort([0, 1, 1, 99])  # finished, live, repeated and unknown
    journal.pause([2], True)
    assert (journal.count(0), journal.count(1)) == (2, 1)
    assert journal.take_pending() == ({0: [sent[0][1].id], 1: [sent[1][0].id]}, {})


def test_the_output_processor_drops_outputs_for_requests_that_have_ended():
    requests = [EngineRequest(each, [1], Sampling(9)) for each in range(3)]
    state, stats = RequestState(0, None, requests, SamplingParams(n=3), None), Stats()
    processor = OutputProcessor()
    assert processor.add([state], None, dict.fromkeys(range(3), stats)) == requests
    processor.process(
        [EngineOutput(0, [5], finish_reason="length"), EngineOutput(1, [6])], 0, stats
    )
    assert processor.abort([0, 1]) == [1]
    processor.process([EngineOutput(each, [7]) for each in range(3)], 0, stats)
    output = state.take()
    assert [choice.token_ids for choice in output.outputs] == [[5], [6], [7]]
    assert (output.finished, processor.num_unfinished) == (False, 1)
    assert (stats.finished, stats.generated_tokens) == ({"length": 1, "abort": 1}, 3)


def test_requests_follow_their_prefix_until_that_replica_is_crowded_or_down():
    router, both = ReplicaRouter([99, 99], page_size=16, prefix_caching=True), [0, 1]
    first, second = (EngineRequest(0, [token] * 600, Sampling(1)) for token in (1, 2))
    assert [router.choose(each, [0, 0], both) for each in (first, second)] == [0, 1]
    assert router.choose(second, [0, 3], both) == 1
    assert router.choose(EngineRequest(0, second.prompt, Sampling(1), salt=b"x"), [0, 3], both) == 0
    assert router.choose(second, [0, 9], both) == 0
    assert router.choose(first, [0, 5], [1]) == 1


def test_requests_with_one_long_prefix_are_spread_over_the_replicas():
    router, counts = ReplicaRouter([9999, 9999], page_size=16, prefix_caching=True), [0, 0]
    for index in range(48):
        request = EngineRequest(index, [1] * 8192 + [index] * 20, Sampling(1))
        counts[router.choose(request, counts, [0, 1])] += 1
    assert counts == [24, 24]


def test_a_listener_admits_only_callers_with_the_secret():
    with Listener("127.0.0.1", "secret") as listener:
        with socket.create_connection(("127.0.0.1", listener.port)) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with (
            dial("127.0.0.1", listener.port, "guess", 1) as wrong,
            dial("127.0.0.1", listener.port, "secret", 2),
        ):
            greeting, channel = listener.accept(None, timeout=30)
            channel.close()
            assert (greeting.rank, wrong.recv(1)) == (2, b"")
