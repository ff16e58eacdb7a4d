"""Commands reach every rank between steps, and outlive a restart."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from core.engine.commands import Call, CommandError, Reply
from core.errors import EngineDeadError, StartupError
from core.frontend.supervision.command_queue import CommandQueue, gather
from tests.parallel.commands import CrashOnce, Note, Refuse, SumRanks
from tests.parallel.test_equivalence import PARAMS, PROMPTS, assert_same, ranks
from tests.support.oracle import tiny


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "flags", "leaders"),
    [
        ("llama", "tp2", [True, False]),
        ("llama", "pp2", [True, False]),
        ("mixtral", "dp2 dpa", [True, True]),
    ],
)
def test_commands_run_between_the_steps_of_requests(models, tmp_path, model, flags, leaders):
    with tiny(models(model), **ranks(flags)) as llm, ThreadPoolExecutor(1) as thread:
        pool = llm._engine.pool
        running, sums = thread.submit(llm.generate, PROMPTS, PARAMS), []
        while not running.done():
            sums += pool.call(SumRanks()).result()
        assert len(sums) > 4
        assert set(sums) == {3}
        assert_same(running.result(), llm.generate(PROMPTS, PARAMS))

        results = llm._call(Note("kept"), keep_as="a")
        assert [each[:3] for each in results] == [[["kept"], n, leaders[n]] for n in range(2)]
        with pytest.raises(CommandError, match="Rank 1 says no"):
            llm._call(Refuse(1), keep_as="b")
        if flags == "tp2":
            llm._call(Note("forgotten"), keep_as="c")
            llm._call(Note("lost"), forget=["c"])
            assert llm._call(CrashOnce(str(tmp_path / "crashed"))) == [["kept"]] * 2
    with pytest.raises(EngineDeadError):
        pool.call(Note()).result()


def test_a_command_that_stops_the_engine_twice_fails_and_the_next_runs():
    queue, first, second = CommandQueue(1), Call.pack(Note("a")), Call.pack(Note("b"))
    failing, passing = queue.add(first, "a", ()), queue.add(second, None, ())
    for _ in range(2):
        assert queue.take_pending() == first
        queue.record_crash("it was killed")
    with pytest.raises(CommandError, match="twice: it was killed"):
        failing.result(0)
    assert queue.take_pending() == second
    queue.record(0, Reply(7))
    assert passing.result(0) == [7]


def test_a_restart_fails_if_a_kept_command_is_refused():
    queue = CommandQueue(1)
    queue.add(Call.pack(Note("a")), "a", ())
    queue.take_pending()
    queue.record(0, Reply())
    queue.record_crash("it was killed")
    assert queue.take_pending().unpack() == Note("a")
    with pytest.raises(StartupError, match="gone"):
        queue.record(0, Reply(error="The file is gone."))


def test_a_stopped_replica_is_left_out_of_the_results():
    stopped, serving = CommandQueue(1), CommandQueue(1)
    results = gather([each.add(Call.pack(Note()), None, ()) for each in (stopped, serving)])
    stopped.close("It stopped.")
    assert not results.done()
    serving.record(0, Reply(1))
    assert results.result(0) == [1]
