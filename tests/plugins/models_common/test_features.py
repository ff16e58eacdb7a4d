"""The hybrid families with quantisation, the fp8 cache, drafts, grammars and several ranks."""

import re
import sys
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM

from core import SamplingParams, StructuredOutputsParams
from core.cli import main
from core.testing import check_model
from tests.parallel.test_equivalence import assert_same, ranks
from tests.support import hub
from tests.support import quantized as q
from tests.support.checkpoints import SMOL, random_tokens
from tests.support.families import HYBRIDS, LIMIT
from tests.support.mtp import MTP, QwenMTP
from tests.support.oracle import assert_no_leak, errors, expected_logprobs, tiny

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
PROMPTS = [random_tokens(length, seed=length) for length in (70, 3, 33)]
PARAMS = [
    SamplingParams(
        max_tokens=12, seed=n, temperature=n % 2, ignore_eos=True, logprobs=1, prompt_logprobs=0
    )
    for n in range(3)
]


def families(default):
    """Every family, of which only `default` is in the default suite."""
    cases = [pytest.param(name, marks=[pytest.mark.full] * (name != default)) for name in HYBRIDS]
    return pytest.mark.parametrize("family", cases)


@families(default="gpt-oss")
def test_quantising_at_load_rounds_every_projection_and_no_router(family):
    oracle = deepcopy(hub.oracle(family))
    for name, weight in oracle.state_dict().items():
        if weight.dim() > 1 and re.search(r"_proj|input_gate", name) and "bias" not in name:
            experts = weight.mT if family == "gpt-oss" else weight  # which stores [inputs, outputs]
            for matrix in experts if weight.dim() == 3 else [weight]:
                matrix.copy_(q.fp8((1, None))(matrix.contiguous())[1])
    short = {"prompt_tokens": 70, "new_tokens": 6, "tolerance": LIMIT}
    check_model(hub.saved(family), reference=oracle, quantization="fp8", **short)


@families(default="gemma4-shared-kv")
def test_the_fp8_cache_rounds_keys_and_values_and_no_state(monkeypatch, family):
    llm = tiny(hub.saved(family), dtype="float32", kv_cache_dtype="fp8", max_num_batched_tokens=48)
    oracle = deepcopy(hub.oracle(family))
    oracle.set_attn_implementation("eager")
    unrounded = errors(llm, oracle, PROMPTS[0], decode=5).mean()

    module = sys.modules[type(oracle).__module__]
    attend = module.eager_attention_forward

    def rounding(layer, query, key, value, *rest, **options):
        key, value = (x.to(torch.float8_e4m3fn).float() for x in (key, value))
        return attend(layer, query, key, value, *rest, **options)

    monkeypatch.setattr(module, "eager_attention_forward", rounding)
    rounded = errors(llm, oracle, PROMPTS[0], decode=5).mean()
    print(f"{family}: {unrounded:.1e}, and {rounded:.1e} if transformers rounds too")
    # Not zero: a value that lies near a tie can round either way.
    assert unrounded > max(0.005, 20 * rounded)


@families(default="nemotron3")
@pytest.mark.usefixtures("always_draft")
def test_a_grammar_and_ngram_drafts_leave_the_logprobs_unchanged(family):
    pattern = "[ab]{4}[01]{8}"
    grammar = StructuredOutputsParams(regex=pattern)
    params = [SamplingParams(structured_outputs=grammar, seed=0, logprobs=1)]
    # These two choose among a few tokens, so that some drafts are right and some are wrong.
    few = {"logit_bias": {7: 30, 8: 30, 9: 30}, "frequency_penalty": 0.5, "logprobs": 1}
    params += [SamplingParams(seed=seed, max_tokens=60, **few) for seed in (1, 2)]
    settings = {"tokenizer": SMOL, "skip_tokenizer_init": False, "max_num_batched_tokens": 48}
    llm = tiny(hub.saved(family), speculative_config=NGRAM, **settings)
    outputs = llm.generate(PROMPTS, params)
    expected = tiny(hub.saved(family), **settings).generate(PROMPTS, params)

    assert re.fullmatch(pattern, outputs[0].outputs[0].text)
    assert [o.outputs for o in outputs] == [o.outputs for o in expected]
    accepted = sum(output.num_accepted_tokens for output in outputs)
    assert 0 < accepted < sum(output.num_drafted_tokens for output in outputs)
    assert_no_leak(llm)


def case(family, flags, default=False, **settings):
    values = (each["method"] if isinstance(each, dict) else each for each in settings.values())
    marks = [pytest.mark.full] * (not default)
    return pytest.param(family, flags, settings, id=" ".join([family, flags, *values]), marks=marks)


WITH_EXPERTS = ["gpt-oss", "qwen3-next", "qwen3.5-moe", "gemma4-moe", "nemotron3"]


@pytest.mark.parametrize(
    ("family", "flags", "settings"),
    [
        case("qwen3.5-moe", "tp2 ep", default=True, speculative_config=MTP),
        *(case(family, "tp2", quantization="fp8") for family in HYBRIDS),
        *(case(family, "pp2", speculative_config=NGRAM) for family in HYBRIDS),
        *(case(family, "tp2 ep") for family in WITH_EXPERTS if family != "qwen3.5-moe"),
        case("qwen3-next", "pp2", speculative_config=MTP),
        case("qwen3.5", "tp2 pp2", speculative_config=MTP),
        case("qwen3.5-moe", "tp2 dpa ep", speculative_config=MTP),
        case("nemotron3", "pp5"),  # two stages have no cache at all
        case("nemotron3-latent", "tp2"),
        case("gpt-oss-mxfp4", "tp2"),
        case("gpt-oss-mxfp4", "tp2 dpa ep"),
    ],
)
def test_ranks_match_one(tmp_path, family, flags, settings):
    if settings.get("speculative_config") is MTP:
        folder = QwenMTP(tmp_path, family).folder
    elif family == "gpt-oss-mxfp4":
        tensors = hub.with_mxfp4_experts(hub.weights("gpt-oss"))
        folder = hub.write_as_on_the_hub(tmp_path, "gpt-oss", tensors)
    else:
        folder = hub.saved(family)
    settings = settings | {"dtype": "float32", "max_num_batched_tokens": 40, "max_num_seqs": 4}
    expected = tiny(folder, **settings).generate(PROMPTS, PARAMS)
    with tiny(folder, **settings, **ranks(flags)) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS), expected, tolerance=LIMIT)


@families(default="gemma4-moe")
def test_a_checkpoint_from_core_quantize_serves_as_quantising_at_load_does(tmp_path, family):
    source, output = hub.write_as_on_the_hub(tmp_path / "source", family), tmp_path / "fp8"
    assert main(["quantize", str(source), "-q", "fp8", "--output", str(output)]) == 0
    expected = tiny(source, quantization="fp8").generate(PROMPTS, PARAMS)
    assert_same(tiny(output).generate(PROMPTS, PARAMS), expected, tolerance=0)


@families(default=None)
def test_bfloat16(family):
    llm = tiny(hub.saved(family), platform="reference", dtype="bfloat16")
    ours = errors(llm, hub.oracle(family), PROMPTS[0], decode=5).mean()
    exact = expected_logprobs(hub.oracle(family), PROMPTS[0])
    rounded = AutoModelForCausalLM.from_pretrained(hub.saved(family), dtype=torch.bfloat16)
    theirs = (expected_logprobs(rounded, PROMPTS[0]) - exact).abs().mean()
    print(f"{family}: {ours:.3f}, and transformers' own bf16 {theirs:.3f}")
    assert 0 < ours < 2 * theirs
