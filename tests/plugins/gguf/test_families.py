"""Each family from a GGUF file, against transformers on the checkpoint that it was made from."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from core import SamplingParams
from tests.support import checkpoints
from tests.support.families import FAMILIES, LIMIT
from tests.support.gguf_files import convert, write_gguf
from tests.support.oracle import errors, reference_model, scored, tiny

PROMPT = checkpoints.random_tokens(70)
SCORING = SamplingParams(max_tokens=4, temperature=0, logprobs=0, prompt_logprobs=0)

QUICK = ("llama3-rope", "mixtral", "qwen3.5-moe", "deepseek-v3")
OTHERS = (
    *("llama-tied-biased", "yarn", "linear-rope", "gpt2", "cohere-qk-norm", "dbrx", "qwen2"),
    *("qwen3", "qwen3-moe", "deepseek-v2", "deepseek-v2-lite", "deepseek-v3.2", "gpt-oss"),
    *("qwen3-next", "qwen3.5-tied", "gemma3", "gemma4-moe", "gemma4-shared-kv", "nemotron3"),
    *("nemotron3-latent", "glm-5.2", "minimax-m2"),
)
# GGUF has no key for these, so the checkpoints have the values that llama.cpp assumes.
EXPRESSIBLE = {
    "qwen2": {"use_sliding_window": False},
    "gemma3": {"query_pre_attn_scalar": 256},
    "deepseek-v2-lite": {"n_group": 1, "topk_group": 1},
}


def write(folder, family, **changes):
    model_type, config = FAMILIES[family]
    return checkpoints.write(folder, model_type, **config | EXPRESSIBLE.get(family, {}) | changes)


def logprobs(path, **settings):
    with tiny(path, dtype="float32", **settings) as llm:
        return scored(llm.generate(PROMPT, SCORING)[0])


@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(each, marks=pytest.mark.full) for each in OTHERS)]
)
def test_a_family_matches_transformers(tmp_path, family, caplog):
    folder = write(tmp_path, family)
    llm = tiny(write_gguf(tmp_path / "model.gguf", *convert(folder)), dtype="float32")
    assert errors(llm, reference_model(folder), PROMPT, decode=4).max() < LIMIT
    assert "no use for" not in caplog.text


def fuse(tensors, name, parts, axis=0):
    for first in [each for each in tensors if f".{parts[0]}." in each]:
        names = [first.replace(parts[0], part) for part in parts]
        tensors[first.replace(parts[0], name)] = np.concatenate([*map(tensors.pop, names)], axis)


@pytest.mark.parametrize(
    ("family", "fusions"),
    [
        ("llama-tied-biased", [("attn_qkv", ("attn_q", "attn_k", "attn_v"))]),
        pytest.param(
            "qwen3.5-moe",
            [
                ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
                ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
                ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
            ],
            marks=pytest.mark.full,
        ),
    ],
)
def test_projections_that_the_converter_fused(tmp_path, family, fusions):
    folder = write(tmp_path, family)
    metadata, tensors = convert(folder)
    for fusion in fusions:
        fuse(tensors, *fusion)
    llm = tiny(write_gguf(tmp_path / "model.gguf", metadata, tensors), dtype="float32")
    assert errors(llm, reference_model(folder), PROMPT).max() < LIMIT


@pytest.mark.full
def test_an_older_file_of_qwen3_next_keeps_its_projection_whole(tmp_path):
    folder = write(tmp_path, "qwen3-next")
    metadata, tensors = convert(folder)
    for name, values in load_file(folder / "model.safetensors").items():
        if "in_proj_qkvz" in name:
            block = f"blk.{name.split('.')[2]}"
            del tensors[f"{block}.attn_qkv.weight"], tensors[f"{block}.attn_gate.weight"]
            tensors[f"{block}.ssm_in.weight"] = values
    llm = tiny(write_gguf(tmp_path / "model.gguf", metadata, tensors), dtype="float32")
    assert errors(llm, reference_model(folder), PROMPT).max() < LIMIT


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3"])
def test_the_last_block_drafts_if_it_is_an_mtp_layer(tmp_path, family, always_draft, caplog):
    metadata, tensors = convert(write(tmp_path, family))
    last, hidden = metadata["block_count"], metadata["embedding_length"]
    own = {name[6:]: values for name, values in tensors.items() if name.startswith("blk.1.")}
    for name in ("enorm", "hnorm", "shared_head_norm"):
        own[f"nextn.{name}.weight"] = np.ones(hidden, np.float32)
    own["nextn.eh_proj.weight"] = np.eye(hidden, 2 * hidden, dtype=np.float32)
    tensors |= {f"blk.{last}.{name}": values for name, values in own.items()}
    metadata |= {"block_count": last + 1, "nextn_predict_layers": 1}
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)

    params = SamplingParams(temperature=0, ignore_eos=True)
    (plain,) = tiny(path).generate(PROMPT, params)
    (drafted,) = tiny(path, speculative_config={"method": "mtp"}).generate(PROMPT, params)
    assert drafted.outputs == plain.outputs
    assert drafted.num_drafted_tokens
    assert "no use for" not in caplog.text


def mixture(name):
    """As in Q4_K_M, the parts of one fused projection differ."""
    wider = {"attn_v": Type.Q6_K, "ffn_down": Type.Q5_0, "attn_k.": Type.Q8_0, "embd": Type.Q3_K}
    return next((kind for part, kind in wider.items() if part in name), Type.Q4_K)


WIDE = {"hidden_size": 256, "intermediate_size": 288}


@pytest.mark.parametrize(
    ("family", "changes", "types", "ranks"),
    [
        # With two ranks, the one block of each row of o_proj is cut in half.
        ("mixtral", WIDE, mixture, 2),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("llama-tied-biased", WIDE | {"head_dim": 64}, mixture, 3),
                ("qwen3.5", WIDE, mixture, 2),  # whose out_proj has its columns reordered
                ("deepseek-v3", WIDE, lambda name: Type.Q8_0, 2),
                ("gpt-oss", {}, lambda name: Type.MXFP4 if "exps" in name else Type.Q8_0, 2),
            ]
        ),
    ],
)
def test_quantised_and_sharded_equals_decoded_and_whole(tmp_path, family, changes, types, ranks):
    model = convert(write(tmp_path, family, **changes))
    decoded = logprobs(write_gguf(tmp_path / "decoded.gguf", *model, types, decoded=True))
    path = write_gguf(tmp_path / "model.gguf", *model, types, parts=3)
    assert (logprobs(path, tensor_parallel_size=ranks) - decoded).abs().max() < 2e-3
