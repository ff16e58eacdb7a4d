"""Speculation with n-gram drafts. The other drafters have files of their own."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from core import LLM, SamplingParams, ops
from core.errors import StartupError
from core.layers import Layer
from core.messages import Sampling
from core.settings import EngineSettings
from core.settings.speculation import SpeculativeConfig
from core.speculation import DraftContext
from core.step.schedule import Admission, SchedulerOutput
from core.worker.speculation.mtp import MTPDrafter
from core.worker.speculation.policy import DraftPolicy
from tests.core.test_batching import stress
from tests.support import checkpoints
from tests.support.oracle import assert_no_leak, tiny

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
LOOPING = {"logit_bias": {7: 30, 8: 30}, "ignore_eos": True, "logprobs": 2, "seed": 0}


@given(st.lists(st.integers(1, 3), min_size=1, max_size=20))
def test_lookup_finds_the_longest_and_latest_match(tokens):
    matches = [
        end
        for size in (2, 3)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    history, newest = torch.tensor([[*tokens, 1, 2]]).int(), torch.tensor([len(tokens) - 1])
    drafts, offered = ops.lookup(
        history, torch.tensor([0]), newest, ops.LookupSpec("int32", 2, 3, 4)
    )
    assert drafts[0, :offered].tolist() == ((tokens[matches[-1] :] * 4)[:4] if matches else [])


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.usefixtures("always_draft")
def test_output_is_unchanged_through_batches_stops_penalties_and_preemption(tiny_llama, overlap):
    llm = tiny(
        tiny_llama,
        speculative_config=NGRAM,
        num_gpu_blocks_override=26,
        max_num_batched_tokens=40,
        async_scheduling=overlap,
    )
    assert stress(llm, tiny(tiny_llama), seed=3) > 0
    assert llm._engine.scheduler.preemptions > 0
    assert any(width == 5 for _, width in llm._engine.model_runner.graph_runner._captures)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.usefixtures("always_draft")
def test_accepted_drafts_respect_every_ending(tmp_path, family):
    folder = checkpoints.write(tmp_path, family)
    plain, drafting = (
        tiny(folder),
        tiny(folder, speculative_config=NGRAM, num_gpu_blocks_override=32),
    )
    cases = [
        (
            [7] * 490,
            SamplingParams(max_tokens=None, temperature=0, **LOOPING),
        ),  # to the last position
        *(([7, 8], SamplingParams(max_tokens=n, temperature=0, **LOOPING)) for n in range(14, 20)),
        ([7, 8], SamplingParams(max_tokens=60, frequency_penalty=0.05, **LOOPING)),
        ([7] * 9, SamplingParams(max_tokens=60, min_tokens=17, stop_token_ids=[8], **LOOPING)),
    ]
    got, want = (llm.generate(*zip(*cases, strict=True)) for llm in (drafting, plain))
    assert [output.outputs for output in got] == [output.outputs for output in want]
    assert all(0 < output.num_accepted_tokens <= output.num_drafted_tokens for output in got)
    assert_no_leak(drafting)


def test_it_backs_off_where_drafts_fail_or_arithmetic_is_scarce(tiny_llama):
    llm = tiny(tiny_llama, speculative_config=NGRAM, max_num_seqs=64)

    def drafts_per_token(**params):
        (output,) = llm.generate(list(range(3, 301)), SamplingParams(max_tokens=100, **params))
        return output.num_drafted_tokens / 100 / len(output.outputs)

    assert drafts_per_token(temperature=0, **LOOPING) > 0.5
    assert drafts_per_token(temperature=5, seed=0, ignore_eos=True) < 0.2  # always a match, wrong
    assert drafts_per_token(temperature=5, n=64, **LOOPING) < 0.05  # right half of the time


class Weights(Layer):
    """A layer of so many one-byte weights."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def work(self, tokens):
        return self.size, tokens * self.size


def test_launches_favour_free_drafts_and_count_against_drafting_passes():
    def verified(requests, draft_layers, launch_bytes):
        target, draft = ([Weights(size) for _ in range(20)] for size in (1e6, 1e4))
        model = torch.nn.ModuleList([*target, head := torch.nn.ModuleList(draft[:draft_layers])])
        config = SpeculativeConfig(method="mtp", num_speculative_tokens=8)
        drafter = MTPDrafter(DraftContext(config, model, 0, head, None))
        platform = SimpleNamespace(
            macs_per_byte=100, launch_bytes=launch_bytes, settings=EngineSettings()
        )
        policy, rows = DraftPolicy(drafter, [model], platform, 8192), list(range(requests))
        admissions = [Admission(row, [1], 1, 0, [], Sampling(9)) for row in rows]
        step = SchedulerOutput(rows, [1] * requests, rows, admissions=admissions)
        return [policy.choose(step)[0] for _ in range(2)][-1]

    assert verified(256, 0, launch_bytes=0) == 0 < verified(256, 0, launch_bytes=1e7)
    assert verified(1, 20, launch_bytes=1e7) < verified(1, 20, launch_bytes=0)


def test_a_real_model_repeats_a_passage_in_few_steps(caplog):
    passage = (
        "The ferry leaves the north pier at seven, calls at two islands, and is back by noon. "
    )
    prompt, params = (
        passage * 2 + "The ferry",
        SamplingParams(temperature=0, max_tokens=80, stop="XX"),
    )
    config = '{"method": "ngram", "num_speculative_tokens": 5}'
    with LLM(checkpoints.SMOL, speculative_config=config) as llm:
        (output,) = llm.generate(prompt, params)
    assert (passage * 9).startswith(prompt + output.outputs[0].text)
    assert output.num_accepted_tokens > 55
    assert "drafts accepted" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"method": "ngrams", "num_speculative_tokens": 1}', "Did you mean"),
        ('{"method": "ngram"}', "num_speculative_tokens is required"),
        (NGRAM | {"model": "other"}, 'takes no "model"'),
        ({"num_speculative_tokens": 1}, 'needs a "method"'),
        ({"method": "draft_model", "num_speculative_tokens": 1}, 'needs a "model"'),
        (NGRAM | {"quantization": "fp8"}, 'no "model" that it applies to'),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "above its"),
    ],
)
def test_bad_configs(tiny_llama, config, message):
    with pytest.raises(StartupError, match=f"--speculative-config.*{message}"):
        tiny(tiny_llama, speculative_config=config)
