"""An offloaded page is served only to the computation that made it.

Each test first shows a hit, and then that one change turns it into a miss.
"""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from core.errors import StartupError
from core.loading.model import PlannedModel
from core.loading.peft import read_adapter
from core.settings import EngineSettings
from tests.core.test_offload import GREEDY, HOST, PROMPT, SMALL
from tests.images.checkpoints import checkpoint
from tests.images.pictures import noise
from tests.lora.adapters import ATTENTION, rewrite, save_adapter
from tests.rollouts.support import trained
from tests.support import checkpoints
from tests.support.checkpoints import random_tokens
from tests.support.oracle import reference_model, tiny

FULL = pytest.mark.full
HIT = 144


def cached(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, GREEDY, **options)[0].num_cached_tokens


@pytest.fixture
def restart(tmp_path):
    """Starts an engine on the test's disk tier, and returns how much of a prompt it finds there."""

    def run(model, prompt=PROMPT, lora_request=None, **settings):
        with tiny(model, kv_offloading_dir=tmp_path / "kv", **SMALL | settings) as llm:
            return cached(llm, prompt, lora_request=lora_request)

    return run


def nudge(folder):
    """Change one weight by its last bit, and keep the file's size and time."""
    before = (shard := next(folder.glob("*.safetensors"))).stat()
    tensors = {name: each.clone() for name, each in load_file(shard).items()}
    changed = next(each for name, each in tensors.items() if "k_proj" in name)
    changed[3, 5] = torch.nextafter(changed[3, 5], torch.tensor(9, dtype=changed.dtype))
    save_file(tensors, shard, {"format": "pt"})
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"kv_cache_dtype": "bfloat16"}),  # whose pages are as long as fp16's
        ({}, {"hf_overrides": {"rms_norm_eps": 0.01}}),
        pytest.param({}, {"quantization": "fp8"}, marks=FULL),
        pytest.param({"quantization": "fp6"}, {"quant_exp_bits": 2}, marks=FULL),
        pytest.param({}, {"load_format": "dummy"}, marks=FULL),
        pytest.param({}, {"platform": "reference"}, marks=FULL),
        pytest.param({}, {"kernel": {"linear": "reference"}}, marks=FULL),
        pytest.param({}, {"block_size": 32}, marks=FULL),
    ],
    ids=str,
)
def test_settings(tiny_llama, restart, base, change):
    found = [restart(tiny_llama, **each) for each in (base, base | change, base)]
    assert found == [0, 0, HIT]


def test_one_bit_of_the_weights(tiny_llama, restart, tmp_path, monkeypatch):
    monkeypatch.setattr("core.engine.fingerprints._SETTLED_NS", 0)  # so that hashes are recalled
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    assert [restart(folder), restart(folder)] == [0, HIT]
    nudge(folder)
    assert restart(folder) == 0


def test_weights_that_are_replaced_after_they_were_hashed(
    tiny_llama, restart, tmp_path, monkeypatch
):
    def load(*arguments, original=PlannedModel.load):
        trained(tiny_llama).save_pretrained(tmp_path / "next")
        shutil.copy(tmp_path / "next/model.safetensors", tmp_path / "model")
        return original(*arguments)

    monkeypatch.setattr(PlannedModel, "load", load)
    with pytest.raises(StartupError, match="has changed since"):
        restart(shutil.copytree(tiny_llama, tmp_path / "model"))


def test_a_plugin_whose_code_changes_and_whose_version_does_not(
    tiny_llama, restart, install_plugin
):
    source = """
from core.plugins import Command, hookimpl

@hookimpl
def core_commands():
    yield Command("acme", "acme:core_commands", help="Nothing")
"""
    site = install_plugin("acme", source)
    assert [restart(tiny_llama), restart(tiny_llama)] == [0, HIT]
    (site / "acme.py").write_text(source + "SCALE = 2\n")
    assert restart(tiny_llama) == 0


def test_weights_updated_in_place(tiny_llama, restart, tmp_path):
    """Both tiers hold the old weights' pages, and the disk then gets the new ones' too."""
    trained(tiny_llama).save_pretrained(new := tmp_path / "new")
    wanted = {each: tiny(each).generate(PROMPT, GREEDY)[0].outputs for each in (tiny_llama, new)}
    longer = PROMPT + random_tokens(60, seed=9)

    def after_eviction():
        for seed in (1, 2):
            llm.generate(random_tokens(270, seed), GREEDY)
        (output,) = llm.generate(PROMPT, GREEDY)
        return output.num_cached_tokens, output.outputs

    with tiny(tiny_llama, kv_offloading_dir=tmp_path / "kv", **SMALL, **HOST) as llm:
        assert [after_eviction() for _ in "ab"] == [(n, wanted[tiny_llama]) for n in (0, HIT)]
        llm.update_weights(new)
        assert [after_eviction() for _ in "ab"] == [(n, wanted[new]) for n in (0, HIT)]
        llm.generate(longer, GREEDY)
        llm.reset_prefix_cache()
        assert after_eviction() == (0, wanted[new])
    assert restart(tiny_llama, longer) == HIT  # and not the further pages of the new weights


@pytest.mark.parametrize(
    "change", ["weights", *(pytest.param(each, marks=FULL) for each in ("format", "absence"))]
)
def test_drafters(tiny_llama, restart, tmp_path, change):
    folder = checkpoints.write(tmp_path / "drafter", "llama", num_hidden_layers=1)
    drafts = {"model": str(folder), "num_speculative_tokens": 2}
    drafts |= {"quantization": "fp6"} if change == "format" else {}
    assert [restart(tiny_llama, speculative_config=drafts) for _ in "ab"] == [0, HIT]
    if change == "weights":
        nudge(folder)
    changed = {"weights": drafts, "format": drafts | {"quantization": "fp5"}, "absence": None}
    assert restart(tiny_llama, speculative_config=changed[change]) == 0


def test_adapters(tiny_llama, restart, tmp_path):
    def write(seed):
        model = reference_model(tiny_llama)
        return save_adapter(model, tmp_path / "adapter", seed, target_modules=ATTENTION)

    assert restart(tiny_llama, lora_request=write(0), enable_lora=True) == 0
    renamed = rewrite(tmp_path / "adapter", tmp_path / "renamed")
    rescaled = rewrite(tmp_path / "adapter", tmp_path / "rescaled", lora_alpha=17)
    digest = read_adapter(renamed.lora_path, EngineSettings()).digest
    with tiny(tiny_llama, kv_offloading_dir=tmp_path / "kv", enable_lora=True, **SMALL) as llm:
        found = [cached(llm, lora_request=each) for each in (renamed, rescaled, write(1), None)]
        assert found == [HIT, 0, 0, 0]
        assert cached(llm, {"prompt_token_ids": PROMPT, "cache_salt": digest}) == 0
    assert restart(tiny_llama, lora_request=renamed, enable_lora=True, lora_dtype="bfloat16") == 0


def test_images(restart, tmp_path):
    model = checkpoint("idefics3")
    folder = shutil.copytree(model.folder, tmp_path / "model")

    def found(seed):
        text = f"{model.family.written}What is in this picture? Answer at length."
        prompt = {"prompt": text, "multi_modal_data": {"image": [noise(seed=seed)]}}
        return bool(restart(folder, prompt, skip_tokenizer_init=False))

    assert [found(0), found(0), found(1)] == [False, True, False]
    options = model.family.options | {"image_mean": [0.5, 0.5, 0.5]}
    (folder / "preprocessor_config.json").write_text(json.dumps(options))
    assert not found(0)
