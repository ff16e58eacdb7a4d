"""Architectures with no native class, against transformers; and what must be refused."""

import json
import re
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES
from transformers.models.olmo import modeling_olmo

from core import SamplingParams
from core.cli import main
from core.errors import StartupError
from core.plugins import Registry
from tests.support.checkpoints import random_tokens, write
from tests.support.families import DEEPSEEK, YARN, narrowed
from tests.support.gpus import emulating
from tests.support.oracle import errors, expected_logprobs, reference_model, scored, tiny
from tests.support.processes import run_core, serve
from tests.support.wrappers import LLAMA4

WINDOW = {"sliding_window": 20}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
HEAD = {"head_dim": 24}
TOP = {"num_experts_per_tok": 2}
FINE = TOP | {"moe_intermediate_size": 48}
MHA = {"num_key_value_heads": 4}
LATENT = MHA | {key: DEEPSEEK[key] for key in DEEPSEEK if key.endswith(("_rank", "_head_dim"))}
LONGROPE = {
    "original_max_position_embeddings": 128,
    "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 12, "long_factor": [4.0] * 12},
}

ARCHITECTURES = {
    "apertus": {},
    "arcee": {},
    "cohere2": MIXED | {"logit_scale": 0.5},
    "diffllama": {},
    "ernie4_5": HEAD,
    "ernie4_5_moe": FINE | {"moe_num_experts": 8, "moe_k": 2},
    "exaone4": MIXED,
    "falcon": {"num_kv_heads": 2, "new_decoder_architecture": True},
    "gemma": HEAD,
    "gemma2": MIXED | HEAD | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 16},
    "glm4": HEAD,
    "glm4_moe": FINE | HEAD | {"n_routed_experts": 8},
    "gpt_bigcode": {"n_inner": 200},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5},
    "granitemoe": TOP | {"num_local_experts": 5, "attention_multiplier": 0.2},
    "granite_swa": MIXED | {"attention_multiplier": 0.2},
    "granitemoe_swa": MIXED | TOP | {"num_local_experts": 5, "attention_multiplier": 0.2},
    "helium": HEAD,
    "hunyuan_v1_dense": HEAD,
    "llama4_text": LLAMA4 | HEAD,
    "minicpm3": LATENT,
    "mimo_v2_flash": MIXED | FINE | {"head_dim": 24, "v_head_dim": 16, "n_routed_experts": 4},
    "ministral": MIXED | HEAD,
    "nemotron": HEAD,
    "olmo": {"clip_qkv": 2.0},
    "olmo2": {"rope_scaling": YARN},
    "olmo3": MIXED,
    "olmoe": TOP | {"num_experts": 4, "output_router_logits": True},
    "opt": {"ffn_dim": 200, "word_embed_proj_dim": 64},
    "persimmon": {},
    "phi": {},
    "phi3": WINDOW,
    "phimoe": TOP | WINDOW | {"num_local_experts": 4, "lm_head_bias": True},
    "qwen2_moe": FINE | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "seed_oss": HEAD,
    "smollm3": {"no_rope_layer_interval": 2},
    "stablelm": {},
    "starcoder2": WINDOW,
    "vaultgemma": MIXED | HEAD | {"attn_logit_softcapping": 1.5},
}
QUICK = {
    ("gemma2", "cpu"),
    ("granitemoe_swa", "reference"),
    ("granitemoe", "reference"),
    ("qwen2_moe", "reference"),
}
PROMPTS = [random_tokens(length, seed=length) for length in (110, 1, 37, 8, 21, 3)]
PARAMS = [
    SamplingParams(max_tokens=14 - 2 * n, seed=n, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    for n in range(len(PROMPTS))
]


def full(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


def checkpoint(folder, model_type, **changes):
    return write(folder, model_type, **ARCHITECTURES[model_type] | changes)


def config_only(folder, model_type, **changes):
    """Of the real size. With no weights, a refusal cannot have waited for them."""
    config = AutoConfig.for_model(model_type, **changes)
    config.architectures = config.architectures or [CLASSES[model_type]]
    config.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def error_in_a_batch(folder, oracle=None, **settings):
    """Through chunked prefill, and decodes of six requests down to one."""
    model = oracle or reference_model(folder)
    with tiny(folder, **{"dtype": "float32", "max_num_batched_tokens": 48} | settings) as llm:
        outputs = llm.generate(PROMPTS, PARAMS)
    assert [len(out.outputs[0].token_ids) for out in outputs] == [p.max_tokens for p in PARAMS]
    tokens = [out.prompt_token_ids + out.outputs[0].token_ids for out in outputs]
    expected = torch.cat([expected_logprobs(model, each) for each in tokens])
    return (torch.cat([scored(out) for out in outputs]) - expected).abs()


@pytest.mark.parametrize(
    ("model_type", "platform"),
    [
        case if case in QUICK else full(*case)
        for case in ((each, on) for each in ARCHITECTURES for on in ("cpu", "reference"))
    ],
)
def test_it_matches_transformers_and_says_that_it_runs(tmp_path, caplog, model_type, platform):
    error = error_in_a_batch(checkpoint(tmp_path, model_type), platform=platform).max()
    print(f"{model_type}: {error:.1e}")
    assert error < 2e-4
    (warning,) = [record.message for record in caplog.records if record.name.startswith("core")]
    assert warning.startswith(f"{CLASSES[model_type]} runs through transformers' code")


@pytest.mark.parametrize("model_type", ["gemma2", "llama4_text"])
def test_windows_and_chunks_release_their_pages(tmp_path, model_type):
    llm = tiny(checkpoint(tmp_path, model_type), platform="reference", max_num_batched_tokens=32)
    scheduler, held = llm._engine.scheduler, []
    schedule = scheduler.schedule
    scheduler.schedule = lambda *a: held.append(scheduler.stats.held_by_group) or schedule(*a)
    llm.generate(random_tokens(400), SamplingParams(max_tokens=2))
    peaks = {name: max(step[name] for step in held) for name in held[-1]}
    assert peaks.pop("full") >= 400 // 16
    assert 0 < peaks.popitem()[1] <= 400 // 16 // 2


def test_the_manual_lists_what_is_tested_and_none_of_it_is_native():
    page = (Path(__file__).parents[2] / "docs/fallback.md").read_text()
    section = page.partition("## Tested architectures")[2].partition("\n#")[0]
    tested = {CLASSES[model_type] for model_type in ARCHITECTURES}
    assert set(re.findall(r"`(\w+ForCausalLM)`", section)) == tested
    ours = (p for p in Registry.discover().plugins if p.distribution.startswith("core-llm"))
    assert not tested & {entry.name for p in ours for entry in p.declarations.get("models", ())}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        full("mixtral", {"num_local_experts": 4} | WINDOW),
        full("deepseek_v3", DEEPSEEK),
        full("gpt_oss", TOP | HEAD | WINDOW | {"num_local_experts": 4, "swiglu_limit": 1.5}),
        full("gemma3_text", MIXED | HEAD | {"final_logit_softcapping": 3.0}),
        full(*narrowed("gemma4-moe")),
        full(*narrowed("gemma4-shared-kv")),
        full("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
)
def test_model_impl_forces_it(tmp_path, caplog, model_type, changes):
    folder = write(tmp_path, model_type, **changes)
    settings = {"model_impl": "transformers", "platform": "reference", "log_level": "info"}
    assert error_in_a_batch(folder, **settings).max() < 2e-4
    assert "as --model-impl asks" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("mamba2", {}, "has linear_attention layers"),
        ("bloom", {}, "computes attention by itself, as models with ALiBi"),
        ("bert", {"num_hidden_layers": 1}, "bidirectional"),
        ("clip", {"architectures": ["CLIPModel"]}, "no causal language model"),
        ("t5", {"architectures": ["T5ForConditionalGeneration"]}, "encoder-decoder"),
        ("olmo", {"architectures": ["OlmoForTokenClassification"]}, "is OlmoForCausalLM"),
        full("jamba", {}, "has linear_attention layers"),
        full("lfm2", {"full_attn_idxs": [1]}, "has conv layers"),
        full("rwkv", {}, "computes attention by itself"),
        full("falcon", {"alibi": True}, "uses ALiBi"),
        full("jetmoe", {}, "outside transformers' experts interface"),
        full("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        full("olmo", {"is_causal": False}, "bidirectional"),
        full("roberta", {"is_decoder": True}, "position_embeddings differs from"),
        full("phi4_multimodal", {}, "multimodal"),
        full("doge", {}, "self-check fails with"),
    ],
)
def test_what_it_cannot_run_is_refused(tmp_path, model_type, changes, message):
    with pytest.raises(StartupError, match=message):
        tiny(
            config_only(tmp_path, model_type, **changes),
            load_format="dummy",
            platform="reference",
            model_impl="transformers",
        )


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("olmo"), "olmo")


