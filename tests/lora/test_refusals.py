"""An adapter that cannot be served exactly is refused, with the reason, and harms nothing."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import LoRARequest
from core.errors import InvalidRequestError, StartupError
from core.settings import EngineSettings
from tests.lora.adapters import Adapter, assert_matches_peft, rewrite, write_adapter
from tests.support.fake_hub import fake_hub
from tests.support.oracle import tiny

LAYERS = "base_model.model.model.layers"
A, B = (f"{LAYERS}.0.self_attn.q_proj.lora_{side}.weight" for side in "AB")


def copied_to(module):
    return lambda t: t | {n.replace("0.self_attn.q_proj", module): t[n].clone() for n in (A, B)}


def assert_refused(llm, request, message):
    held = llm._engine.model_runner.adapters
    before = set(held.loaded)
    with pytest.raises(InvalidRequestError, match=f"(?s)Cannot load the adapter .*{message}"):
        llm.generate([1, 2, 3], lora_request=request)
    assert set(held.loaded) <= before
    assert not held.arriving


BAD_TENSORS = {
    r"match no layer.*layers\.9\.self_attn\.q_proj\.lora_A": copied_to("9.self_attn.q_proj"),
    r"match no layer.*0\.self_attn\.x_proj\.lora_B": copied_to("0.self_attn.x_proj"),
    r"q_proj\.lora_A\.weight has no lora_B": lambda t: {n: t[n] for n in t if n != B},
    r"q_proj\.lora_A\.weight has the shape \[16, 5\]": lambda t: t | {A: t[A][:, :5]},
    r"q_proj\.lora_B\.weight holds NaN": lambda t: t | {B: t[B] * torch.nan},
    r"q_proj\.lora_B\.weight is I8": lambda t: t | {B: t[B].to(torch.int8)},
    r"q_proj\.bias is neither a LoRA factor": lambda t: (
        t | {f"{LAYERS}.0.q_proj.bias": t[B][0] + 0}
    ),
    "no lora_A or lora_B": lambda t: {"weight": t[A]},
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_a_bad_tensor_is_named(llm, adapters, tmp_path, message):
    assert_refused(llm, rewrite(adapters[0].folder, tmp_path, BAD_TENSORS[message]), message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "DoRA.*merge_and_unload"),
        ({"peft_type": "IA3"}, "'IA3', and only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model's weights"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"r": 32}, "Start with --max-lora-rank 32"),
        ({"r": 8}, r"the shape \[16, \d+\], where"),
        ({"r": 0}, "the rank 0"),
        ({"r": "many"}, r"not valid.*\$\.r"),
        ({"rank_pattern": {"(": 4}}, r"pattern '\(' is not valid"),
        ({"rank_pattern": {r"(.|.)*\d": 4}}, "pattern .* takes too long"),
        ({"alpha_pattern": {"a{99999999999}": 4}}, "pattern .* repeats too often"),
    ],
)
def test_a_bad_config(llm, adapters, tmp_path, config, message):
    assert_refused(llm, rewrite(adapters[0].folder, tmp_path, **config), message)


def test_bad_files_and_names(llm, adapters, tiny_llama, tmp_path):
    folder = shutil.copytree(adapters[0].folder, tmp_path / "a")
    request, weights = LoRARequest("a", 1, folder), folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(llm, request, "files cannot be read")
    weights.rename(folder / "adapter_model.bin")
    assert_refused(llm, request, "only adapter_model.bin")
    for path in (tmp_path / "absent", "~nobody-here/a", "/\0", "/" + "x" * 5000):
        assert_refused(llm, LoRARequest("a", 1, path), "no folder|cannot be read")
    assert_refused(llm, LoRARequest("a", 1, tiny_llama), "no adapter_config.json")
    assert_refused(llm, LoRARequest("a"), "no lora_path")
    for name in ("", "a,b", "a\nb", "x" * 257):
        assert_refused(llm, LoRARequest(name, 1, adapters[0].folder), "A name has")
    with pytest.raises(InvalidRequestError, match="lora_request"):
        llm.generate([[1], [2]], lora_request=[None])
    assert_matches_peft(llm, adapters)


def test_a_trained_copy_of_the_head_is_refused(llm, tiny_llama, tmp_path):
    """PEFT saves it whole. One that equals the base model's changes nothing, and is allowed."""
    saved = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    untrained = write_adapter(tiny_llama, tmp_path / "a", **saved)
    head = "base_model.model.lm_head.weight"
    assert head in load_file(untrained.folder / "adapter_model.safetensors")
    llm.generate([1, 2], lora_request=untrained.request)
    trained = rewrite(untrained.folder, tmp_path / "b", lambda t: t | {head: t[head] * 1.05})
    assert_refused(llm, trained, r"lm_head\.weight is neither")


def test_a_copy_of_the_embedding_once_the_base_files_are_replaced(tiny_llama, adapters, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "base")
    with tiny(folder, dtype="float32", enable_lora=True) as llm:
        (folder / "model.safetensors").unlink()
        save_file({"other": torch.ones(1)}, folder / "model.safetensors")
        assert_refused(llm, adapters[3].request, "files have changed or gone")
        assert_matches_peft(llm, [adapters[0], adapters[-1]])


def test_files_as_other_tools_write_them(llm, adapters, tmp_path):
    def renamed(tensors):
        return {n.replace(".weight", ".default.weight"): t.double() for n, t in tensors.items()}

    request = rewrite(adapters[0].folder, tmp_path, renamed)
    config = json.dumps({"r": 16, "lora_alpha": 16.0, "rank_pattern": None}, indent=1)
    (tmp_path / "adapter_config.json").write_text(config, "utf-8-sig", newline="\r\n")
    assert_matches_peft(llm, [Adapter(request, adapters[0].oracle), adapters[-1]])


def test_an_adapter_on_the_hub(llm, adapters, tmp_path):
    with fake_hub(tmp_path) as hub:
        hub.push("some/adapter", adapters[1].folder)
        request = LoRARequest("from the hub", 1, "some/adapter")
        assert_matches_peft(llm, [Adapter(request, adapters[1].oracle), adapters[-1]])
        assert_refused(llm, LoRARequest("other", 1, "some/other"), "some/other")


def test_what_the_settings_leave_no_room_for(tiny_llama, adapters, tmp_path):
    with tiny(tiny_llama) as plain, pytest.raises(InvalidRequestError, match="--enable-lora"):
        plain.generate([1], lora_request=adapters[0].request)
    narrow = {"enable_lora": True, "lora_target_modules": ["q_proj", "v_proj"]}
    with tiny(tiny_llama, **narrow) as llm:
        llm.generate([1], lora_request=adapters[1].request)
        assert_refused(llm, adapters[0].request, "down_proj.*--lora-target-modules")
        large = rewrite(adapters[1].folder, tmp_path, lambda t: t | {B: t[B] * 1e7})
        assert_refused(llm, large, "range of float16.*--lora-dtype float32")
    with pytest.raises(StartupError, match=r"adapter 'a'.*match no layer"):
        tiny(tiny_llama, **narrow, lora_modules=[f"a={adapters[0].folder}"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_modules": ["path"]}, "NAME=PATH"),
        ({"lora_modules": ['{"name": "a"}']}, "NAME=PATH"),
        ({"lora_modules": ["a=b", "a=c"]}, "two adapters named 'a'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((StartupError, ValueError), match=message):
        EngineSettings(enable_lora=True, **settings)
