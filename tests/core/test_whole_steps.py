"""Graphs for whole steps, as on a GPU, but recorded by the CPU's capturer.

That is quick, and a replay must then have the very bits of an eager step. The emulated GPUs' tests
cover their own runtime.
"""

import pytest

from core import SamplingParams
from core.worker.graph_set import GraphSet
from core_models_common.llama import Llama
from tests.core.test_batching import stress
from tests.core.test_cache_groups import ALWAYS_DRAFT
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.deepseek_v4_mtp import V4MTP
from tests.support.mtp import MTP, DeepseekMTP, QwenMTP
from tests.support.oracle import tiny

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 50, "num_gpu_blocks_override": 26}
MTP_CHECKPOINTS = {"qwen-mtp": QwenMTP, "deepseek-mtp": DeepseekMTP, "v4-mtp": V4MTP}
FULL = pytest.mark.full

WHOLE_STEPS = """
from core.platforms.thread_stream import ThreadStream
from core_cpu.capture import CallListCapturer

def capture_whole_steps(patch=setattr, submit=ThreadStream.submit):
    def submit_and_copy(stream, work):
        return submit(stream, lambda: {name: each.clone() for name, each in work().items()})

    patch(ThreadStream, "submit", submit_and_copy)
    patch(CallListCapturer, "whole_steps", True)
    patch(CallListCapturer, "lazy", False)
    patch(CallListCapturer, "sizes", lambda _, most: [2, 4])
    patch(CallListCapturer, "token_sizes", lambda _, most: [8, 24])
"""
"""It is text, so that a plugin can take it to the ranks' processes too."""


@pytest.fixture
def whole_steps(monkeypatch):
    exec(WHOLE_STEPS, names := {})
    names["capture_whole_steps"](monkeypatch.setattr)


@pytest.mark.parametrize(
    "family",
    [
        "qwen-mtp",
        "gpt-oss",
        *(
            pytest.param(family, marks=FULL)
            for family in ("deepseek-mtp", "v4-mtp", "nemotron3", "gemma4-shared-kv")
        ),
    ],
)
@pytest.mark.usefixtures("whole_steps", "always_draft")
def test_replays_change_no_bit_and_nothing_is_captured_late(family, tmp_path, monkeypatch):
    checkpoint = {"qwen-mtp": QwenMTP, "deepseek-mtp": DeepseekMTP, "v4-mtp": V4MTP}.get(family)
    folder = checkpoint(tmp_path).folder if checkpoint else hub.saved(family)
    drafts = MTP | {"num_speculative_tokens": 2} if checkpoint else NGRAM
    llm = tiny(folder, speculative_config=drafts, **LIMITS)
    solo, run, shapes = tiny(folder, enforce_eager=True), GraphSet.run, set()

    def replay_only(graphs, shape, *functions):
        assert shape is None or shape in graphs
        shapes.add(shape)
        return run(graphs, shape, *functions)

    monkeypatch.setattr(GraphSet, "run", replay_only)
    assert stress(llm, solo, seed=2) > 0
    plain = ([5, 6, 5], SamplingParams(max_tokens=20, seed=0))  # with no processor or logprobs
    assert llm.generate(*plain)[0].outputs == solo.generate(*plain)[0].outputs
    assert {8, 24, (2, 3), (2, 3, True), (2, 3, False)} <= shapes


@pytest.mark.usefixtures("whole_steps", "always_draft")
def test_captured_drafts_are_the_eager_ones(tmp_path):
    folder, prompts = DeepseekMTP(tmp_path).folder, [random_tokens(n, n) for n in (5, 9, 30)]
    params = [SamplingParams(max_tokens=30, seed=n, frequency_penalty=n % 2) for n in range(3)]
    options = LIMITS | {"speculative_config": MTP}
    got, want = (
        [
            (each.num_drafted_tokens, each.num_accepted_tokens)
            for each in tiny(folder, enforce_eager=eager, **options).generate(prompts, params)
        ]
        for eager in (False, True)
    )
    assert got == want
    assert all(0 < accepted < drafted for drafted, accepted in got)


@pytest.mark.usefixtures("whole_steps")
def test_a_model_that_reads_request_lengths_keeps_only_its_decode_graphs(
    tiny_llama, monkeypatch, caplog
):
    forward = Llama.forward
    monkeypatch.setattr(
        Llama, "forward", lambda model, batch: forward(model, batch) + 0 * batch.context_lens[0]
    )
    prompts, params = [[5, 6, 7], [8] * 9], SamplingParams(seed=0, logprobs=0)
    llm, eager = (tiny(tiny_llama, enforce_eager=each, **LIMITS) for each in (False, True))
    got, want = ([o.outputs for o in each.generate(prompts, params)] for each in (llm, eager))
    assert got == want
    assert set(llm._engine.model_runner.graph_runner._captures) == {(2, 1), (4, 1)}
    assert "reads batch.context_lens outside attention" in caplog.text


@FULL
@pytest.mark.parametrize(
    "layout",
    [{"pipeline_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_dp_attention": True}],
    ids=["pipeline", "dp-attention"],
)
@pytest.mark.usefixtures("whole_steps", "always_draft")  # which undo what the plugin does here
def test_several_ranks_replay_what_one_runs_eagerly(tmp_path, install_plugin, capfd, layout):
    folder, prompts = DeepseekMTP(tmp_path).folder, [random_tokens(n, n) for n in (5, 60, 9, 20)]
    params = [SamplingParams(max_tokens=9 * n, seed=n, dry_multiplier=n % 2) for n in range(1, 5)]
    want = tiny(folder, enforce_eager=True).generate(prompts, params)
    install_plugin("whole_steps", f"{ALWAYS_DRAFT}{WHOLE_STEPS}\ncapture_whole_steps()")
    with tiny(folder, speculative_config=MTP, **LIMITS | layout) as llm:
        got = llm.generate(prompts, params)
    assert [each.outputs for each in got] == [each.outputs for each in want]
    assert sum(each.num_accepted_tokens for each in got) > 0
    assert "cannot be captured" not in capfd.readouterr().err
