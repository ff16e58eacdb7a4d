"""Where integer checkpoints keep their settings, what is refused, and Kimi K2.5's experts."""

import json

import pytest
import torch

from core.errors import StartupError
from core.inspection import inspect_model
from core.platforms.reference import ReferencePlatform
from core.plugins.configuration import configure
from core.testing import check_format
from core.weights import Capabilities
from tests.configs import SHAPES
from tests.plugins.test_glm_kimi_minimax import hub_tensors, write_published
from tests.support import checkpoints, published
from tests.support import quantized as q
from tests.support.oracle import reference_model, scored, scoring, tiny
from tests.support.published import LAYOUTS
from tests.support.wrappers import edit_config

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    shape = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
    return checkpoints.write(tmp_path_factory.mktemp("llama"), "llama", **shape)


def packings(folder, **settings):
    parts = inspect_model(*configure(model=folder, **settings)).parts
    return {part.module: packing for part, packing in parts.items()}


@pytest.mark.parametrize(
    ("layout", "file", "settings"),
    [
        ("gptq-desc-act", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_that_are_only_in_a_file_of_their_own(llama, tmp_path, layout, file, settings):
    folder, dequantized = q.convert(llama, tmp_path, *LAYOUTS[layout])
    edit_config(folder, lambda config: config.pop("quantization_config"))
    (folder / file).write_text(json.dumps(settings))
    check_format(folder, original=dequantized)


def test_the_separate_file_completes_config_json(llama, tmp_path):
    folder, dequantized = q.convert(llama, tmp_path, *LAYOUTS["gptq-v2"])
    edit_config(folder, lambda config: config["quantization_config"].pop("checkpoint_format"))
    (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    check_format(folder, original=dequantized)


def test_the_tensors_overrule_sym_and_desc_act(llama, tmp_path):
    config, encoder = LAYOUTS["gptq-desc-act"]
    stated = config | {"sym": True, "desc_act": False}
    folder, dequantized = q.convert(llama, tmp_path, stated, encoder)
    check_format(folder, original=dequantized)


def test_vllms_names_for_a_format_are_accepted_only_for_it(llama, tmp_path):
    folder, _ = q.convert(llama, tmp_path, *LAYOUTS["awq"])
    for name in ("awq", "awq_marlin"):
        assert packings(folder, quantization=name) == packings(folder)
    with pytest.raises(StartupError, match="-q gptq_marlin is not what"):
        packings(folder, quantization="gptq_marlin")


@pytest.mark.parametrize(
    ("layout", "disabled", "missing"),
    [
        ("w4a16", "quant_fp", None),
        ("nvfp4", "quant_int", None),
        ("w4a16", "quant_int", "core-llm-quant-int"),
        ("w8a8", "quant_int", "core-llm-quant-int"),
        ("awq", "quant_int", "core-llm-quant-int"),
        ("fp8-and-w4a16", "quant_fp", "core-llm-quant-fp"),
    ],
)
def test_each_wheel_alone_reads_its_own_and_names_the_other(
    llama, tmp_path, layout, disabled, missing
):
    folder, _ = q.convert(llama, tmp_path, *LAYOUTS[layout])
    if not missing:
        assert packings(folder, disable_plugin=disabled) == packings(folder)
    for load_format in ("auto", "dummy") if missing else ():
        with pytest.raises(StartupError, match=f"Install the {missing} wheel"):
            tiny(folder, disable_plugin=disabled, load_format=load_format)


def without(suffix):
    return lambda tensors: tensors.pop(f"{DOWN}.{suffix}")


def changing(suffix, change):
    name = f"{DOWN}.{suffix}"
    return lambda tensors: tensors.update({name: change(tensors[name])})


def weights(**changes):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4} | changes}
    return {"config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("layout", "changes", "damage", "message"),
    [
        ("awq", {"version": "gemv"}, dict, "AWQ in the gemv layout"),
        ("awq", {"bits": 8}, dict, "8-bit AWQ"),
        ("awq", {"group_size": 64}, dict, r"q_proj.scales.*\[4, 128\].*\[2, 128\]"),
        ("awq", {"group_size": "many"}, dict, "groups of 'many'"),
        ("awq", {"modules_to_not_convert": 3}, dict, "not as awq writes it"),
        ("awq", {}, without("qzeros"), f"no tensor {DOWN}.qzeros"),
        ("awq", {}, changing("scales", torch.Tensor.short), "should be a 16- or 32-bit float"),
        ("gptq", {"checkpoint_format": "marlin"}, dict, "GPTQ in the marlin layout"),
        ("gptq", {"bits": 5}, dict, "GPTQ of 5 bits"),
        ("gptq", {"bits": 8}, dict, r"q_proj.qweight.*\[16, 128\].*\[32, 128\]"),
        ("gptq", {"dynamic": {"-:(": {}}}, dict, r"'re:\('"),
        ("gptq", {}, changing("qweight", torch.Tensor.short), "reads only int32"),
        ("gptq-desc-act", {}, without("g_idx"), f"no tensor {DOWN}.g_idx"),
        ("gptq-desc-act", {}, changing("g_idx", lambda g: g + 1), "64 inputs in each group"),
        ("w4a16", {"format": "marlin-24"}, dict, "sparse weights"),
        ("w4a16", weights(strategy="block"), dict, "int4 weights by block"),
        ("w4a16", {}, without("weight_scale"), f"no tensor {DOWN}.weight_scale"),
        ("w4a16-asymmetric", {}, without("weight_zero_point"), "no tensor .*weight_zero_point"),
    ],
)
def test_faults_are_named_before_weights_load(llama, tmp_path, layout, changes, damage, message):
    config, encoder = LAYOUTS[layout]
    folder, _ = q.convert(llama, tmp_path, config | changes, encoder)
    damage(tensors := q.read_tensors(folder))
    with pytest.raises(StartupError, match=message):
        packings(q.rewrite(folder, folder, tensors))


@pytest.mark.parametrize("dynamic", [True, False])
def test_w8a8_rounds_its_inputs_where_the_platform_can(llama, tmp_path, monkeypatch, dynamic):
    monkeypatch.setattr(ReferencePlatform, "quantization", Capabilities(activations={"int8"}))
    scheme = published.scheme("W8A8")
    if not dynamic:
        scheme.input_activations.dynamic, scheme.input_activations.strategy = False, "tensor"
    config, encode = (
        published.compressed_config(scheme),
        published.compressed(scheme, "int-quantized"),
    )
    quantized, dequantized = q.convert(llama, tmp_path, config, lambda _: encode)
    llm = tiny(quantized, platform="reference", dtype="float32")
    models = llm._engine.model_runner.graph_runner.model, reference_model(dequantized)
    layer, plain = (model.get_submodule(DOWN) for model in models)
    x = torch.randn(5, 192, generator=torch.manual_seed(0)) * 3
    scale = x.abs().amax(1, keepdim=True) / 127 if dynamic else 0.05
    rounded = (x / scale).round().clamp(-128, 127) * scale
    torch.testing.assert_close(layer(x), plain(rounded), atol=1e-4, rtol=0)
    assert (layer(x) - plain(x)).abs().max() > 0.01


def test_kimi_k2_5_with_int4_experts(tmp_path, caplog):
    """Its lists leave out the routers, and its settings are inside the wrapper's text_config."""
    plain, stored = hub_tensors("kimi-k2"), {}
    encode = published.compressed(published.scheme("W4A16", group_size=8))
    for name, tensor in plain.items():
        parts = {"weight": tensor}
        if ".experts." in name:
            parts, plain[name] = encode(tensor)
        stored |= {name.replace(".weight", f".{suffix}"): each for suffix, each in parts.items()}
    stated = json.loads(json.dumps(SHAPES["kimi-k2.5"]["text_config"]["quantization_config"]))
    stated["config_groups"]["experts"]["weights"]["group_size"] = 8  # the experts are narrow
    folder = write_published(tmp_path / "int4", "kimi-k2.5", stored, quantization_config=stated)
    assert all(each.integer == (".experts." in name) for name, each in packings(folder).items())
    prompt = checkpoints.random_tokens(30)
    ours, expected = (
        scored(tiny(each, dtype="float32").generate(prompt, scoring(0))[0])
        for each in (folder, write_published(tmp_path / "rounded", "kimi-k2.5", plain))
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    assert "no use for" not in caplog.text
