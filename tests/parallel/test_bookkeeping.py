"""The ledger, the router and the listener, each alone."""

import random
import socket

import pytest

from core.frontend.supervision.journal import RequestJournal
from core.frontend.supervision.routing import ReplicaRouter
from core.ipc.channels import Listener, dial
from core.messages import EngineOutput, EngineRequest, Sampling


@pytest.mark.parametrize("seed", range(30))
def test_through_crashes_each_request_gets_its_tokens_once_and_only_poison_fails(seed):
    """The engine gives each request its next numbers, late, and dies on some at their fifth."""
    generator, ledger, running, in_flight = random.Random(seed), RequestJournal(), {}, []
    poison = set(generator.sample(range(12), seed % 3))
    outputs, ends, crashes = {each: [] for each in range(12)}, {}, 0
    for each in outputs:
        ledger.add(EngineRequest(each, [each], Sampling(20)), lane=0)
    while len(ledger):
        withdrawn, added = ledger.due()
        for ticket in withdrawn.get(0, ()):
            running.pop(ticket, None)
        running |= {new.id: [new.prompt[0], len(new.progress.output)] for new in added.get(0, ())}
        updates, in_flight = ledger.apply(in_flight), []
        if any(name in poison and done == 4 for name, done in running.values()):
            updates += ledger.crashed(max_num_seqs=12)
            running, crashes = {}, crashes + 1
        for ticket, state in list(running.items()):
            in_flight.append(
                EngineOutput(ticket, [state[1]], 0, 0, "length" if state[1] == 19 else None)
            )
            state[1] += 1
            running.pop(ticket if state[1] == 20 else None, None)
        for update in updates:
            outputs[update.id] += update.tokens
            ends[update.id] = update.finish_reason
    assert {each for each, end in ends.items() if end == "error"} == poison
    assert all(outputs[each] == [*range(20)] for each in outputs.keys() - poison)
    assert crashes <= 1 + 2 * len(poison)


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
