"""Each known way to get a hybrid family wrong is made once, to show that the comparison sees it.

A mistake is a function of `Run`. It changes how Core builds a layer, or gives Core the weights or
config under which the right mathematics computes what the wrong one would.
"""

from dataclasses import dataclass, field
from fnmatch import fnmatch

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRotaryEmbedding

from core import SamplingParams
from core.attention import StateSlotsSpec
from core.layers import Rotary, StackedLayout
from core_models_common import gemma3, gemma4, gpt_oss, llama, nemotron_h, qwen3_next
from tests.configs import SHAPES, config_folder
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.families import FAMILIES, LIMIT
from tests.support.oracle import errors, expected_logprobs, reference_model, scored, tiny


@dataclass
class Run:
    """What Core is about to be started with."""

    tensors: dict
    monkeypatch: pytest.MonkeyPatch
    config: dict = field(default_factory=dict)


def built_with(module, layer, **wrong):
    """The model file passes these keywords to that layer."""

    def mistake(run):
        right = getattr(module, layer)
        run.monkeypatch.setattr(module, layer, lambda *a, **given: right(*a, **given | wrong))

    return mistake


def tensors(glob, change):
    def mistake(run):
        names = [name for name in run.tensors if fnmatch(name, glob)]
        assert names
        run.tensors |= {name: change(run.tensors[name]) for name in names}

    return mistake


def config(**wrong):
    return lambda run: run.config.update(wrong)


def rope(family, key, *path, **wrong):
    """Changes the rope's settings, which are at `path` within the config's `key`."""
    right = FAMILIES[family][1][key]
    return config(**{key: right | ({path[0]: right[path[0]] | wrong} if path else wrong)})


def regrouped(weight, groups, pieces):
    """Rows that lie piece after piece, as they would be read if they lay group after group."""
    return weight.unflatten(0, (pieces, groups, -1)).transpose(0, 1).flatten(0, 2)


def no_shared_expert_gate(run):
    tensors("*.shared_expert_gate.weight", torch.zeros_like)(run)  # so the gate is one half
    tensors("*.shared_expert.down_proj.weight", lambda w: 2 * w)(run)


def key_heads_in_turn(run):
    """Value head i meets key head i % 2, and not i // 2: swap value heads 1 and 2 throughout."""

    def swap(weight):
        return regrouped(weight, 2, 2)

    for name in ("in_proj_[abz].weight", "A_log", "dt_bias"):
        tensors(f"*.linear_attn.{name}", swap)(run)
    for name in ("in_proj_qkv", "conv1d"):
        tensors(f"*.{name}.weight", lambda w: torch.cat([w[:512], swap(w[512:])]))(run)
    tensors("*.out_proj.weight", lambda w: swap(w.T).T)(run)


def no_value_norm(run):
    run.monkeypatch.setattr(gemma4.SelfAttention, "forward", _attention(lambda self, k, v: v))


def values_are_normed_keys(run):
    def values(self, k, v):
        return self.v_norm(self.k_norm(k)[0] if v is k else v)[0]

    run.monkeypatch.setattr(gemma4.SelfAttention, "forward", _attention(values))


def _attention(values):
    """Gemma 4's attention, with `values` in place of the values' norm."""

    def forward(self, x, batch):
        q, k, *v = self.qkv_proj(x)
        v = values(self, k, v[0] if v else k)
        return self.o_proj(self.attn(self.q_norm(q)[0], self.k_norm(k)[0], v, batch))

    return forward


def reading_the_first_cache(run):
    """The window layer that shares a cache reads layer 0's, and not layer 1's."""
    right, built = gemma4.SelfAttention, []

    def owner(c, index, rotary, shared_kv):
        built.append(right(c, index, rotary, shared_kv=True))
        return built[-1]

    def reader(source, shared=gemma4.SharedKVAttention):
        return shared(built[0].attn if source is built[1].attn else source)

    run.monkeypatch.setattr(gemma4, "SelfAttention", owner)
    run.monkeypatch.setattr(gemma4, "SharedKVAttention", reader)


def rotating(run):
    """Nemotron's config has a rope_theta, which its attention does not use."""
    rotary = {"rope_theta": 10_000}
    run.monkeypatch.setattr(
        llama,
        "Attention",
        lambda *a, right=llama.Attention, **_: right(*a, rotary=Rotary(128, rotary)),
    )


