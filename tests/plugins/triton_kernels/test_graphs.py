"""Whole steps in graphs under --emulate: how many calls Python makes, and that nothing changes."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from core import LLM, SamplingParams, StructuredOutputsParams
from core.platforms import Tracer
from core_triton.runtime import emulation, stalls
from core_triton.runtime.graphs import GraphCapturer
from core_triton.runtime.stream import GpuStream
from tests.support import checkpoints, hub
from tests.support.checkpoints import random_tokens
from tests.support.gpus import emulated, emulating
from tests.support.mtp import MTP, DeepseekMTP, QwenMTP
from tests.support.oracle import tiny

FULL = pytest.mark.full


class Calls(Tracer):
    """Counts what Python asks of the device: graph replays, kernel launches and torch operations,
    copies to and from the host among them. What a graph replays is not counted."""

    def __init__(self):
        self.paused, self.steps = True, []

    def operation(self, function, args, kwargs):
        if "empty" not in function.name() and "view" not in function.name():
            self.steps[-1][function.name()] += 1
        return function(*args, **kwargs)

    def counting(self, name, function):
        def call(*args, **kwargs):
            was, self.paused = self.paused, True
            if name and not was:
                self.steps[-1][name] += 1
            try:
                return function(*args, **kwargs)
            finally:
                self.paused = was

        return call

    @contextmanager
    def in_every_step(self):
        submit = GpuStream.submit

        def watched(stream, work):
            self.steps.append(Counter())
            with self.watching():
                return submit(stream, work)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GpuStream, "submit", watched)
            patch.setattr(emulation, "_interpret", self.counting("launch", emulation._interpret))
            patch.setattr(GpuStream, "_pin", self.counting(None, GpuStream._pin))  # on the host
            self.paused = False
            yield self.steps
        self.paused, self.steps = True, []


@pytest.fixture
def calls(monkeypatch):
    counter, graph = Calls(), emulation._EmulatedGraph
    monkeypatch.setattr(graph, "replay", counter.counting("replay", graph.replay))
    return counter


@pytest.fixture(autouse=True)
def _no_profile(monkeypatch):
    """Profiling compiles kernels and measures memory, and the interpreter needs neither."""
    monkeypatch.setattr("core.worker.model_runner.ModelRunner.profile_run", lambda _: None)


def test_a_decode_step_with_sampling_and_three_mtp_drafts_is_six_calls(
    tmp_path, calls, always_draft, monkeypatch
):
    monkeypatch.setattr(GraphCapturer, "token_sizes", lambda *_: [])
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
    llm = tiny(DeepseekMTP(tmp_path).folder, speculative_config=MTP, **emulating("gfx942") | limits)
    params = SamplingParams(max_tokens=3, temperature=0.05, top_p=0.9, seed=0, ignore_eos=True)
    with calls.in_every_step() as steps:
        (output,) = llm.generate(random_tokens(7), params)  # a decode brings its second page
    assert output.num_drafted_tokens >= 3
    assert len(steps) > 1
    assert steps[1] == {"replay": 4, "aten::copy_": 2}  # an upload and a download
    assert all(step <= steps[1] for step in steps[2:])


@pytest.mark.parametrize("tokens", [16, pytest.param(512, marks=FULL)])
def test_a_layer_of_a_mixed_step_is_three_calls(tmp_path, calls, monkeypatch, tokens):
    sizes = GraphCapturer.token_sizes

    def largest(capturer, most):
        capturer.max_tokens = 512  # as on a real device
        return sizes(capturer, most)[-1:]

    def mixed_step(layers):
        folder = checkpoints.write(tmp_path / str(layers), "llama", num_hidden_layers=layers)
        llm = tiny(folder, max_num_seqs=2, max_num_batched_tokens=tokens, **emulating("sm_90"))
        # The second prompt's last chunk runs beside the first one's decode.
        prompts = [random_tokens(tokens - 2), random_tokens(tokens - 3, seed=1)]
        with calls.in_every_step() as steps:
            llm.generate(prompts, [SamplingParams(max_tokens=n, ignore_eos=True) for n in (2, 1)])
        return steps[-1]

    monkeypatch.setattr(GraphCapturer, "token_sizes", largest)
    assert mixed_step(2) - mixed_step(1) == {"replay": 1, "launch": 2}


@FULL
@pytest.mark.parametrize("family", ["deepseek-mtp", "qwen-mtp", "gpt-oss"])
def test_graphs_equal_eager_steps_and_nothing_stalls(tmp_path, always_draft, family):
    """In fp32, since padding changes which kernel variants run, and so their rounding."""
    checkpoint = {"qwen-mtp": QwenMTP, "deepseek-mtp": DeepseekMTP}.get(family)
    folder = checkpoint(tmp_path).folder if checkpoint else hub.saved(family)
    drafts = {"method": "mtp" if checkpoint else "ngram", "num_speculative_tokens": 1}
    settings = emulating("gfx942") | {"max_num_seqs": 2, "max_num_batched_tokens": 16}
    settings |= {"dtype": "float32", "speculative_config": drafts, "tokenizer": checkpoints.SMOL}
    common = {"max_tokens": 5, "seed": 1, "logprobs": 1}
    params = [
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="a{9}"), **common),
        SamplingParams(presence_penalty=1, xtc_probability=1, dry_multiplier=1, **common),
    ]
    prompts, results = [random_tokens(5), random_tokens(21, seed=1)], []
    for eager in (True, False):
        with LLM(folder, enforce_eager=eager, **settings) as llm, stalls.watch(True) as found:
            results.append([each.outputs[0] for each in llm.generate(prompts, params)])
        assert not found
    for want, got in zip(*results, strict=True):
        assert got.token_ids == want.token_ids
        assert got.cumulative_logprob == pytest.approx(want.cumulative_logprob, abs=1e-4)


def test_a_replay_owns_none_of_the_tensors_around_a_split():
    """Or each layer would keep its activations, for every size."""
    capturer, x, seen = emulated("sm_90").capturer(), torch.ones(3), []

    def outside(y):
        seen.append(y)
        return y + 1

    split = capturer.split(outside)
    result, replay = capturer.capture(lambda: split(x * 2) * 3)
    x += 1
    replay()
    assert result.tolist() == [15] * 3
    _, captured, replayed = (each.untyped_storage() for each in seen)
    assert replayed.data_ptr() == captured.data_ptr()
    assert captured.resizable()
    assert not replayed.resizable()  # as no storage is that borrows its memory
