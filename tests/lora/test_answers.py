"""Adapters that PEFT wrote give PEFT's logprobs, whatever else is in the batch."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from core import LoRARequest, SamplingParams
from core.errors import InvalidRequestError
from core.testing.oracle import reference_model, scored, scoring
from tests.lora.adapters import (
    ATTENTION,
    DENSE,
    EXPERTS,
    LIMIT,
    MLA,
    Adapter,
    assert_matches_peft,
    generate,
    no_adapter,
    rewrite,
    write_adapter,
)
from tests.lora.conftest import CONFIGS
from tests.support import checkpoints
from tests.support.checkpoints import random_tokens, write_family
from tests.support.gpus import write_model
from tests.support.oracle import tiny

FULL = pytest.mark.full
LORA = {"dtype": "float32", "enable_lora": True, "max_loras": 2}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
LINEAR = {"target_modules": "all-linear"}
V4 = r".*\.(q_[ab]|kv|o_b|weights|compressor.*gate|shared_experts\.\w+)_proj"
TIED = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
WITH_EXPERTS = {"target_modules": ATTENTION, "target_parameters": EXPERTS}


def assert_right_together_and_alone(llm, adapters, limit):
    together = assert_matches_peft(llm, adapters, limit)
    for output, adapter in zip(together, adapters, strict=True):
        llm.reset_prefix_cache()
        (alone,) = llm.generate(output.prompt_token_ids, scoring(6), lora_request=adapter.request)
        assert torch.equal(scored(alone), scored(output))


def test_four_adapters_and_the_base_in_one_batch(llm, adapters):
    assert_right_together_and_alone(llm, adapters, LIMIT)


@FULL
def test_a_real_model(tmp_path):
    model = checkpoints.SMOL
    written = [
        write_adapter(model, tmp_path / name, seed, std=0.02, **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    ]
    with tiny(model, **LORA | {"max_loras": 4}, max_model_len=256) as engine:
        assert_right_together_and_alone(engine, [*written, no_adapter(model)], 2e-3)


def test_the_base_has_the_bits_of_an_engine_without_lora(llm, tiny_llama, adapters):
    with tiny(tiny_llama, dtype="float32") as plain:
        expected = generate(plain, adapters[-1:] * 5)[-1]
    assert torch.equal(scored(generate(llm, adapters)[-1]), scored(expected))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=FULL) for n in range(1, 6))])
def test_the_same_bits_with_few_slots_chunks_drafts_and_preemptions(
    llm, tiny_llama, adapters, always_draft, seed
):
    choose = random.Random(seed)
    prompts = [random_tokens(choose.randint(3, 9), n) * choose.randint(1, 6) for n in range(14)]
    requests = [choose.choice(adapters).request for _ in prompts]
    params = scoring(30).model_copy(update={"temperature": 0})
    expected = llm.generate(prompts, params, lora_request=requests)
    tight = {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 11, "max_model_len": 128}
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    with tiny(tiny_llama, **LORA, **tight, speculative_config=drafts) as crowded:
        outputs = crowded.generate(prompts, params, lora_request=requests)
        assert crowded._engine.scheduler.preemptions
    assert any(output.num_drafted_tokens for output in outputs)
    assert all(torch.equal(scored(a), scored(b)) for a, b in zip(outputs, expected, strict=True))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("deepseek-v3", {"target_modules": MLA, "target_parameters": [*EXPERTS, "gate.weight"]}),
        ("llama-tied-biased", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ("deepseek-v2-lite", LINEAR),
                ("deepseek-v3.2", {"target_modules": [*MLA, "wq_b", "wk"]}),
                ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "wpe"]}),
                ("deepseek-v4", {"target_modules": V4, "target_parameters": EXPERTS}),
                ("llama-tied-biased", TIED),
                ("gemma4-shared-kv", LINEAR),
                ("cohere", {"target_modules": [*DENSE, "lm_head"]}),
                ("mixtral", WITH_EXPERTS),
                ("qwen3-moe", {"target_modules": DENSE}),
                ("qwen3-moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
                ("qwen3-moe", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
                ("gpt-oss", WITH_EXPERTS),
                ("qwen3.5", LINEAR),
                ("qwen3-next", LINEAR),
                ("gemma3", {"target_modules": [*DENSE, "embed_tokens"]}),
                ("gemma4-moe", WITH_EXPERTS),
                ("minimax-m2", WITH_EXPERTS),
                ("nemotron3", {"target_modules": ["in_proj", "q_proj", "up_proj", "down_proj"]}),
            ]
        ),
    ],
)
def test_each_kind_of_layer(tmp_path, family, config):
    base = write_family(tmp_path / "base", family)
    written = [write_adapter(base, tmp_path / f"a{n}", n, r=4 + 4 * n, **config) for n in range(2)]
    with tiny(base, **LORA) as engine:
        assert_matches_peft(engine, [*written, no_adapter(base)])


@FULL
@pytest.mark.parametrize("model_type", ["phi3", "olmoe"])
def test_a_model_that_runs_through_transformers(tmp_path, model_type):
    experts = {"num_experts": 4, "num_experts_per_tok": 2} if model_type == "olmoe" else {}
    base = checkpoints.write(tmp_path / "base", model_type, **experts)
    adapter = write_adapter(base, tmp_path / "a", **WITH_EXPERTS if experts else LINEAR)
    with tiny(base, **LORA, model_impl="transformers") as engine:
        assert_matches_peft(engine, [adapter, no_adapter(base)])


def test_experts_that_are_saved_one_by_one(tmp_path):
    """As PEFT wrote them before transformers 5. The oracle has the updates merged in."""
    base = write_family(tmp_path / "base", "qwen3-moe")
    oracle, tensors = reference_model(base), {}
    torch.manual_seed(0)
    for layer, expert, name in [(0, 1, "up_proj"), (0, 2, "gate_proj"), (1, 0, "down_proj")]:
        experts = oracle.model.layers[layer].mlp.experts
        gate, up = experts.gate_up_proj.data[expert].chunk(2)
        weight = {"gate_proj": gate, "up_proj": up}.get(name, experts.down_proj.data[expert])
        a, b = torch.randn(8, weight.shape[1]) / 8, torch.randn(len(weight), 8) / 8
        weight += 2 * b @ a
        module = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    plain = write_adapter(base, tmp_path / "plain", target_modules=ATTENTION)
    adapter = Adapter(rewrite(plain.folder, tmp_path / "a", lambda _: tensors), oracle)
    with tiny(base, **LORA) as engine:
        assert_matches_peft(engine, [adapter, no_adapter(base)], length=60)


def test_experts_that_an_older_peft_wrote_transposed(tmp_path):
    """Gate and up are square here, so only the shapes of the down projection can tell."""

    def transposed(tensors):
        """A is [experts * rank, inputs], and B is [outputs, rank * experts]."""
        for name in [name for name in tensors if "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.unflatten(1, (8, -1)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (-1, 8)).permute(2, 1, 0).flatten(1)
        return tensors

    def square_only(tensors):
        return {name: each for name, each in tensors.items() if "base_layer" in name}

    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 4}
    base = checkpoints.write(tmp_path / "base", "mixtral", **sizes)
    new = write_adapter(base, tmp_path / "new", target_modules=[], target_parameters=EXPERTS)
    old = rewrite(new.folder, tmp_path / "old", transposed, peft_version="0.18.1")
    unknown = rewrite(new.folder, tmp_path / "unknown", peft_version=None)
    ambiguous = rewrite(tmp_path / "old", tmp_path / "ambiguous", square_only)
    with tiny(base, **LORA) as engine:
        same = [Adapter(request, new.oracle) for request in (old, unknown)]
        assert_matches_peft(engine, [new, *same, no_adapter(base)])
        with pytest.raises(InvalidRequestError, match="may be transposed"):
            engine.generate([1], lora_request=ambiguous)


def test_a_draft_model_keeps_no_room_and_changes_no_answer(llm, tiny_llama, adapters, always_draft):
    drafts = {"model": str(tiny_llama), "num_speculative_tokens": 2}
    prompts, requests = [random_tokens(9)] * 2, [adapters[3].request, None]
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    with tiny(tiny_llama, **LORA, speculative_config=drafts) as engine:
        outputs, expected = (
            e.generate(prompts, params, lora_request=requests) for e in (engine, llm)
        )
        drafter = engine._engine.model_runner._drafter.model
        assert not any(getattr(layer, "_lora", None) for layer in drafter.modules())
    assert all(output.num_drafted_tokens for output in outputs)
    assert [each.outputs[0].logprobs for each in outputs] == [
        e.outputs[0].logprobs for e in expected
    ]


@pytest.mark.parametrize("weights", ["block-fp8", pytest.param("mxfp4", marks=FULL)])
def test_over_a_quantised_base(tmp_path, weights):
    quantised, twin, _ = write_model(tmp_path, "llama", weights)
    adapter = write_adapter(twin, tmp_path / "a", target_modules=DENSE)
    with tiny(quantised, **LORA) as engine:
        assert_matches_peft(engine, [adapter, no_adapter(twin)])


def test_the_default_precision(tiny_llama, adapters):
    with tiny(tiny_llama, enable_lora=True, max_loras=4, kv_cache_dtype="float32") as engine:
        assert_matches_peft(engine, adapters, limit=0.01)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", ""])
def test_an_adapter_of_a_wrapper_or_of_the_bare_decoder(llm, adapters, tmp_path, prefix):
    def renamed(tensors):
        return {n.replace(".model.model.", f".model.{prefix}"): t for n, t in tensors.items()}

    request = rewrite(adapters[0].folder, tmp_path / "a", renamed)
    assert_matches_peft(llm, [Adapter(request, adapters[0].oracle), adapters[-1]])


def test_cached_pages_belong_to_the_content_of_an_adapter(llm, adapters, tmp_path):
    def run(request):
        (output,) = llm.generate(random_tokens(40, seed=77), GREEDY, lora_request=request)
        return output.num_cached_tokens, output.outputs[0].cumulative_logprob

    path = shutil.copytree(adapters[0].folder, tmp_path / "mine")
    mine = LoRARequest("mine", 1, path)
    (_, base), (cached, first) = run(None), run(mine)
    assert (cached, run(adapters[0].request)) == (0, (32, first))  # the same, under another name

    shutil.copytree(adapters[1].folder, path, dirs_exist_ok=True)
    assert run(mine) == (32, first)
    cached, second = run(replace(mine, load_inplace=True))
    assert (cached, len({base, first, second})) == (0, 3)
    assert run(mine) == run(adapters[1].request) == (32, second)

    rewrite(adapters[1].folder, path, lora_alpha=17)
    assert run(replace(mine, lora_int_id=2))[0] == 0


def test_idle_adapters_leave_the_host_and_come_back(tiny_llama, adapters):
    with tiny(tiny_llama, **LORA | {"max_loras": 1}) as engine:
        held = engine._engine.model_runner.adapters.loaded
        assert_matches_peft(engine, adapters)  # all four are in use, though only one may be idle
        assert len(held) == 4
        assert_matches_peft(engine, [adapters[0], adapters[-1]])
        assert len(held) == 1


def test_an_update_of_the_base_keeps_the_adapters(tiny_llama, adapters, tmp_path):
    other = checkpoints.write(tmp_path, "llama", distributions={"*o_proj*": (0, 0.05)})
    with tiny(other, **LORA) as engine:
        generate(engine, adapters[:2])
        engine.update_weights(load_file(tiny_llama / "model.safetensors"))
        assert_matches_peft(engine, [*adapters[:2], adapters[-1]])
