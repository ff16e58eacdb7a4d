"""What people download, against transformers on the dequantised weights."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

from core.errors import StartupError
from core.platforms.reference import ReferencePlatform
from core.testing import check_format, check_model
from core.weights import Capabilities, Packing, quantize
from core.weights.matrix import to_fnuz
from core.weights.rules import matcher
from tests.support import quantized as q
from tests.support.checkpoints import random_tokens
from tests.support.oracle import errors, reference_model, tiny

PROMPT = random_tokens(60)
per_tensor, per_channel = q.fp8(shape=lambda _: ()), q.fp8((1, None))
flat_channel = q.fp8((1, None), shape=lambda rows: (rows,))


def static(weight):
    tensors, restored = per_tensor(weight)
    return tensors | {"input_scale": torch.tensor(0.05)}, restored


def quark_fp8(qscheme):
    return {"weight": {"dtype": "fp8_e4m3", "qscheme": qscheme}}


def compressed(*groups, ignore=("lm_head",)):
    named = {
        f"group_{i}": {"targets": targets, "weights": {"type": "float", "num_bits": 8} | weights}
        for i, (targets, weights) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": ignore}


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
FP4_GROUP = {"num_bits": 4, "strategy": "group", "group_size": 32}
LAYOUTS = {
    "deepseek-block": (q.BLOCK_FP8, lambda _: q.block_fp8),
    "deepseek-ue8m0": (
        q.BLOCK_FP8 | {"scale_fmt": "ue8m0"},
        lambda _: q.fp8((128, 128), name="weight_scale_inv", dtype=torch.float8_e8m0fnu),
    ),
    "fp8-static": (STATIC, lambda _: static),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, lambda _: per_channel),
    "quark-tensor": (
        q.QUARK_MXFP4 | {"global_quant_config": quark_fp8("per_tensor")},
        lambda _: per_tensor,
    ),
    "quark-mxfp4": (q.QUARK_MXFP4, lambda _: q.mxfp4()),
    "quark-mixed": (
        q.QUARK_MXFP4 | {"layer_quant_config": {"*self_attn*": quark_fp8("per_channel")}},
        lambda module: flat_channel if "self_attn" in module else q.mxfp4(),
    ),
    "compressed-mixed": (
        compressed((["re:.*up_proj$"], FP4_GROUP), (["Linear"], {"strategy": "channel"})),
        lambda module: q.mxfp4("weight_packed") if "up_proj" in module else per_channel,
    ),
    "one-fused-part-left-out-and-unlisted": (
        q.BLOCK_FP8,
        lambda module: None if "k_proj" in module else q.block_fp8,
    ),
    "listed-but-quantised": (q.QUARK_MXFP4 | {"exclude": ["*self_attn*"]}, lambda _: q.mxfp4()),
}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(llama, tmp_path, caplog, layout, platform):
    quantized, dequantized = q.convert(llama, tmp_path, *LAYOUTS[layout])
    check_model(quantized, reference=dequantized, prompt_tokens=60, new_tokens=4, platform=platform)
    assert not [record for record in caplog.records if record.name.startswith("core")]


@pytest.mark.parametrize(
    "layout",
    [pytest.param(each, marks=[pytest.mark.full] * (each != "quark-mixed")) for each in LAYOUTS],
)
def test_a_layout_is_read_exactly_by_one_rank_and_by_several(llama, tmp_path, layout):
    quantized, dequantized = q.convert(llama, tmp_path, *LAYOUTS[layout])
    check_format(quantized, original=dequantized)


def write_with_the_library(source, folder, preset):
    """Returns the model that the library makes of its own checkpoint."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
            groups = module.weight.data.view(rows, columns, -1)
            scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(0.05)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model.float() if preset != "MXFP4A16" else model)
    return model


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "MXFP4A16"])
def test_a_checkpoint_that_compressed_tensors_wrote(llama, tmp_path, preset):
    restored = write_with_the_library(llama, tmp_path, preset).state_dict()
    model = reference_model(llama)
    model.load_state_dict({name: restored[name] for name in model.state_dict()})
    llm = tiny(tmp_path, dtype="float32")
    assert (
        llm._engine.model_runner.graph_runner.model.model.layers[0]
        .mlp.down_proj.matrices[0]
        .packing.scale
    )
    assert errors(llm, model, PROMPT).max() < 2e-4


@pytest.mark.parametrize(
    ("pattern", "covered", "spared"),
    [
        ("lm_head", "lm_head", "model.lm_head2"),
        ("mlp.gate", "model.layers.0.mlp.gate", "model.layers.0.mlp.gate_proj"),
        ("model.layers.6", "model.layers.6.mlp.up_proj", "model.layers.61.mlp.up_proj"),
        ("*mlp.gate.*", "model.layers.3.mlp.gate", "model.layers.3.mlp.gate_proj"),
        ("re:.*gate$", "model.layers.3.mlp.gate", "model.layers.3.mlp.gate_proj"),
        ("model.layers.*.self_attn", "model.layers.3.self_attn.q_proj", "model.layers.3.mlp"),
        ("re:mlp", "mlp.up_proj", "model.mlp.up_proj"),
    ],
)
def test_patterns(pattern, covered, spared):
    assert matcher((pattern,))(covered)
    assert not matcher((pattern,))(spared)


