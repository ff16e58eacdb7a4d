"""When steps are captured, and what happens if a capture fails."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import HashStore

from core import SamplingParams
from core.engine.agreement import CaptureAgreement
from core.engine.rendezvous import Rendezvous
from core.errors import StartupError
from core.layers import Model, ModelConfig
from core.parallel.layout import ParallelLayout
from core.platforms import CaptureError, Capturer
from core.worker.graph_runner import GraphRunner
from core.worker.input_builder import StepInputs
from core_cpu.capture import CallListCapturer
from tests.support.oracle import tiny


@pytest.mark.usefixtures("always_draft")
def test_warm_up_captures_every_shape_that_drafts_can_be_padded_to(tiny_llama, monkeypatch):
    """Five requests with three drafts fit a budget of 20 tokens, and are padded to 8 x 4."""
    monkeypatch.setattr(CallListCapturer, "lazy", False)
    monkeypatch.setattr(CallListCapturer, "sizes", lambda _, most: [1, 2, 4, 8])
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    llm = tiny(tiny_llama, speculative_config=drafts, max_num_batched_tokens=20, max_num_seqs=8)
    runner, shapes = llm._engine.model_runner.graph_runner, set()
    warmed, forward = set(runner._captures), runner.forward
    monkeypatch.setattr(runner, "forward", lambda step: (shapes.add(step.shape), forward(step))[1])
    llm.generate([[7, 8, 7]] * 5, SamplingParams(max_tokens=20, ignore_eos=True))
    assert (8, 4) in shapes
    assert shapes - {None} <= warmed == set(runner._captures)


class TwoCollectives(Model):
    """A model whose ranks meet twice in a step, and check that they meet at the same place."""

    def __init__(self, rank, barrier, places):
        super().__init__(ModelConfig({}))
        self.rank, self.barrier, self.places, self.fails_at = rank, barrier, places, None

    def forward(self, batch):
        for place in range(3):
            if place == self.fails_at:
                self.fails_at = None
                raise CaptureError("runs out of luck")
            if place < 2:
                self.places[self.rank] = place
                self.barrier.wait(60)
                assert self.places[0] == self.places[1], "the collectives no longer match"
                self.barrier.wait(60)
        return torch.zeros(1, 1)

    def logits(self, hidden):
        return hidden


class Replays(Capturer):
    lazy = True

    def sizes(self, most):
        return [1]

    def capture(self, step):
        return step(), step

    def split(self, function):
        return function


def run_two_ranks(failures, timeout):
    """Each rank's error, or else how many graphs it has after two steps."""
    store, barrier, places = HashStore(), threading.Barrier(2), [0, 0]
    store.set_timeout(timedelta(seconds=60))

    def rank(number):
        model = TwoCollectives(number, barrier, places)
        model.fails_at = failures[number]
        agreement = CaptureAgreement(Rendezvous(ParallelLayout(1, 2, 1, 1), number, store), timeout)
        runner = GraphRunner(model, Replays(), 1, agreement)
        try:
            for _ in range(2):
                runner.forward(StepInputs(None, lambda: None, True, (1, 1)))
        except Exception as error:
            barrier.abort()  # as the supervisor kills the other ranks
            return error
        return len(runner._captures)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(rank, range(2)))


@pytest.mark.parametrize(
    ("failures", "graphs"), [((None, None), 1), ((1, 1), 0), ((None, 2), 0), ((2, None), 0)]
)
def test_ranks_fall_back_to_eager_steps_together_or_not_at_all(failures, graphs):
    assert run_two_ranks(failures, timeout=60) == [graphs, graphs]


def test_a_rank_that_leaves_the_others_in_a_collective_says_so():
    _, error = run_two_ranks((None, 1), timeout=0.2)
    assert isinstance(error, StartupError)
    assert "rank 1" in str(error)
    assert "runs out of luck. Use --enforce-eager" in str(error)
