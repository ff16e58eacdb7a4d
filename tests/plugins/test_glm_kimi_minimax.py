"""GLM-5, Kimi K2 and MiniMax: as published, with each known mistake, and with every feature.

The plain comparisons are in test_families.py.
"""

import json
import os
import re
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from core import SamplingParams
from core.cli import main
from core.errors import StartupError
from core.layers import QKNorm
from core.testing import check_model
from core_models_common import minimax_m3
from core_models_deepseek.glm import SharingBlock
from tests.configs import SHAPES, config_folder
from tests.core.test_batching import stress
from tests.parallel.test_equivalence import NGRAM, PARAMS, PROMPTS, assert_same, ranks
from tests.parallel.test_recovery import FLAGS, streams
from tests.plugins.cpu.test_capture import replayed_and_eager
from tests.plugins.models_common.test_mistakes import Run, built_with, config, tensors
from tests.plugins.triton_kernels.test_compiled import WITH_MTP, assert_sound, report
from tests.support import hub
from tests.support import quantized as q
from tests.support.checkpoints import VOCABULARY, random_tokens
from tests.support.families import FAMILIES, KIMI_K2, LIMIT
from tests.support.gpus import emulating
from tests.support.mtp import MTP, DeepseekMTP, watching_drafts
from tests.support.oracle import errors, tiny
from tests.support.processes import children, serve

full = pytest.mark.full
SHORT = {"prompt_tokens": 110, "new_tokens": 6, "max_num_batched_tokens": 40, "tolerance": LIMIT}
PUBLISHED = {  # a real model, and the small family that has its mathematics
    "glm-5": "glm-5",
    "glm-5.2-fp8": "glm-5.2",
    "kimi-k2": "kimi-k2",
    "kimi-k2.5": "kimi-k2",
    "minimax-m2.7": "minimax-m2",
    "minimax-m3": "minimax-m3",
}
NEW = ["glm-5.2", "kimi-k2", "minimax-m2", "minimax-m3"]


def families(*default):
    return pytest.mark.parametrize(
        "family", [pytest.param(name, marks=[full] * (name not in default)) for name in NEW]
    )


def hub_tensors(family):
    """The family's tensors, named as in the published checkpoints."""
    named = {}
    for name, tensor in hub.unstacked(hub.weights(family)).items():
        if family.startswith("minimax"):
            name = re.sub(r"mlp\.(?=experts|gate\.|shared|e_score)", "block_sparse_moe.", name)
            name = name.replace("gate.e_score", "e_score").replace("indexer.", "index_")
            for ours, theirs in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
                name = re.sub(rf"(?<=\d\.){ours}_proj", theirs, name)
        halves = ("gate_proj", "up_proj") if "gate_up_proj" in name else ("",)
        for half, rows in zip(halves, tensor.chunk(len(halves)), strict=True):
            named[name.replace("gate_up_proj", half)] = rows.clone()
    return named


