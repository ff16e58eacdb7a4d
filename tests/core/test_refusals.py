"""A refusal names every obstacle at once, and its advice, once followed, gives a start."""

import json
import shutil

import pytest

from core import LLM
from core.cli import main
from core.errors import StartupError
from tests.support import checkpoints, hub
from tests.support import quantized as q
from tests.support.oracle import tiny
from tests.support.processes import run_core

UNREADABLE = {"quantization_config": {"quant_method": "acme"}}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


def refusal(folder, start=LLM, **settings):
    with pytest.raises(StartupError) as caught:
        start(folder, **settings)
    return str(caught.value)


def only_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("architecture", "decoder", "name"),
    [
        ("KimiK3ForConditionalGeneration", "KimiLinearForCausalLM", "Kimi K3"),
        ("DeepseekV41ForCausalLM", "DeepseekV3ForCausalLM", "DeepSeek V4.1"),
        ("Glm5NextForConditionalGeneration", None, "GLM-5.3-Flash"),
    ],
)
@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_a_model_is_refused_by_name(tmp_path, architecture, decoder, name, implementation):
    text_config = {"architectures": [decoder], "vocab_size": 9} | UNREADABLE
    only_config(tmp_path, architectures=[architecture], text_config=text_config)
    message = refusal(tmp_path, model_impl=implementation)
    for obstacle in (f"does not run {name}", "'acme'", "no tokenizer"):
        assert obstacle in message
    for advice in ("-q", "--tokenizer", "--load-format", "Install", "Upgrade"):
        assert advice not in message


def test_plan_refuses_by_name_too(tmp_path, capsys):
    only_config(tmp_path, architectures=["KimiK3ForConditionalGeneration"])
    assert main(["plan", str(tmp_path)]) == 1
    assert "does not run Kimi K3" in capsys.readouterr().err


def test_obstacles_in_the_files_the_flags_and_the_model_come_together(tmp_path, tiny_llama):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    wrong = {"max_model_len": 1 << 20, "quantization": "fp88", "pipeline_parallel_size": 3} | MTP
    message = refusal(tmp_path, hf_overrides=UNREADABLE, **wrong)
    assert "for 7 reasons" in message
    for advice in ("--skip-tokenizer-init", "--load-format dummy", "fp8?", "ngram", "Lower it"):
        assert advice in message
    ngram = {"method": "ngram", "num_speculative_tokens": 1}
    assert tiny(tmp_path, load_format="dummy", quantization="fp8", speculative_config=ngram)


def test_each_wrong_tensor_is_named_once_for_all_layers(tmp_path, tiny_llama):
    tensors = {k: v for k, v in q.read_tensors(tiny_llama).items() if "o_proj" not in k}
    tensors["model.norm.weight"] = tensors["model.norm.weight"][1:]
    message = refusal(q.rewrite(tiny_llama, tmp_path, tensors), tiny)
    assert message.count("no tensor model.layers.") == 1
    assert "model.norm.weight" in message


def test_no_advice_leads_to_a_fallback_that_would_refuse(tmp_path):
    folder = checkpoints.write(tmp_path / "mamba", "mamba")
    message = refusal(folder, model_impl="native", pipeline_parallel_size=2)
    for obstacle in (
        "fallback cannot run",
        "no installed plugin provides",
        "-pp needs",
        "tokenizer",
    ):
        assert obstacle in message
    for advice in ("drop --model-impl", "Use -tp", "--tokenizer"):
        assert advice not in message


@pytest.mark.parametrize("family", ["llama", pytest.param("mamba", marks=pytest.mark.full)])
def test_the_server_refuses_in_the_same_words_although_it_cannot_import_torch(tmp_path, family):
    folder = checkpoints.write(tmp_path / family, family)
    message = refusal(folder, pipeline_parallel_size=3)  # which only building the model finds
    served = run_core("serve", folder, "--port=0", "-pp=3")
    assert "reasons:\n- " in message
    assert (served.returncode, "Traceback" in served.stderr) == (1, False)
    assert f"core serve: {message}\n" in served.stderr


def test_the_fallback_names_all_that_it_lacks(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = checkpoints.write(tmp_path, "olmo2", rope_parameters=rope)
    layers = {"layer_types": ["linear_attention", "indexed_attention"], "alibi": True}
    message = refusal(folder, tiny, hf_overrides=layers)
    for obstacle in ("indexed_attention", "linear_attention", "ALiBi"):
        assert obstacle in message


def test_a_model_that_only_a_native_class_runs_is_sent_there():
    message = refusal(hub.saved("glm-5"), tiny, model_impl="transformers")
    assert "Drop --model-impl transformers" in message
    assert "plugin" not in message


def test_rope_scaling_is_not_advised_without_a_rope():
    assert "rope" not in refusal(hub.saved("gpt2"), tiny, max_model_len=1 << 20)