@pytest.mark.parametrize(
    ("kind", "change", "where"),
    [
        ("OlmoMLP", lambda x: x + 0.01 * x.cumsum(1), "layers.0.mlp.gate_proj"),
        ("OlmoMLP", lambda x: x - 0.1 * x.mean((0, 1)), "layers.0.mlp.gate_proj"),
        ("OlmoLayerNorm", lambda x: x + torch.eye(x.shape[1], 96), "layers.0.self_attn.q_proj"),
    ],
    ids=["mixes a sequence", "mixes the batch", "counts positions"],
)
def test_the_self_check_finds_what_no_config_shows(olmo, monkeypatch, kind, change, where):
    module = getattr(modeling_olmo, kind)
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda self, x: forward(self, change(x)))
    with pytest.raises(StartupError, match=f"input of model.{where} differs from"):
        tiny(olmo, platform="reference")


@pytest.mark.full
def test_rope_that_follows_the_batch_runs_only_where_it_is_fixed(tmp_path, monkeypatch, capsys):
    folder = checkpoint(tmp_path, "phi3", **LONGROPE)
    with pytest.raises(StartupError, match=r"longrope rope changes .* --max-model-len 128"):
        tiny(folder, platform="reference")
    assert error_in_a_batch(folder, platform="reference", max_model_len=128).max() < 2e-4
    assert main(["plan", str(folder), "--max-model-len=128", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["max_model_len"] == 128
    monkeypatch.setattr("core_models_common.fallback.model.rope_limit", lambda _, n: (n, ""))
    with pytest.raises(StartupError, match="o_proj differs from"):
        tiny(folder, platform="reference")


@pytest.mark.parametrize("model_type", ["olmo", "novel"])
def test_remote_code_is_refused_and_not_run(tmp_path, model_type):
    (config_only(tmp_path, "olmo") / "own.py").write_text("raise SystemExit('it ran')")
    remote = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Novel"}
    edit_config(tmp_path, model_type=model_type, architectures=["Novel"], auto_map=remote)
    with pytest.raises(StartupError, match="Novel: its code comes with the checkpoint"):
        tiny(tmp_path, load_format="dummy", platform="reference", trust_remote_code=True)


def test_model_impl_can_rule_it_out(olmo):
    with pytest.raises(StartupError, match=r"no installed plugin .* drop --model-impl native"):
        tiny(olmo, model_impl="native")


OWN_FALLBACK = """
from core.plugins import ModelEntry, hookimpl
CORE_API = 1
@hookimpl
def core_models():
    yield ModelEntry("*", "core_models_common.llama:Llama", override=True)
"""


@pytest.mark.full
def test_a_plugin_can_bring_its_own(tmp_path, install_plugin):
    folder = write(tmp_path / "model", "llama")
    oracle = reference_model(folder)
    edit_config(folder, architectures=["Novel"])
    install_plugin("own_fallback", OWN_FALLBACK)
    assert error_in_a_batch(folder, oracle, platform="reference").max() < 2e-4


def test_a_refusal_names_a_broken_plugin(tmp_path, install_plugin):
    install_plugin("unlucky", "import no_such_library")
    with pytest.raises(StartupError, match=r"cannot run Novel.*unlucky.*no_such_library"):
        tiny(write(tmp_path / "model", "llama"), hf_overrides={"architectures": ["Novel"]})


def test_a_quantised_router_is_refused(tmp_path):
    path = checkpoint(tmp_path, "olmoe") / "model.safetensors"
    tensors, name = load_file(path), "model.layers.1.mlp.gate.weight"
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, path)
    with pytest.raises(StartupError, match=f"{name} is quantised"):
        tiny(tmp_path, platform="reference")


@pytest.mark.parametrize("model_type", ["olmo", full("granitemoe"), full("qwen2_moe"), full("opt")])
def test_plan_counts_what_transformers_does(tmp_path, capsys, model_type):
    folder = config_only(tmp_path, model_type, num_hidden_layers=2)
    assert main(["plan", str(folder), "--platform=rocm", "--gpu=mi300x", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    assert report["parameters"] == model.num_parameters()
    assert report["weight_bytes_per_device"] == pytest.approx(2 * report["parameters"], rel=0.01)


@pytest.mark.parametrize("platform", ["reference", full("cpu")])
def test_fp8_is_what_the_native_class_makes_of_it(tmp_path, platform):
    folder, found = write(tmp_path, "mixtral", num_local_experts=4), {}
    for impl in ("native", "transformers"):
        llm = tiny(folder, model_impl=impl, quantization="fp8", dtype="float32", platform=platform)
        found[impl] = scored(llm.generate(PROMPTS[0], PARAMS[0])[0])
    torch.testing.assert_close(found["transformers"], found["native"], atol=2e-4, rtol=0)
    assert errors(llm, reference_model(folder), PROMPTS[0]).mean() > 0.01


@pytest.mark.full
@pytest.mark.parametrize(
    "model_type", ["gpt_neox", "granitemoe", "phimoe", "gemma2", "llama4_text"]
)
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_an_exported_checkpoint_equals_quantising_at_load(tmp_path, model_type, format):
    folder = checkpoint(tmp_path / "plain", model_type, intermediate_size=128)
    assert main(["quantize", str(folder), "-q", format, "-o", str(tmp_path / "small")]) == 0
    settings = {"platform": "reference", "dtype": "float32"}
    at_load = tiny(folder, quantization=format, **settings).generate(PROMPTS[0], PARAMS[0])
    stored = tiny(tmp_path / "small", **settings).generate(PROMPTS[0], PARAMS[0])
    torch.testing.assert_close(scored(stored[0]), scored(at_load[0]), atol=2e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize(
    "model_type", ["gemma2", "llama4_text", "glm4_moe", "phimoe", "opt", "apertus"]
)
@pytest.mark.parametrize(("dtype", "limit"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_sixteen_bit_dtypes(tmp_path, model_type, dtype, limit):
    folder = checkpoint(tmp_path, model_type, dtype=getattr(torch, dtype))
    assert 0 < error_in_a_batch(folder, dtype=dtype, platform="reference").mean() < limit


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        ("gemma2", {"tensor_parallel_size": 2}),
        ("granite_swa", {"tensor_parallel_size": 3}),
        ("llama4_text", {"tensor_parallel_size": 2}),
        ("llama4_text", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("gpt_bigcode", {"tensor_parallel_size": 3}),
        ("granitemoe", {"tensor_parallel_size": 2}),
        ("qwen2_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("olmoe", {"tensor_parallel_size": 2, "enable_dp_attention": True}),
    ],
)
def test_several_ranks(tmp_path, model_type, layout):
    assert error_in_a_batch(checkpoint(tmp_path, model_type), **layout).max() < 2e-4


@pytest.mark.full
def test_a_pipeline_is_refused(olmo):
    result = run_core("plan", olmo, "-pp", 2)
    assert result.returncode == 1
    assert "the fallback for OlmoForCausalLM has 0. Use -tp." in result.stderr


@pytest.mark.full
@pytest.mark.usefixtures("always_draft")
def test_speculation(tmp_path):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    assert error_in_a_batch(checkpoint(tmp_path, "olmo3"), speculative_config=drafts).max() < 2e-4


@pytest.mark.full
def test_a_step_that_reads_values_is_not_captured(tmp_path, caplog):
    folder = checkpoint(tmp_path, "olmo", rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    assert error_in_a_batch(folder, platform="cpu").max() < 2e-4
    assert "Steps cannot be captured" in caplog.text


@pytest.mark.full
def test_an_emulated_gpu(tmp_path):
    folder = checkpoint(tmp_path, "olmoe")
    with tiny(folder, **emulating("gfx942"), dtype="float16") as llm:
        assert errors(llm, reference_model(folder), PROMPTS[4], decode=2).mean() < 0.02


@pytest.mark.full
def test_dummy_weights_are_finite(tmp_path):
    llm = tiny(checkpoint(tmp_path, "glm4_moe"), load_format="dummy")
    assert scored(llm.generate(PROMPTS[0], PARAMS[0])[0]).isfinite().all()


@pytest.mark.full
def test_the_server(olmo, tmp_path):
    with serve(tmp_path, olmo, "--skip-tokenizer-init", "--dtype=float32") as server:
        request = {"prompt": PROMPTS[2], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        reply = httpx.post(
            f"{server.url}/v1/completions", json=request | {"return_token_ids": True}, timeout=120
        )
        assert "OlmoForCausalLM runs through transformers' code" in server.log.read_text()
    prompt = torch.tensor([PROMPTS[2]])
    expected = reference_model(olmo).generate(prompt, max_new_tokens=8, eos_token_id=None)
    assert reply.json()["choices"][0]["token_ids"] == expected[0, -8:].tolist()


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "reason"), [("phi4_multimodal", "multimodal"), ("mpt", "ALiBi")]
)
def test_the_server_refuses_in_one_line(tmp_path, model_type, reason):
    flags = ["--load-format=dummy", "--port=0", "--log-level=error"]
    result = run_core("serve", config_only(tmp_path, model_type), *flags)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert reason in result.stderr


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2"])
def test_real_checkpoints(name):
    with tiny(name, model_impl="transformers", dtype="float32") as llm:
        assert errors(llm, reference_model(name), random_tokens(600), decode=8).max() < 2e-4
