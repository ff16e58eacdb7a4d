"""Multimodal checkpoints, whose decoder is served without the towers."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from core.cli import main
from core.errors import StartupError
from core.loading.model import PlannedModel
from core.loading.source import describe_without_download
from core.parallel.layout import Groups
from core.platforms.reference import ReferencePlatform
from core.plugins.configuration import configure
from tests.support.checkpoints import random_tokens
from tests.support.oracle import errors, scored, scoring, tiny
from tests.support.wrappers import TEXT, edit_config, rename_tensors, write_wrapper

PROMPT = random_tokens(45)
EXACT = {"platform": "reference", "dtype": "float32", "max_num_batched_tokens": 32}
TOLERANCE = 2e-4
FP8 = {"quant_method": "fp8"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    return folder, write_wrapper(folder, "llava")


@pytest.fixture
def llava(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "llava")


def describe(folder, config=None, **keywords):
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return describe_without_download(*configure(model=folder, **keywords))


def wrapper(text=(), **outer):
    """The config of a wrapper that neither Core nor transformers has heard of."""
    text = TEXT | {"model_type": "llama"} | dict(text)
    return {"architectures": ["NovelChatModel"], "model_type": "novel", "text_config": text} | outer


def moved(body, head):
    def rename(name):
        name = re.sub(r"^(model\.)?language_model\.(model\.)?(?!lm_head)", body, name)
        return re.sub(r"^(language_model\.)?lm_head", f"{head}lm_head", name)

    return rename


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("model.language_model.", ""),
        ("language_model.model.", "language_model."),
        ("language_model.", ""),
        ("model.text_model.", ""),
        ("thinker.model.", "thinker."),
        ("backbone.", ""),
        ("model.", ""),
    ],
)
def test_the_native_class_finds_its_tensors_and_ignores_the_tower(
    llava, original, caplog, body, head
):
    rename_tensors(llava, moved(body, head))
    assert f"{body}norm.weight" in load_file(llava / "model.safetensors")
    llm = tiny(llava, **EXACT, language_model_only=True)
    assert errors(llm, original[1], PROMPT, decode=3).max() < TOLERANCE
    assert not [record for record in caplog.records if record.name.startswith("core")]


@pytest.mark.parametrize("body", ["model.language_model.", "language_model.model."])
def test_so_does_the_fallback(llava, original, caplog, body):
    rename_tensors(llava, moved(body, "" if body.startswith("model") else "language_model."))
    llm = tiny(llava, **EXACT, model_impl="transformers")
    assert errors(llm, original[1], PROMPT, decode=3).max() < TOLERANCE
    assert "no use for" not in caplog.text


def test_unused_layers_of_the_decoder_are_still_reported(llava, caplog):
    tiny(llava, **EXACT, hf_overrides={"num_hidden_layers": 1})
    assert "no use for 9 of the checkpoint's tensors" in caplog.text


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config", "thinker_config"])
def test_the_decoders_config_is_found_and_completed(tmp_path, key):
    config = wrapper({"eos_token_id": 7}, eos_token_id=[9, 7], torch_dtype="float16")
    text = config.pop("text_config")
    config[key] = {"text_config": text} if key == "thinker_config" else text
    source = describe(tmp_path, config)
    assert (source.architecture, source.fallback) == ("LlamaForCausalLM", False)
    found = [source.config[key] for key in ("eos_token_id", "dtype", "hidden_size", "hidden_act")]
    assert (found, source.max_len) == ([[9, 7], "float16", 96, "silu"], 512)


@pytest.mark.parametrize(
    ("outer", "inner", "override", "tied"),
    [
        (True, None, None, True),
        (None, True, None, True),
        (False, True, None, False),
        (None, None, None, False),
        (True, True, False, False),
        (False, False, True, True),
    ],
)
def test_tying_is_read_from_either_level(tmp_path, outer, inner, override, tied):
    outer, inner, override = (
        {} if value is None else {"tie_word_embeddings": value}
        for value in (outer, inner, override)
    )
    for overrides in (override, {"text_config": override}):
        source = describe(tmp_path, wrapper(inner, **outer), hf_overrides=overrides)
        assert source.config["tie_word_embeddings"] is tied


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "overrides",
    [{"rope_scaling": YARN}, {"rope_parameters": YARN}, {"text_config": {"rope_parameters": YARN}}],
)
def test_an_override_of_the_scaling_keeps_the_rest_of_the_rope(tmp_path, overrides):
    trained = {"rope_theta": 77.0, "partial_rotary_factor": 0.5}
    config = wrapper({"rope_parameters": {"rope_type": "default"} | trained})
    source = describe(tmp_path, config, hf_overrides=overrides)
    assert (source.config["rope_parameters"], source.max_len) == (YARN | trained, 2048)


@pytest.mark.parametrize("change", [YARN, {"full_attention": YARN}])
def test_an_override_of_one_layer_types_rope_keeps_the_others(tmp_path, change):
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 77.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 55.0},
    }
    layers = ["sliding_attention", "full_attention"]
    config = wrapper({"model_type": "gemma3_text", "rope_parameters": rope, "layer_types": layers})
    source = describe(tmp_path, config, hf_overrides={"rope_parameters": change})
    assert source.config["rope_parameters"] == rope | {"full_attention": YARN | {"rope_theta": 77}}
    assert source.max_len == 2048
    with pytest.raises(StartupError, match="each of full_attention, sliding_attention"):
        describe(tmp_path, hf_overrides={"rope_parameters": {"global": YARN}})


def test_a_misspelt_override_of_the_decoder_is_reported(tmp_path, caplog):
    describe(tmp_path, wrapper(), hf_overrides={"text_config": {"num_hiden_layers": 1}})
    assert "adds 'num_hiden_layers', where config.json has 'num_hidden_layers'" in caplog.text


def test_a_wrapper_that_is_stored_flat_is_found_too(tmp_path):
    """As the hub has Qwen2.5-VL."""
    rope = {"rope_theta": 77.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 4, 4]}}
    kind = {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "model_type": "qwen2_5_vl"}
    config = TEXT | rope | kind | {"tie_word_embeddings": True, "vision_config": {"depth": 1}}
    source = describe(tmp_path, config, hf_overrides={"num_hidden_layers": 1})
    found = [
        source.config[key] for key in ("hidden_size", "num_hidden_layers", "tie_word_embeddings")
    ]
    assert (source.wrapped, found) == (True, [96, 1, True])
    assert source.config["rope_parameters"]["rope_theta"] == 77


def test_quantisation_settings_are_found_wherever_they_are(tmp_path):
    for config in (
        wrapper(quantization_config=FP8),
        wrapper({"quantization_config": FP8}, quantization_config=None),
        wrapper({"compression_config": FP8}),
    ):
        source = describe(tmp_path, config)
        assert source.reader
        assert source.config["quantization_config"] == FP8
        assert not describe(tmp_path, hf_overrides={"quantization_config": None}).reader
    separate = {"producer": {"name": "a-tool"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(separate))
    with pytest.raises(StartupError, match="quantised with 'a-tool'"):
        describe(tmp_path, wrapper())


@pytest.mark.parametrize(
    "pattern",
    [
        "model.language_model.layers.1.mlp*",
        "language_model.model.layers.1.mlp",
        r"re:language_model\.layers\.1\.mlp\.",
        "model.layers.[1].mlp",
    ],
)
def test_an_ignore_list_matches_under_any_of_the_wrappers_names(tmp_path, pattern):
    config = wrapper(quantization_config=FP8 | {"modules_to_not_convert": [pattern]})
    source, (settings, registry) = describe(tmp_path, config), configure()
    parts = PlannedModel.build(
        source, ReferencePlatform(settings), registry, Groups()
    ).context.parts
    plain = {p.module for p, packing in parts.items() if p.role == "linear" and not packing.scale}
    assert plain == {f"model.layers.1.mlp.{each}_proj" for each in ("gate", "up", "down")}


def test_a_wrapper_that_does_not_generate_is_refused(llava):
    edit_config(llava, lambda config: config.update(architectures=["LlavaForRetrieval"]))
    with pytest.raises(StartupError, match=r"LlavaForRetrieval.*generates text"):
        tiny(llava, **EXACT)


@pytest.mark.parametrize("impl", ["auto", pytest.param("transformers", marks=pytest.mark.full)])
def test_an_export_keeps_the_wrappers_names_and_config(llava, tmp_path, impl):
    overrides = '--hf-overrides={"max_position_embeddings": 256}'
    assert main(["quantize", str(llava), "-q", "fp8", "-o", f"{tmp_path}/fp8", overrides]) == 0
    before, after = (load_file(each / "model.safetensors") for each in (llava, tmp_path / "fp8"))
    scaled = {name.removesuffix("_scale") for name in after.keys() - before.keys()}
    assert len(scaled) == 14
    assert before.keys() == after.keys() - {f"{name}_scale" for name in scaled}

    restored = {name: after[name].float() * after[f"{name}_scale"] for name in scaled}
    save_file(before | restored, llava / "model.safetensors", metadata={"format": "pt"})
    oracle = AutoModelForImageTextToText.from_pretrained(llava, dtype=torch.float32)
    llm = tiny(tmp_path / "fp8", **EXACT, model_impl=impl)
    assert llm.max_model_len == 256
    assert errors(llm, oracle, PROMPT).max() < TOLERANCE


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen3_vl_moe",
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in ("llama4", "idefics3", "mistral3", "gemma3", "qwen2_5_vl", "qwen3_vl")
        ),
    ],
)
@pytest.mark.parametrize("impl", ["auto", "transformers"])
def test_wrappers_as_transformers_saves_them(tmp_path, caplog, model_type, impl):
    oracle = write_wrapper(tmp_path, model_type)
    with tiny(tmp_path, **EXACT, model_impl=impl) as llm:
        error = errors(llm, oracle, PROMPT, decode=6).max()
    print(f"{model_type}: {error:.1e}")
    assert error < TOLERANCE
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("impl", ["auto", pytest.param("transformers", marks=pytest.mark.full)])
def test_stacked_experts_may_be_stored_the_other_way_round(tmp_path, impl):
    oracle, path = write_wrapper(tmp_path, "qwen3_vl_moe"), tmp_path / "model.safetensors"
    tensors = {
        k: (v.mT if ".experts." in k else v).contiguous().clone()
        for k, v in load_file(path).items()
    }
    save_file(tensors, path)
    assert errors(tiny(tmp_path, **EXACT, model_impl=impl), oracle, PROMPT).max() < TOLERANCE


@pytest.mark.full
def test_llama4_with_fp8_experts_stored_one_by_one(tmp_path):
    """As compressed-tensors releases have it, where transformers' own experts are stacked."""
    write_wrapper(plain := tmp_path / "plain", "llama4")
    assert main(["quantize", str(plain), "-q", "fp8", "-o", f"{tmp_path}/fp8"]) == 0
    stored = load_file(tmp_path / "fp8/model.safetensors")
    assert "language_model.model.layers.1.feed_forward.experts.3.up_proj.weight_scale" in stored
    models = tiny(tmp_path / "fp8", **EXACT), tiny(plain, **EXACT, quantization="fp8")
    exported, at_load = (scored(llm.generate(PROMPT, scoring(2))[0]) for llm in models)
    assert exported.equal(at_load)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_wrapper_on_two_ranks(tmp_path, layout):
    oracle = write_wrapper(tmp_path, "gemma3")
    with tiny(tmp_path, **EXACT, **{layout: 2}) as llm:
        assert errors(llm, oracle, PROMPT, decode=3).max() < TOLERANCE