def test_with_dummy_weights_the_lists_decide(llama):
    config = q.BLOCK_FP8 | {"ignored_layers": ["re:.*layers.0.*", "*o_proj"]}
    llm = tiny(
        llama,
        platform="reference",
        load_format="dummy",
        hf_overrides={"quantization_config": config},
    )
    packed = {
        name.removeprefix("model.layers.")
        for name, layer in llm._engine.model_runner.graph_runner.model.named_modules()
        if any(matrix.packing.scale for matrix in getattr(layer, "matrices", ()))
    }
    assert packed == {"1.self_attn.qkv_proj", "1.mlp.gate_up_proj", "1.mlp.down_proj"}


SCALE = "model.layers.1.mlp.down_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("config", "damage", "message"),
    [
        ({"quant_method": "hqq"}, dict, "'hqq'.*compressed-tensors"),
        (
            compressed((["Linear"], {"strategy": "group", "group_size": 64})),
            dict,
            "float8 weights by group",
        ),
        (
            {"quant_method": "quark", "global_quant_config": quark_fp8("per_block")},
            dict,
            "per_block",
        ),
        (q.BLOCK_FP8 | {"fmt": "e5m2"}, dict, "e5m2"),
        (q.BLOCK_FP8 | {"weight_block_size": 128}, dict, "not as fp8 writes it"),
        (q.BLOCK_FP8 | {"ignored_layers": ["re:("]}, dict, "'re:\\('"),
        (q.QUARK_MXFP4, dict, r"q_proj.weight is stored as torch.float8_e4m3fn"),
        (None, dict, "no quantization_config"),
        (
            q.BLOCK_FP8,
            lambda t: t.pop(SCALE),
            "layers.1.mlp.down_proj.weight is quantised, but has no",
        ),
        (q.BLOCK_FP8, lambda t: t.update({SCALE: t[SCALE].T}), rf"{SCALE}.*\[3, 2\].*\[2, 3\]"),
    ],
)
def test_faults_are_named_before_any_weight_is_read(
    llama, tmp_path, monkeypatch, config, damage, message
):
    folder, _ = q.convert(llama, tmp_path, config, lambda _: q.block_fp8)
    damage(tensors := q.read_tensors(folder))
    q.rewrite(folder, folder, tensors)
    monkeypatch.setattr("core.loading.shards.ShardedCheckpoint.read_into", pytest.fail)
    with pytest.raises(StartupError, match=message):
        tiny(folder, platform="reference")


@pytest.mark.parametrize("layout", ["deepseek-block", "fp8-static"])
def test_a_fnuz_platform_gets_the_same_weights(llama, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(ReferencePlatform, "quantization", Capabilities("e4m3fnuz"))
    quantized, dequantized = q.convert(llama, tmp_path, *LAYOUTS[layout])
    llm = tiny(quantized, platform="reference", dtype="float32")
    _, weight, *_ = llm._engine.model_runner.graph_runner.model.model.layers[
        0
    ].self_attn.qkv_proj.pieces[0]
    assert weight.packing.element == "e4m3fnuz"
    assert errors(llm, reference_model(dequantized), PROMPT).max() < 2e-4


@pytest.mark.parametrize("scale", ["float32", "e8m0"])
def test_converting_to_fnuz_keeps_every_value(scale):
    values = torch.randn(4, 64, generator=torch.manual_seed(0)) * torch.logspace(-9, 9, 4)[:, None]
    weight = quantize(values, Packing("e4m3fn", scale, (1, 32)))
    before, after = (w.dequantize(slice(None), torch.float32) for w in (weight, to_fnuz(weight)))
    assert after.equal(before)


@pytest.mark.parametrize(
    ("config", "encoder", "round_input"),
    [
        (
            STATIC,
            static,
            lambda x: (x / 0.05).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.05,
        ),
        ({"quant_method": "fbgemm_fp8"}, per_channel, lambda x: per_channel(x)[1]),
        (q.BLOCK_FP8, q.block_fp8, lambda x: q.fp8((1, 128))(x)[1]),
        (
            *(LAYOUTS["deepseek-ue8m0"][0], q.block_fp8),
            lambda x: q.fp8((1, 128), dtype=torch.half)(x)[1],
        ),
    ],
)
def test_a_platform_that_quantises_activations(
    llama, tmp_path, monkeypatch, config, encoder, round_input
):
    monkeypatch.setattr(ReferencePlatform, "quantization", Capabilities(activations={"e4m3fn"}))
    quantized, dequantized = q.convert(llama, tmp_path, config, lambda _: encoder)
    ours = tiny(
        quantized, platform="reference", dtype="float32"
    )._engine.model_runner.graph_runner.model
    layer, plain = (m.model.layers[0].mlp.down_proj for m in (ours, reference_model(dequantized)))
    x = torch.randn(5, 288, generator=torch.manual_seed(0)) * 9
    torch.testing.assert_close(layer(x), plain(round_input(x)), atol=1e-3, rtol=0)
    assert (layer(x) - plain(x)).abs().max() > 0.1