def write_published(folder, model, weights=None, **changes):
    """The real config.json with the family's sizes, and its tensors under the real names."""
    real, family = SHAPES[model], PUBLISHED[model]
    sizes = json.loads((hub.saved(family) / "config.json").read_text())
    decoder = {
        key: sizes.get(key, value) if isinstance(value, int | float) else value
        for key, value in real.get("text_config", real).items()
        if key not in ("quantization_config", "torch_dtype")
    }
    own = FAMILIES[family][1]
    decoder |= {key: own[key] for key in own.keys() & decoder.keys() if own[key] is not None}
    if family.startswith("glm"):
        decoder |= {key: sizes[key] for key in ("rope_parameters", "routed_scaling_factor")}
    if family == "minimax-m3":
        sparse = {"sparse_num_index_heads": 2, "sparse_block_size": 16, "sparse_topk_blocks": 3}
        sparse = decoder["sparse_attention_config"] | sparse | {"sparse_attention_freq": [0, 1, 1]}
        decoder |= {"sparse_attention_config": sparse, "moe_layer_freq": [0, 1, 1]}
        decoder["swiglu_limit"] = own["swiglu_limit"]
    decoder |= {"dtype": "float32", "vocab_size": VOCABULARY, "num_nextn_predict_layers": 0}
    whole, weights = decoder | changes, weights or hub_tensors(family)
    if "text_config" in real:
        whole = real | {"dtype": "float32", "text_config": whole}
        weights = {f"language_model.{name}": tensor for name, tensor in weights.items()}
        weights["vision_tower.unread.weight"] = torch.ones(8)
    folder.mkdir(exist_ok=True)
    save_file({k: v.contiguous() for k, v in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


@pytest.mark.parametrize("model", PUBLISHED)
def test_the_published_config_and_names(tmp_path, model):
    folder = write_published(tmp_path, model)
    print(f"{model}: {check_model(folder, reference=hub.oracle(PUBLISHED[model]), **SHORT):.1e}")


def test_transformers_reads_the_same_m3_from_those_names(tmp_path):
    """So the names above are the hub's, and not only our idea of them."""
    parsed = AutoConfig.from_pretrained(write_published(tmp_path, "minimax-m3"))
    parsed.projector_hidden_size = parsed.merged_hidden_size = 32
    parsed.vision_config.update({"num_hidden_layers": 0, "hidden_size": 96})
    wrapper = AutoModelForImageTextToText.from_pretrained(tmp_path, config=parsed)
    read = wrapper.model.language_model.state_dict()
    torch.testing.assert_close(read, hub.oracle("minimax-m3").model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "model",
    [pytest.param(m, marks=[full] * (m != "minimax-m2.7")) for m in PUBLISHED if "kimi" not in m],
)
def test_block_fp8_as_published(tmp_path, model):
    family, stored = PUBLISHED[model], {}
    plain = hub_tensors(family)
    for name, tensor in plain.items():
        module, parts = name.removesuffix(".weight"), {"weight": tensor}
        if tensor.dim() == 2 and q.is_projection(module) and "weights_proj" not in module:
            parts, plain[name] = q.block_fp8(tensor)
        stored |= {name.replace(".weight", f".{suffix}"): each for suffix, each in parts.items()}
    stated = SHAPES[model].get("quantization_config", q.BLOCK_FP8)
    folder = write_published(tmp_path / "fp8", model, stored, quantization_config=stated)
    rounded = write_published(tmp_path / "rounded", model, plain)
    expected = tiny(rounded, dtype="float32").generate(PROMPTS, PARAMS)
    assert_same(tiny(folder, dtype="float32").generate(PROMPTS, PARAMS), expected, LIMIT)


@pytest.mark.parametrize(
    ("model", "flags", "billions", "gigabytes", "cache_values"),
    [  # The published counts include GLM's MTP layer, of 10 billion, and the vision towers.
        pytest.param("glm-5", "--gpu mi355x", 744, 1488, 78 * 704, marks=full),
        pytest.param("glm-5.2-fp8", "--gpu mi300x", 743, 746, 78 * 576 + 21 * 128, marks=full),
        pytest.param("kimi-k2", "--gpu mi300x", 1026, 1029, 61 * 576, marks=full),
        pytest.param("kimi-k2.5", "--gpu mi300x", 1026, 595, 61 * 576, marks=full),
        pytest.param("minimax-m2.7", "--gpu mi300x", 229, 230, 62 * 256, marks=full),
        ("minimax-m3", "--gpu mi300x", 426, 852, 60 * 256 + 57 * 128),
    ],
)
def test_the_real_size_on_eight_gpus(capsys, model, flags, billions, gigabytes, cache_values):
    folder, flags = config_folder(model), [*flags.split(), "-tp=8", "--enable-expert-parallel"]
    assert main(["plan", str(folder), "--json", "--platform=auto", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    text = SHAPES[model].get("text_config", SHAPES[model])
    if "kimi" in model:  # transformers knows this type only inside its wrapper
        parsed = AutoConfig.for_model(**text | {"model_type": "deepseek_v3", "auto_map": {}})
    else:
        parsed = AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        expected = sum(p.numel() for p in AutoModelForCausalLM.from_config(parsed).parameters())
    print(model, plan["parameters"], f"{8 * plan['weight_bytes_per_device'] / 1e9:.0f} GB")
    assert plan["parameters"] == pytest.approx(expected, rel=1e-6)
    assert round(plan["parameters"] / 1e9) == billions
    # Every rank has its own copy of the routers, the indexers and the low-rank projections.
    assert 1 <= 8 * plan["weight_bytes_per_device"] / (gigabytes * 1e9) < 1.05
    assert plan["kv_bytes_per_token_per_device"] == 2 * cache_values


def stale_selection(run):
    """Shared layers reuse the first indexer's choice, and not the latest one's."""
    right, first = SharingBlock.forward, []

    def forward(self, x, residual, batch, selected=None):
        if residual is None:
            self.shares = True
            x, residual, first[:] = (*(out := right(self, x, residual, batch))[:2], [out[2]])
            return x, residual, None
        return right(self, x, residual, batch, first[0])

    run.monkeypatch.setattr(SharingBlock, "forward", forward)


def norm_for_each_head(run):
    def forward(self, *both):
        weights = self.weights.split(self.spec.widths)
        normed = (torch.nn.functional.rms_norm(x, x.shape[2:]) for x in both)
        return [x * w.view(x.shape[1:]) for x, w in zip(normed, weights, strict=True)]

    run.monkeypatch.setattr(QKNorm, "forward", forward)


def sparse_config(**wrong):
    flat = {"index_n_heads": 2, "index_block_size": 16, "index_topk_blocks": 3}
    layers = {"layer_types": FAMILIES["minimax-m3"][1]["layer_types"]}
    return config(sparse_attention_config=None, **flat | layers | wrong)


MISTAKES = {
    "glm-5": {"halves in the indexer's rope": config(indexer_rope_interleave=False)},
    "glm-5.2-fp8": {
        "another layer's selection": stale_selection,
        "no top-k": config(index_topk=512),
    },
    "kimi-k2": {
        "DeepSeek's expert groups": config(n_group=4, topk_group=2),
        "DeepSeek's YaRN ramp": config(rope_scaling=KIMI_K2["rope_scaling"] | {"beta_fast": 32.0}),
    },
    "minimax-m2.7": {
        "a norm for each head": norm_for_each_head,
        "rope on the whole head": config(rotary_dim=128),
        "no routing bias": tensors("*.e_score_correction_bias", torch.zeros_like),
    },
    "minimax-m3": {
        "norms that multiply by w": tensors("*norm.weight", lambda w: w - 1),
        "no clamp": config(swiglu_limit=1e9),
        "up without its 1": built_with(minimax_m3, "Swiglu", offset=0.0),
        "gate and up swapped": built_with(minimax_m3, "Experts", parts=("w3", "w1", "w2")),
        "rope on the whole head": config(partial_rotary_factor=1.0),
        "no routing bias": tensors("*.e_score_correction_bias", torch.zeros_like),
        "no shared expert": tensors("*.shared_experts.down_proj.weight", torch.zeros_like),
        "its own block not forced": sparse_config(index_local_blocks=0),
        "its own block beside the top-k": sparse_config(index_topk_blocks=4),
        "one choice for all KV heads": tensors("*.index_q_proj.*", lambda w: w[:128].repeat(2, 1)),
    },
}


@pytest.mark.parametrize(
    ("model", "mistake"), [(model, each) for model in MISTAKES for each in MISTAKES[model]]
)
def test_the_comparison_catches_a_mistake(tmp_path, monkeypatch, model, mistake):
    run = Run(hub_tensors(PUBLISHED[model]), monkeypatch)
    MISTAKES[model][mistake](run)
    write_published(tmp_path, model, run.tensors, **run.config)
    llm = tiny(tmp_path, dtype="float32", enforce_eager=True)
    found = errors(llm, hub.oracle(PUBLISHED[model]), random_tokens(110))
    print(f"{model}, {mistake}: {found.max():.2f}")
    assert found.max() > 0.02  # ten times what the comparison allows
    if re.search("indexer|selection|top-k|block|choice", mistake):  # these show only past the top-k
        assert found[:48].max() < LIMIT


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("glm-5", {"indexer_types": ["shared", "full"]}, '"full" first'),
        ("minimax-m2", {"use_qk_norm": False, "scoring_func": "softmax"}, "qk_norm.*scoring_func"),
        ("minimax-m3", {"index_n_heads": 4}, "an index head for each of its 2 KV heads"),
        ("minimax-m3", {"index_local_blocks": 4}, "3 blocks of 16 tokens, of which 4"),
        ("minimax-m3", {"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block"),
    ],
)
def test_a_config_whose_mathematics_would_be_wrong_is_refused(family, changes, message):
    with pytest.raises(StartupError, match=message):
        tiny(hub.saved(family), hf_overrides=changes, load_format="dummy")


@families("glm-5.2", "minimax-m3")
@pytest.mark.usefixtures("always_draft")
def test_the_same_bits_whatever_the_batch_hits_drafts_or_preemptions(family):
    start = partial(tiny, hub.saved(family), kv_cache_dtype="fp8")
    solo = start(enable_prefix_caching=False, enforce_eager=True)
    llm = start(num_gpu_blocks_override=26, max_num_batched_tokens=50, **NGRAM)
    assert stress(llm, solo, seed=0) > 0
    assert llm._engine.scheduler.preemptions > 0


@families("minimax-m2", "minimax-m3")
def test_a_replayed_step_equals_an_eager_one(family):
    assert replayed_and_eager(hub.saved(family))


@families("minimax-m3")
def test_the_fp8_cache_rounds_what_the_reference_rounds(family):
    native, reference = (
        tiny(hub.saved(family), platform=each, dtype="float32", kv_cache_dtype="fp8")
        for each in ("cpu", "reference")
    )
    found, expected = (errors(each, hub.oracle(family), PROMPTS[0]) for each in (native, reference))
    print(f"{family}: {found.mean():.3f} from transformers, {(found - expected).abs().mean():.1e}")
    # Not zero: a value that lies near a tie can round either way.
    assert 20 * (found - expected).abs().mean() < found.mean() < 0.5


@pytest.mark.usefixtures("always_draft")
def test_glm_drafts_match_transformers_layers_past_the_top_k(tmp_path):
    mtp = DeepseekMTP(tmp_path, "glm-5.2")
    llm = tiny(mtp.folder, dtype="float32", speculative_config=MTP, max_num_batched_tokens=40)
    params = SamplingParams(max_tokens=20, temperature=0, frequency_penalty=1, ignore_eos=True)
    with watching_drafts() as drafts:
        outputs = llm.generate([random_tokens(70)], params)
    found = mtp.draft_errors(drafts, outputs)
    assert outputs[0].num_accepted_tokens > 0
    assert found.keys() == {0, 1, 2}
    assert max(map(max, found.values())) < 5e-5


def layout(family, flags, default=False, **settings):
    marks = [full] * (not default)
    return pytest.param(family, flags, settings, id=f"{family} {flags}", marks=marks)


@pytest.mark.parametrize(
    ("family", "flags", "settings"),
    [
        layout("glm-5.2", "pp2", default=True, speculative_config=MTP),  # the cut shares a choice
        layout("glm-5.2", "pp4", **NGRAM),  # a stage passes on one that it did not make
        layout("glm-5.2", "tp2 ep", speculative_config=MTP),
        layout("glm-5.2", "tp2 dpa ep", speculative_config=MTP),
        layout("kimi-k2", "tp2 pp2 ep", **NGRAM),
        layout("kimi-k2", "tp2 dpa"),
        layout("minimax-m2", "tp2", default=True),
        layout("minimax-m2", "tp5 ep"),  # KV heads are copied, and the last rank has none
        layout("minimax-m2", "pp2", **NGRAM),
        layout("minimax-m2", "tp2 dpa ep"),
        layout("minimax-m3", "tp2 ep", **NGRAM),
        layout("minimax-m3", "tp4"),  # index heads are copied with their KV heads
        layout("minimax-m3", "pp2"),
        layout("minimax-m3", "tp2 dpa ep"),
    ],
)
def test_ranks_match_one(tmp_path, family, flags, settings):
    drafts = settings.get("speculative_config") is MTP
    folder = DeepseekMTP(tmp_path, family).folder if drafts else hub.saved(family)
    settings = settings | {"dtype": "float32", "max_num_batched_tokens": 40, "max_num_seqs": 4}
    expected = tiny(folder, **settings).generate(PROMPTS, PARAMS)
    with tiny(folder, **settings, **ranks(flags)) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS), expected, tolerance=LIMIT)


@full
@pytest.mark.parametrize("family", ["glm-5.2", "minimax-m3"])
async def test_streams_outlive_a_killed_engine(tmp_path, family):
    with serve(tmp_path, hub.saved(family), *FLAGS) as server:
        expected, _ = await streams(server.url)
        (engine,) = children(server.process.pid)
        got, _ = await streams(server.url, lambda: os.kill(engine, signal.SIGKILL))
        assert got == expected
        assert "Restarting the engine" in server.log.read_text()


@families()
def test_a_checkpoint_from_core_quantize_serves_as_quantising_at_load_does(tmp_path, family):
    assert main(["quantize", str(hub.saved(family)), "-q", "fp8", "--output", str(tmp_path)]) == 0
    expected = tiny(hub.saved(family), quantization="fp8").generate(PROMPTS, PARAMS)
    assert_same(tiny(tmp_path).generate(PROMPTS, PARAMS), expected, tolerance=0)


_M3_SPARSE = SHAPES["minimax-m3"]["text_config"]["sparse_attention_config"]
COMPILED = {  # a layer of each kind, flags, and kernels that must be among those compiled
    "glm-5.2-fp8": (
        {"num_hidden_layers": 2, "first_k_dense_replace": 1, "indexer_types": ["full", "shared"]},
        f"--kv-cache-dtype fp8 {WITH_MTP}",
        {"score", "select"},
    ),
    "kimi-k2.5": ({"num_hidden_layers": 2}, "--enable-expert-parallel", {"multiply"}),
    "minimax-m2.7": ({"num_hidden_layers": 2}, "", {"sum_squares", "normalize_by_sums"}),
    "minimax-m3": (
        {
            "num_hidden_layers": 2,
            "moe_layer_freq": [0, 1],
            "sparse_attention_config": _M3_SPARSE | {"sparse_attention_freq": [0, 1]},
        },
        "--kv-cache-dtype fp8",
        {"find_candidates", "choose"},
    ),
}


@full
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
@pytest.mark.parametrize("model", COMPILED)
def test_the_real_sizes_compile(model, target):
    overrides, flags, kernels = COMPILED[model]
    rows, _ = report(
        model, f"--target {target} --strict-kernels -tp 8 {flags}", overrides=overrides
    )
    assert_sound(rows)
    assert kernels <= {row["kernel"] for row in rows}
    assert all(row["matrix"] != "-" for row in rows if row["kernel"] == "find_candidates")


@full
@pytest.mark.parametrize("family", NEW)
def test_emulated_gfx942_matches_transformers_past_the_top_k(family):
    settings = emulating("gfx942") | {"max_num_seqs": 2, "max_num_batched_tokens": 15}
    short = {"tolerance": 1e-4, "prompt_tokens": 70, "new_tokens": 3, "strict_kernels": True}
    print(check_model(hub.saved(family), **short, **settings))
