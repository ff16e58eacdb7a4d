"""The request journal, the output processor, the router and the listener, each alone."""

import random
import socket

import pytest

from core import SamplingParams, Stats
from core.frontend.output_processor import OutputProcessor
from core.frontend.request_state import RequestState
from core.frontend.supervision.journal import RequestJournal
from core.frontend.supervision.router import ReplicaRouter
from core.ipc.channels import Listener, dial
from core.messages import EngineOutput, EngineRequest, Sampling


@pytest.mark.parametrize("seed", range(30))
def test_through_crashes_each_request_gets_its_tokens_once_and_only_poison_fails(seed):
    """The engine gives each request its next numbers, late, and dies on some at their fifth."""
    generator, journal, running, in_flight = random.Random(seed), RequestJournal(), {}, []
    poison = set(generator.sample(range(12), seed % 3))
    outputs, ends, crashes = {each: [] for each in range(12)}, {}, 0
    journal.add((EngineRequest(each, [each], Sampling(20)), 0) for each in outputs)
    while len(journal):
        aborts, added = journal.take_pending()
        for submission_id in aborts.get(0, ()):
            running.pop(submission_id, None)
        running |= {new.id: [new.prompt[0], len(new.resume.output)] for new in added.get(0, ())}
        updates, in_flight = journal.record(in_flight), []
        if any(name in poison and done == 4 for name, done in running.values()):
            updates += journal.record_crash(max_num_seqs=12)
            running, crashes = {}, crashes + 1
        for submission_id, state in list(running.items()):
            in_flight.append(
                EngineOutput(submission_id, [state[1]], 0, 0, "length" if state[1] == 19 else None)
            )
            state[1] += 1
            running.pop(submission_id if state[1] == 20 else None, None)
        for update in updates:
            outputs[update.id] += update.tokens
            ends[update.id] = update.finish_reason
    assert {each for each, end in ends.items() if end == "error"} == poison
    assert all(outputs[each] == [*range(20)] for each in outputs.keys() - poison)
    assert crashes <= 1 + 2 * len(poison)
    assert journal.count(0) == 0


def test_the_journal_counts_each_dp_ranks_requests_however_they_end():
    journal = RequestJournal()
    journal.add((EngineRequest(each, [1], Sampling(9)), each % 2) for each in range(5))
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
    processor = OutputProcessor(stats)
    assert processor.add([state]) == requests
    processor.process([EngineOutput(0, [5], finish_reason="length"), EngineOutput(1, [6])], 0)
    assert processor.abort([0, 1]) == [1]
    processor.process([EngineOutput(each, [7]) for each in range(3)], 0)
    output = state.take()
    assert [choice.token_ids for choice in output.outputs] == [[5], [6], [7]]
    assert (output.finished, processor.num_unfinished) == (False, 1)
    assert (stats.finished, stats.generated_tokens) == ({"length": 1, "abort": 1}, 3)


def test_requests_follow_their_prefix_until_that_replica_is_crowded_or_down():
    router, both = ReplicaRouter([99, 99], page_size=16, prefix_caching=True), [True, True]
    first, second = (EngineRequest(0, [token] * 600, Sampling(1)) for token in (1, 2))
    assert [router.choose(each, [0, 0], both) for each in (first, second)] == [0, 1]
    assert router.choose(second, [0, 3], both) == 1
    assert router.choose(EngineRequest(0, second.prompt, Sampling(1), salt=b"x"), [0, 3], both) == 0
    assert router.choose(second, [0, 9], both) == 0
    assert router.choose(first, [0, 5], [False, True]) == 1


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
