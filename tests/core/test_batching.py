"""On the CPU plugin, a request's tokens and logprobs are the same bits whatever else runs."""

import random

import pytest

from core import SamplingParams
from tests.support.checkpoints import random_tokens
from tests.support.oracle import assert_no_leak, tiny

PROCESSORS = [
    *({}, {}, {}),
    {"allowed_token_ids": [2, *range(7, 12)], "dry_multiplier": 0.8, "dry_allowed_length": 1},
    {"xtc_probability": 0.5, "xtc_threshold": 0.01},
]


def random_request(rng):
    prompt = random_tokens(300, seed=rng.randrange(2))[: rng.choice([1, 16, 40, 270])]
    prompt += random_tokens(rng.randrange(20), seed=rng.randrange(100))
    params = SamplingParams(
        max_tokens=rng.randint(1, 70),
        seed=rng.randrange(1000),
        temperature=rng.choice([0, 0.8, 1]),
        top_k=rng.choice([0, 20]),
        top_p=rng.choice([1, 0.9]),
        repetition_penalty=rng.choice([1, 1.2]),
        frequency_penalty=rng.choice([0, 0.5]),
        logit_bias=rng.choice([None, {2: 3, 7: 1}]),
        min_tokens=rng.choice([0, 1]),
        logprobs=rng.choice([0, 3]),
        prompt_logprobs=rng.choice([None, None, 2]),
    )
    params = params.model_copy(update=PROCESSORS[params.seed % len(PROCESSORS)])
    return prompt, params


def stress(llm, solo, seed):
    """Random arrivals and aborts. Returns how many prompt tokens came from the cache."""
    rng, engine = random.Random(seed), llm._engine
    pending = [random_request(rng) for _ in range(25)]
    owners, started, aborted = {}, [], set()
    while pending or engine.scheduler.busy:
        if pending and rng.random() < 0.3:
            prompt, params = pending.pop()
            (generation,) = llm._input_processor.accept(prompt, params, rng.randrange(3))
            owners[generation.requests[0].id] = generation
            started.append((prompt, params, generation))
            engine.scheduler.add(generation.requests[0])
        if owners and rng.random() < 0.02:
            victim = rng.choice(list(owners))
            aborted.add(owners[victim])
            engine.scheduler.abort(victim)
        for update in engine.step():
            owners[update.id].apply(update)

    cached = 0
    for prompt, params, generation in started:
        got, (want,) = generation.take(), solo.generate(prompt, params)
        cached += got.num_cached_tokens
        if generation in aborted and not got.finished:
            tokens = got.outputs[0].token_ids if got.outputs else []
            assert tokens == want.outputs[0].token_ids[: len(tokens)]
        else:
            assert (got.outputs, got.prompt_logprobs) == (want.outputs, want.prompt_logprobs)
    assert_no_leak(llm)
    return cached


@pytest.mark.parametrize(
    ("seed", "budget", "overlap"), [(0, 64, True), (1, 23, True), (2, 300, False)]
)
def test_arrivals_aborts_shared_prefixes_and_a_starved_cache(tiny_llama, seed, budget, overlap):
    solo = tiny(tiny_llama, enable_prefix_caching=False, enforce_eager=True, async_scheduling=False)
    llm = tiny(
        tiny_llama,
        num_gpu_blocks_override=26,
        max_num_batched_tokens=budget,
        async_scheduling=overlap,
    )
    assert stress(llm, solo, seed) > 0
    assert llm._engine.scheduler.preemptions > 0


def test_padding_of_a_captured_step_touches_no_request(tiny_llama):
    llm = tiny(tiny_llama, max_num_seqs=32)
    prompts = [random_tokens(5 + i, seed=i) for i in range(19)]  # runs as 20
    params = SamplingParams(temperature=0, logprobs=1, ignore_eos=True)
    together = [output.outputs for output in llm.generate(prompts, params)]
    assert (20, 1) in llm._engine.model_runner.graph_runner._captures
    assert together == [llm.generate(prompt, params)[0].outputs for prompt in prompts]