PLAIN_STACK = StackedLayout(transposed=True)
FULL = "full_attention"
MISTAKES = {
    "gpt-oss": {
        "YaRN's ramp rounded": rope("gpt-oss", "rope_scaling", truncate=True),
        "no sinks": tensors("*.sinks", lambda w: w - 1e4),
        "no window": config(sliding_window=512),
        "a window one too long": config(sliding_window=25),
        "gate and up not interleaved": built_with(gpt_oss, "Experts", stacked=PLAIN_STACK),
        "no clamp": config(swiglu_limit=1e4),
        "plain SwiGLU": built_with(gpt_oss, "Experts", swiglu=None),
        "no expert biases": tensors("*_proj_bias", torch.zeros_like),
        "no router bias": tensors("*.router.bias", torch.zeros_like),
        "softmax before top-k": built_with(gpt_oss, "Router", norm=0),
    },
    "qwen3.5-moe": {
        "norms by w": built_with(qwen3_next, "RMSNorm", offset=0.0),
        "the gated norm by 1 + w": tensors("*.linear_attn.norm.weight", lambda w: w + 1),
        "all queries before all gates": tensors("*.q_proj.weight", lambda w: regrouped(w, 4, 2)),
        "rope on the whole head": rope("qwen3.5-moe", "rope_parameters", partial_rotary_factor=1.0),
        "key heads in turn": key_heads_in_turn,
        "the convolution reversed": tensors("*.conv1d.weight", lambda w: w.flip(-1)),
        "no dt_bias": tensors("*.dt_bias", torch.zeros_like),
        "weights not renormalised": built_with(qwen3_next, "Router", norm=0),
        "no gate on the shared expert": no_shared_expert_gate,
    },
    "qwen3-next": {
        "rows not grouped by key head": tensors(
            "*.in_proj_ba.weight", lambda w: regrouped(w, 2, 2)
        ),
    },
    "gemma3": {
        "norms by w": built_with(gemma3, "RMSNorm", offset=0.0),
        "scores scaled by the head size": config(query_pre_attn_scalar=256),
        "one rope for both layer types": config(rope_local_base_freq=1e6),
    },
    "gemma4-moe": {
        "norms by 1 + w": tensors("*layernorm.weight", lambda w: w + 1),
        "scores scaled by the head size": built_with(gemma4, "Attention", scale=None),
        "no norm on values": no_value_norm,
        "values are the normed keys": values_are_normed_keys,
        "ordinary partial rope": rope("gemma4-moe", "rope_parameters", FULL, rope_type="default"),
        "embeddings not scaled": built_with(gemma3, "Embedding", scale=1.0),
        "no layer_scalar": tensors("*.layer_scalar", torch.ones_like),
        "no logit cap": config(final_logit_softcapping=None),
        "no router scale": tensors("*.router.scale", torch.ones_like),
        "no per_expert_scale": tensors("*.per_expert_scale", torch.ones_like),
    },
    "gemma4-shared-kv": {
        "the first cache, not the last": reading_the_first_cache,
        "no per-layer embedding": tensors("*.embed_tokens_per_layer.weight", torch.zeros_like),
    },
    "nemotron3": {
        "rope": rotating,
        "SiLU for relu²": built_with(nemotron_h, "Experts", activation="silu"),
        "no routing bias": tensors("*.e_score_correction_bias", torch.zeros_like),
        "no skip connection D": tensors("*.D", torch.zeros_like),
    },
}


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        pytest.param(family, name, marks=[pytest.mark.full] * (name != "YaRN's ramp rounded"))
        for family, mistakes in MISTAKES.items()
        for name in mistakes
    ],
)
def test_the_comparison_catches(tmp_path, monkeypatch, family, mistake):
    run = Run(hub.weights(family), monkeypatch)
    MISTAKES[family][mistake](run)
    hub.write_as_on_the_hub(tmp_path, family, run.tensors, **run.config)
    llm = tiny(tmp_path, dtype="float32", enforce_eager=True)
    error = errors(llm, hub.oracle(family), random_tokens(70)).max()
    print(f"{family}, {mistake}: {error:.2f}")
    assert error > 0.02  # ten times what the comparison allows


@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("nemotron3", marks=pytest.mark.full)])
@pytest.mark.usefixtures("always_draft")
def test_the_comparison_catches_a_state_that_keeps_rejected_drafts(monkeypatch, family):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    llm = tiny(hub.saved(family), dtype="float32", speculative_config=drafts)
    few = {7: 30, 8: 30, 9: 30}  # so that there is always a match to draft from
    params = SamplingParams(max_tokens=30, seed=0, logit_bias=few, logprobs=0, prompt_logprobs=0)

    def error():
        (output,) = llm.generate([7, 8, 9], params)
        assert output.num_accepted_tokens < output.num_drafted_tokens
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        return (scored(output) - expected_logprobs(hub.oracle(family), tokens)).abs().max()

    assert error() < LIMIT
    # With one working slot, the state after the last draft replaces those before it.
    (site,) = (each for each in llm._engine.model_runner._inputs._sites.slots.values())
    monkeypatch.setattr(site, "spec", StateSlotsSpec("int32", site.spec.page_size, working=1))
    print(f"{family}, rejected drafts kept: {(wrong := error()):.2f}")
    assert wrong > 0.02


def test_gpt_oss_has_transformers_rope_at_its_real_length():
    real = SHAPES["gpt-oss-20b"]
    expected = GptOssRotaryEmbedding(AutoConfig.from_pretrained(config_folder("gpt-oss-20b")))
    rotary = Rotary(64, real["rope_scaling"] | {"rope_theta": real["rope_theta"]})
    torch.testing.assert_close(rotary.frequencies, expected.inv_freq, rtol=1e-6, atol=0)
    assert rotary.magnitude == pytest.approx(expected.attention_scaling)


def test_gemma_rounds_the_embedding_scale_to_the_dtype():
    folder, ids = hub.saved("gemma4-moe"), torch.arange(50, dtype=torch.int32)
    llm = tiny(folder, platform="reference", dtype="bfloat16")
    ours = llm._engine.model_runner.graph_runner.model.model.embed_tokens(ids)
    theirs = reference_model(folder).bfloat16().model.embed_tokens
    assert torch.equal(ours, theirs(ids))
    assert not torch.equal(ours, (theirs.weight[ids].float() * 128**0.5).bfloat16())
