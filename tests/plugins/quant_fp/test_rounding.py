"""The recipes that search for their scales: `-q int4`, `-q int8` and `-q nvfp4`."""

import random

import pytest
import torch

from core import SamplingParams
from core.errors import StartupError
from core.inspection import inspect_model
from core.plugins import Registry
from core.settings import ModelSettings
from core.testing import check_format
from core.weights import Minifloat, Window
from core_quant_fp.recipes import recipe
from core_quant_fp.rounding import column_importance, round_matrix
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.oracle import errors, reference_model, tiny

PROMPT = checkpoints.random_tokens(60)
ERRORS = {"int4": 0.08, "int8": 0.006, "nvfp4": 0.09}
"""A little above each recipe's error on normal values, as a share of their norm."""


def searched(values, name):
    packing = recipe(ModelSettings(quantization=name)).general
    weight = round_matrix(values, packing, column_importance(values), values.abs().max().item())
    return weight.dequantize(slice(None), torch.float32)


def by_maximum(values, name):
    """Round as other tools do, and with exact scales, which only helps them."""
    groups = values.unflatten(1, (-1, 16 if name == "nvfp4" else 32))
    low = groups.amin(-1, keepdim=True) if name == "int4" else 0
    scales = (groups - low).abs().amax(-1, keepdim=True) / {"int4": 15, "int8": 127, "nvfp4": 6}[
        name
    ]
    codes, e2m1 = (groups - low) / scales, Minifloat.named("e2m1")
    codes = e2m1.decode(e2m1.encode(codes)) if name == "nvfp4" else codes.round()
    return (codes * scales + low).flatten(1)


def inspected(folder, **settings):
    return inspect_model(ModelSettings.create(model=folder, **settings), Registry.discover())


@pytest.mark.parametrize("name", ERRORS)
def test_the_search_loses_less_than_the_maximum_does(name):
    values = torch.randn(300, 1024, generator=torch.manual_seed(0)) * 0.02
    ours, theirs = ((each(values, name) - values).norm() for each in (searched, by_maximum))
    assert ours < 0.98 * theirs
    assert ours < ERRORS[name] * values.norm()


def test_a_column_that_stands_out_is_kept_almost_exact():
    """As where a layer has learnt to ignore an input of a thousand times the usual size."""
    values = torch.randn(300, 256, generator=torch.manual_seed(0))
    values[:, 77] *= 0.1
    x = torch.randn(256).index_fill(0, torch.tensor(77), 1000)
    ours, theirs = (((each(values, "int4") - values) @ x).norm() for each in (searched, by_maximum))
    assert ours < theirs / 5


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_zeros_constants_outliers_and_a_short_last_group(name, size):
    values = torch.randn(40, 555, generator=torch.manual_seed(0)) * size
    values[0], values[1], values[2, :64], values[3, 5], values[:, 100:140] = (
        0,
        size,
        0,
        80 * size,
        0,
    )
    values[4] = values[4].abs() + size
    restored = searched(values, name)
    assert restored[0].abs().max() < 1e-6
    assert restored[3, 5].item() == pytest.approx(80 * size, rel=ERRORS[name])
    restored[3, :32] = values[3, :32]  # the outlier's neighbours share its coarse scale
    assert ((restored - values).norm(dim=1) <= 1.5 * ERRORS[name] * values.norm(dim=1) + 1e-5).all()
    assert searched(torch.zeros(3, 64), name).abs().max() < 1e-6


@pytest.mark.parametrize("name", ERRORS)
def test_every_rank_holds_the_same_weights_as_one_would(llama, name):
    assert check_format(llama, tolerance=ERRORS[name], quantization=name, quantize_head=True) > 0


@pytest.mark.parametrize("name", ERRORS)
def test_a_model_matches_transformers_on_its_weights_and_keeps_its_bits(tmp_path, name):
    folder = checkpoints.write(tmp_path, "llama", tie_word_embeddings=True)
    settings = {"quantization": name, "quantize_head": True}
    model, ours = reference_model(folder), inspected(folder, **settings)
    for part, packing in ours.parts.items():
        values = ours.format.read(part, packing, Window.of(part)).dequantize(
            slice(None), torch.float32
        )
        model.get_submodule(part.module).weight.data.copy_(values)
    exact = tiny(folder, dtype="float32", strict_kernels=True, **settings)
    assert errors(exact, model, PROMPT, decode=2).max() < 2e-4

    alone = tiny(folder, enable_prefix_caching=False, enforce_eager=True, **settings)
    assert 2e-4 < errors(alone, model, PROMPT, decode=2).mean() < 0.05  # its inputs are int8
    together = tiny(folder, max_num_batched_tokens=23, strict_kernels=True, **settings)
    prompts = [PROMPT[: random.Random(seed).randrange(1, 60)] for seed in range(6)]
    params = SamplingParams(max_tokens=5, temperature=0, logprobs=0, ignore_eos=True)
    for prompt, output in zip(prompts, together.generate(prompts, params), strict=True):
        (expected,) = alone.generate(prompt, params)[0].outputs
        assert output.outputs[0].cumulative_logprob == expected.cumulative_logprob


def test_the_head_and_the_sensitive_matrices_get_more_bits(llama):
    def bits(name):
        parts = inspected(llama, quantization=name, quantize_head=True).parts.items()
        return {part.module.rpartition(".")[2]: each.bits for part, each in parts if each.scale}

    four = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"], 4)
    assert bits("int4") == four | {"v_proj": 5, "down_proj": 5, "lm_head": 6}
    assert bits("nvfp4") == bits("mxfp4") == four | {"down_proj": 4, "lm_head": 8}


def test_the_parts_of_a_fused_projection_share_their_global_scale(llama, tmp_path):
    tensors = q.read_tensors(llama)
    tensors["model.layers.0.self_attn.k_proj.weight"] *= 9
    model = inspected(q.rewrite(llama, tmp_path, tensors), quantization="nvfp4")
    scales = [
        model.format.read(part, packing, Window.of(part)).outer_scales
        for part, packing in model.parts.items()
        if "layers.0.self_attn" in part.module
    ]
    assert len(torch.cat(scales).unique()) == 1


@pytest.mark.parametrize(("name", "value"), [("int4", torch.nan), ("nvfp4", torch.inf)])
def test_a_weight_that_is_not_finite_is_named(llama, tmp_path, name, value):
    tensors = q.read_tensors(llama)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.up_proj\.weight: it holds NaN"):
        tiny(q.rewrite(llama, tmp_path, tensors), quantization=name, platform="reference")
