import math
from collections import Counter

import pytest
import torch
from pydantic import ValidationError
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from core import SamplingParams
from core.errors import InvalidRequestError
from core.ops.sampling import uniform
from tests.support import checkpoints
from tests.support.oracle import all_logprobs, assert_no_leak, reference_model, tiny

PROMPT = checkpoints.random_tokens(12)
EOS = 2


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request, tiny_llama):
    return tiny(tiny_llama, platform=request.param, dtype="float32", max_num_seqs=128)


@pytest.fixture(scope="module")
def model(tiny_llama):
    return reference_model(tiny_llama)


def choice(llm, **params):
    return llm.generate(PROMPT, SamplingParams(**params))[0].outputs[0]


def test_noise_is_splitmix64():
    """Its first outputs from seed 0 are well known."""
    known = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    drawn = uniform(torch.zeros(3, dtype=torch.int64), torch.tensor([1, 2, 3]))
    assert drawn.tolist() == [(z >> 11) / 2**53 for z in known]


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({"temperature": 0.7}, [TemperatureLogitsWarper(0.7)]),
        ({"top_k": 4}, [TopKLogitsWarper(4)]),
        ({"top_p": 0.3}, [TopPLogitsWarper(0.3)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 1.5, "min_p": 0.1, "top_k": 30, "top_p": 0.6},
            [
                TemperatureLogitsWarper(1.5),
                MinPLogitsWarper(0.1),
                TopKLogitsWarper(30),
                TopPLogitsWarper(0.6),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(llm, model, params, warpers):
    scores = all_logprobs(model, PROMPT[:2])[-1:]
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0]
    draws = 1000
    (output,) = llm.generate(PROMPT[:2], SamplingParams(n=draws, max_tokens=1, seed=1, **params))
    counts = Counter(each.token_ids[0] for each in output.outputs)
    for token, p in enumerate(expected.tolist()):
        slack = 4 * math.sqrt(draws * p * (1 - p)) + 2 if p else 0
        assert abs(counts[token] - draws * p) <= slack, token


def test_penalties_and_bias_follow_their_definitions(llm, model):
    tokens = list(PROMPT)
    for _ in range(30):
        with torch.no_grad():
            logits = model(torch.tensor([tokens])).logits[:, -1]
        logits[0, [5, 9]] += torch.tensor([9.0, 7.0])
        logits = RepetitionPenaltyLogitsProcessor(1.1)(torch.tensor([tokens]), logits)[0]
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= 0.4 * count + 0.7
        tokens.append(int(logits.argmax()))
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.4, "presence_penalty": 0.7}
    got = choice(
        llm, max_tokens=30, temperature=0, ignore_eos=True, logit_bias={5: 9, 9: 7}, **penalties
    )
    assert got.token_ids == tokens[len(PROMPT) :]
    assert 2 < got.token_ids.count(5) < 28


def test_logprobs_are_the_models_own_with_ranks_and_alternatives(llm, model):
    got = choice(llm, max_tokens=5, logprobs=4, temperature=2, seed=0, logit_bias={17: 100})
    expected = all_logprobs(model, PROMPT + got.token_ids)[len(PROMPT) - 1 : -1]
    for position, row in zip(got.logprobs, expected, strict=True):
        assert list(position) == list(dict.fromkeys([17, *row.topk(4).indices.tolist()]))
        for token, score in position.items():
            assert score.logprob == pytest.approx(row[token].item(), abs=2e-5)
            assert score.rank == (row > row[token]).sum() + 1
    assert got.cumulative_logprob == pytest.approx(expected[:, 17].sum().item(), abs=5e-5)


def test_seeded_choices_differ_and_repeat(llm):
    def choices(seed):
        (output,) = llm.generate(PROMPT, SamplingParams(n=4, seed=seed, ignore_eos=True))
        return [tuple(each.token_ids) for each in output.outputs]

    assert len(set(choices(3))) == 4
    assert choices(3) == choices(3) != choices(4)
    assert choices(None) != choices(None)


@pytest.mark.parametrize(
    "params", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_extremes_are_greedy(llm, params):
    assert choice(llm, **params).token_ids == choice(llm, temperature=0).token_ids


def test_stopping(llm):
    def ending(**params):
        got = choice(llm, max_tokens=6, **params)
        return len(got.token_ids), got.finish_reason, got.stop_reason

    assert ending(logit_bias={EOS: 100}) == (1, "stop", None)
    assert ending(logit_bias={EOS: 100}, min_tokens=3) == (4, "stop", None)
    assert ending(logit_bias={EOS: 100}, ignore_eos=True) == (6, "length", None)
    assert ending(logit_bias={9: 100}, stop_token_ids=[9], ignore_eos=True) == (1, "stop", 9)
    assert choice(llm, max_tokens=0).token_ids == []
    assert_no_leak(llm)


def test_output_ends_with_the_context(llm):
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    (output,) = llm.generate([5] * (llm.max_model_len - 3), params)
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ([1, 301], {}, "token id 301"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "integer"),
        ([1] * 512, {}, "maximum context length is 512"),
        ("text", {}, "no tokenizer"),
        (b"bytes", {}, "A prompt is"),
        ({"prompt": 5}, {}, "A prompt is"),
        ({"promt": "x"}, {}, "A prompt is"),
        ([1], {"logit_bias": {301: 1}}, "logit_bias has the token id"),
        ([1], {"stop_token_ids": [-4]}, "stop_token_ids"),
        ([1], {"logprobs": 21}, "--max-logprobs"),
        ([1], {"min_tokens": 17}, "min_tokens"),
    ],
)
def test_a_bad_prompt_refuses_the_whole_call_and_leaves_nothing(llm, prompt, params, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate([PROMPT, prompt], [SamplingParams(), SamplingParams(**params)])
    assert_no_leak(llm)


@pytest.mark.parametrize(
    "params", [{"temperature": math.nan}, {"top_p": 2}, {"n": 0}, {"stop": ""}, {"temprature": 1}]
)
def test_bad_parameters_are_named(params):
    with pytest.raises(ValidationError, match=next(iter(params))):
        SamplingParams(**params)


def test_defaults_come_from_generation_config(tmp_path):
    folder = checkpoints.write(tmp_path, "llama")
    (folder / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": [2, 9]}')
    llm = tiny(folder)
    assert choice(llm).token_ids == choice(llm, temperature=0).token_ids
    assert choice(llm, top_k=0, seed=0).token_ids != choice(llm).token_ids
    assert choice(llm, logit_bias={9: 100}).token_ids == [9]


def test_the_engine_seed_makes_unseeded_requests_repeatable(tiny_llama):
    first, second, other = (choice(tiny(tiny_llama, seed=seed)).token_ids for seed in (1, 1, 2))
    assert first == second != other
