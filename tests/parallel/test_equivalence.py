"""Real ranks over gloo, against one rank."""

import pytest
import torch

from core import SamplingParams
from core.cli import main
from core.errors import StartupError
from tests.support.checkpoints import random_tokens
from tests.support.gpus import emulating
from tests.support.oracle import scored, tiny

PROMPTS = [random_tokens(length, seed=length) for length in (70, 3, 33, 18, 5)]
PARAMS = [
    SamplingParams(
        max_tokens=8 + 6 * n,
        temperature=n % 2,
        seed=n,
        frequency_penalty=1,
        ignore_eos=True,
        logprobs=1,
        prompt_logprobs=0,
    )
    for n in range(5)
]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
NGRAM = {
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
}


def ranks(flags):
    names = {
        "tp": "tensor_parallel_size",
        "pp": "pipeline_parallel_size",
        "dp": "data_parallel_size",
    }
    switches = {"ep": "enable_expert_parallel", "dpa": "enable_dp_attention"}
    return dict(
        (switches[w], True) if w in switches else (names[w[:2]], int(w[2:])) for w in flags.split()
    )


def assert_same(outputs, expected, tolerance=4e-5):
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.outputs[0].token_ids == wanted.outputs[0].token_ids
        torch.testing.assert_close(scored(output), scored(wanted), atol=tolerance, rtol=0)


def case(model, flags, quick=False, **settings):
    name = " ".join(
        [
            model,
            flags,
            *(str(v.get("method") if isinstance(v, dict) else v) for v in settings.values()),
        ]
    )
    return pytest.param(model, flags, settings, id=name, marks=[pytest.mark.full] * (not quick))


LAYOUTS = ["tp2", "tp4", "pp2", "dp2"]
OF_EXPERTS = ["tp2 ep", "tp2 dpa"]


@pytest.mark.parametrize(
    ("model", "flags", "settings"),
    [
        case("odd-heads", "tp2", quantization="fp6"),
        case("mtp", "pp2", quick=True, **MTP),
        case("mtp", "dp2 dpa ep", quick=True, **MTP),
        *(case("llama", flags) for flags in LAYOUTS),
        *(
            case("llama-tied-biased", flags, quantization="fp8", quantize_head=True)
            for flags in LAYOUTS
        ),
        *(
            case(model, flags)
            for model in ("deepseek-v3", "deepseek-fp8")
            for flags in LAYOUTS + OF_EXPERTS
        ),
        case("deepseek-mxfp4", "tp3 ep"),
        case("deepseek-v3.2", "tp2 pp2 ep", quantization="mxfp4"),
        case("mtp", "tp2", **MTP),
        case("llama", "tp2 pp2", **NGRAM),
        *(case(model, "tp8") for model in ("v2-lite-fp8", "v2-lite-mxfp4")),
        *(case(model, "tp2 pp2") for model in ("gpt2", "dbrx")),
        *(case(model, "tp2") for model in ("cohere-qk-norm", "mixtral", "qwen2", "qwen3-moe")),
    ],
)
def test_ranks_match_one(models, model, flags, settings):
    # A starved cache and a small budget bring chunks, preemptions and mixed steps.
    common = {"dtype": "float32", "num_gpu_blocks_override": 9, "max_num_batched_tokens": 40}
    expected = tiny(models(model), **common, **settings).generate(PROMPTS, PARAMS)
    with tiny(models(model), **common, **settings, **ranks(flags)) as llm:
        together = llm.generate(PROMPTS, PARAMS)
        assert_same(together, expected)
        # With DP attention, the other ranks idle through this one.
        assert_same(llm.generate(PROMPTS[2], PARAMS[2]), together[2:3], tolerance=0)
        if model == "mtp":
            greedy = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
            assert llm.generate(PROMPTS[1], greedy)[0].num_accepted_tokens


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "flags", "settings"),
    [
        case("v4-published", "tp4"),  # more ranks than groups of heads
        case("v4-published", "tp3 ep"),
        case("deepseek-v4", "pp3"),
        case("v4-mtp", "tp2 pp2", **MTP),
        case("v4-mtp", "dp2 dpa ep", **MTP),
    ],
)
def test_ranks_match_one_past_every_window_and_ratio_of_v4(models, model, flags, settings):
    settings |= {"dtype": "float32", "num_gpu_blocks_override": 24, "max_num_batched_tokens": 70}
    prompts = [random_tokens(250), *PROMPTS[1:]]
    expected = tiny(models(model), **settings).generate(prompts, PARAMS)
    with tiny(models(model), **settings, **ranks(flags)) as llm:
        assert_same(llm.generate(prompts, PARAMS), expected)


@pytest.mark.full
@pytest.mark.parametrize("flags", ["tp2", "pp2", "tp2 dpa ep"])
def test_ranks_of_an_emulated_gpu_match_one(models, flags):
    common = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 2}
    expected = tiny(models("deepseek-v3"), **common).generate(PROMPTS[1:3], PARAMS[:2])
    with tiny(models("deepseek-v3"), **common, **emulating("gfx942"), **ranks(flags)) as llm:
        assert_same(llm.generate(PROMPTS[1:3], PARAMS[:2]), expected)


def test_a_layout_that_the_model_cannot_have_is_refused(tiny_llama, capsys):
    assert main(["plan", str(tiny_llama), "-tp=2", "--enable-dp-attention"]) == 1
    assert "has no experts for --enable-dp-attention" in capsys.readouterr().err


@pytest.mark.full
def test_a_layout_that_the_model_cannot_have_is_refused_in_a_ranks_words(tiny_llama):
    with pytest.raises(StartupError, match=r"^\S+ has no experts for --enable-dp-attention"):
        tiny(tiny_llama, **ranks("tp2 dpa"))
