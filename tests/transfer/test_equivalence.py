"""A prefiller and a decoder that move pages by NIXL, against one engine."""

from functools import partial

import pytest
import torch

from core import SamplingParams
from tests.core.test_batching import stress
from tests.lora.adapters import DENSE, save_adapter
from tests.parallel.test_equivalence import MTP, NGRAM, ranks
from tests.support import drafters
from tests.support.checkpoints import random_tokens
from tests.support.oracle import reference_model, tiny
from tests.transfer.pairs import (
    HOLD,
    bits,
    decode,
    decoder_config,
    free_port,
    prefill,
    prefiller_config,
    wait_until_free,
    with_transfer,
)

PROMPTS = [random_tokens(length, seed=length) for length in (150, 3, 97, 64)]
PARAMS = SamplingParams(n=2, max_tokens=12, temperature=1, seed=1, ignore_eos=True, logprobs=1)


def case(model, prefiller="", decoder="", quick=False, **settings):
    name = f"{model} [{prefiller}] [{decoder}] {' '.join(settings)}".strip()
    marks = [pytest.mark.full] * (not quick)
    return pytest.param(model, ranks(prefiller), ranks(decoder), settings, id=name, marks=marks)


def disaggregated(model, prefiller, decoder, settings, prompts=PROMPTS, params=PARAMS):
    """Returns the decoder's outputs, once it is sure that their prompts came from the prefiller."""
    port = free_port()
    # The small buffer makes a transfer of several reads, and the small budget a prefill of chunks.
    sender = prefiller | {
        "kv_transfer_config": prefiller_config(port),
        "max_num_batched_tokens": 40,
    }
    receiver = decoder | {"kv_transfer_config": decoder_config(f"{port}-{port + 3}", buffer="64K")}
    with tiny(model, **settings, **sender) as first, tiny(model, **settings, **receiver) as second:
        transfers = prefill(first, prompts, params)
        outputs = decode(second, prompts, params, transfers)
    for prompt, transfer, output in zip(prompts, transfers, outputs, strict=True):
        assert len(prompt) > output.num_cached_tokens == transfer["remote_num_tokens"]
        assert len(prompt) - output.num_cached_tokens < 32
    return outputs


@pytest.mark.parametrize(
    ("model", "prefiller", "decoder", "settings"),
    [
        case("llama"),
        case("qwen3-next", kv_offloading_size=0.05),
        case("qwen3-next", quick=True),
        case("llama", kv_cache_dtype="fp8"),
        case("llama", **NGRAM),
        case("mtp", **MTP),
        *map(case, ("gpt-oss", "mistral", "gemma4-shared-kv", "nemotron3", "minimax-m3")),
        *map(case, ("deepseek-v3.2", "deepseek-v4")),
        case("llama", "pp2", ""),
        case("qwen3-next", "", "pp2"),
        case("llama", "dp2", "dp2"),
    ],
)
def test_two_engines_give_the_same_bits_as_one(models, model, prefiller, decoder, settings):
    expected = tiny(models(model), **settings).generate(PROMPTS, PARAMS)
    assert bits(disaggregated(models(model), prefiller, decoder, settings)) == bits(expected)


@pytest.mark.parametrize(
    ("model", "prefiller", "decoder", "settings"),
    [
        case("qwen3-next", "", "tp2"),
        case("qwen3-next", "tp2", ""),
        case("nemotron3", "tp2", ""),
        case("odd-heads", "tp2", "tp4"),
        case("gpt-oss", "tp2 pp2", ""),
        case("minimax-m3", "", "tp2"),
        case("deepseek-v3.2", "tp2", "tp2 dpa"),
        case("deepseek-v4", "", "tp2"),
        case("llama", "", "tp2", platform="reference"),
    ],
)
def test_the_two_sides_may_differ_in_tp_size(models, model, prefiller, decoder, settings):
    """TP sums in another order, which may tip a sample. So one rank scores the decoder's tokens,
    within the bound of the ranks' own test."""
    settings = settings | {"dtype": "float32"}
    alone = tiny(models(model), **settings)
    for output in disaggregated(models(model), prefiller, decoder, settings):
        for choice in output.outputs:
            tokens = [*output.prompt_token_ids, *choice.token_ids]
            (expected,) = alone.generate([tokens], SamplingParams(max_tokens=1, prompt_logprobs=0))
            scores = [
                torch.tensor([p[t].logprob for t, p in zip(choice.token_ids, each, strict=True)])
                for each in (choice.logprobs, expected.prompt_logprobs[-PARAMS.max_tokens :])
            ]
            torch.testing.assert_close(*scores, atol=4e-5, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["copy of llama", "eagle3"])
def test_a_decoder_drafts_after_a_transfer(always_draft, name):
    model, prompts, greedy = drafters.drafter(name), drafters.PROMPTS[:1], drafters.GREEDY[0]
    settings = {"speculative_config": model.config(), "dtype": "float32"}
    (expected,) = tiny(model.target.folder, **settings).generate(prompts, greedy)
    (output,) = disaggregated(model.target.folder, {}, {}, settings, prompts, greedy)
    assert output.outputs == expected.outputs
    assert output.num_accepted_tokens > 0
    if name == "eagle3":  # its pages moved too, whereas a draft model must first catch up
        assert output.num_accepted_tokens == expected.num_accepted_tokens


@pytest.mark.full
def test_an_adapters_pages_serve_that_adapter_alone(tiny_llama, tmp_path):
    port, prompt = free_port(), PROMPTS[0]
    adapter = save_adapter(reference_model(tiny_llama), tmp_path, target_modules=DENSE)
    start = partial(tiny, tiny_llama, enable_lora=True)
    with (
        start() as alone,
        start(kv_transfer_config=prefiller_config(port)) as prefiller,
        start(kv_transfer_config=decoder_config(port)) as decoder,
    ):
        for asked, cached in ((None, 0), (adapter, 144)):
            (held,) = prefiller.generate(prompt, with_transfer(PARAMS, HOLD), lora_request=adapter)
            params = with_transfer(PARAMS, held.kv_transfer_params)
            outputs = decoder.generate(prompt, params, lora_request=asked)
            assert bits(outputs) == bits(alone.generate(prompt, PARAMS, lora_request=asked))
            assert outputs[0].num_cached_tokens == cached


@pytest.mark.full
def test_pages_move_between_processes_by_the_transport_that_ucx_prefers(models, monkeypatch):
    monkeypatch.delenv("UCX_TLS")
    outputs = disaggregated(models("llama"), ranks("pp2"), {}, {})
    assert bits(outputs) == bits(tiny(models("llama")).generate(PROMPTS, PARAMS))


@pytest.mark.parametrize(
    ("model", "seed"), [("llama", 0), pytest.param("qwen3-next", 1, marks=pytest.mark.full)]
)
def test_arrivals_aborts_shared_prefixes_and_a_starved_decoder(models, model, seed):
    port, model = free_port(), models(model)
    solo = tiny(model, enable_prefix_caching=False, enforce_eager=True, async_scheduling=False)
    starved = {"num_gpu_blocks_override": 26, "max_num_batched_tokens": 64}
    with (
        tiny(model, kv_transfer_config=prefiller_config(port)) as prefiller,
        tiny(model, kv_transfer_config=decoder_config(port), **starved) as decoder,
    ):
        accept = decoder._input_processor.accept

        def route(prompt, params, priority):
            (transfer,) = prefill(prefiller, [prompt], params)
            return accept(prompt, with_transfer(params, transfer), priority)

        decoder._input_processor.accept = route
        stress(decoder, solo, seed)
        counts = decoder._engine.scheduler.stats.connectors
        assert counts["loaded_tokens_total"] > counts["transfer_failures_total"] == 0
        wait_until_free(prefiller)
