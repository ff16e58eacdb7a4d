"""Folders that transformers loads, beyond one model.safetensors and a tokenizer.json."""

import io
import json
import shutil

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from core.errors import StartupError
from core.frontend.assets import Assets
from core.plugins.configuration import configure
from tests.support import checkpoints
from tests.support.oracle import PROSE, errors, reference_model, tiny

PROMPT = checkpoints.random_tokens(40)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def take_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def pickled(folder, **options):
    torch.save(take_tensors(folder), folder / "pytorch_model.bin", **options)


def pickled_shards(folder):
    tensors = take_tensors(folder)
    shards = {name: f"part{index % 3}.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save(
            {name: t for name, t in tensors.items() if shards[name] == shard}, folder / shard
        )
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))


def stale_index(folder):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "pytorch_model.bin").write_text("older still")


def named_by_the_config(folder):
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    (folder / "model.safetensors").write_text("not these")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "own.safetensors"
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "change",
    [
        pickled,
        lambda folder: pickled(folder, _use_new_zipfile_serialization=False),
        pickled_shards,
        stale_index,
        named_by_the_config,
    ],
)
def test_weights_that_transformers_finds(folder, tiny_llama, change):
    change(folder)
    assert errors(tiny(folder, dtype="float32"), reference_model(tiny_llama), PROMPT).max() < 2e-4


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code_and_a_cut_one_is_named(folder):
    tensors, file = take_tensors(folder), folder / "pytorch_model.bin"
    torch.save(tensors | {"extra": Touch(folder / "ran")}, file)
    with pytest.raises(StartupError, match="objects other than tensors"):
        tiny(folder)
    assert not (folder / "ran").exists()
    torch.save(tensors, file)
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is (truncated|damaged)"):
        tiny(folder)


def test_only_tokenizer_model(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text = "A name is bound in a block"
    ids = Assets.load(*configure(model=folder)).tokenizer.encode(text)
    assert ids == AutoTokenizer.from_pretrained(folder).encode(text)
    assert (
        ids[-5:]
        == sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)[-5:]
    )


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        ({"model_max_length": 4096}, 4096),
        ({"model_max_length": 10**30}, 512),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, 2048),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 1024),
    ],
)
def test_the_context_is_as_long_as_vllm_reads_it(tiny_llama, overrides, length):
    settings = configure(model=tiny_llama, hf_overrides=overrides, skip_tokenizer_init=True)
    assert Assets.load(*settings).source.max_len == length


def test_dynamic_rope_is_transformers_own_at_the_full_length(tmp_path):
    """vLLM fixes the base at the value that transformers reaches with the longest sequence."""
    rope = {"rope_type": "dynamic", "factor": 4.0}
    folder = checkpoints.write(tmp_path, "llama", max_position_embeddings=16, rope_scaling=rope)
    model = reference_model(folder)
    model(torch.tensor([checkpoints.random_tokens(64)]))  # it keeps this base for the next prompt
    assert errors(tiny(folder, dtype="float32"), model, PROMPT).max() < 2e-4


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_not_passed_over(folder, with_base):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base"}')
    (folder / "adapter_model.safetensors").touch()
    for file in () if with_base else ("config.json", "model.safetensors"):
        (folder / file).unlink()
    with pytest.raises(StartupError, match=r"holds a PEFT adapter.*'some/base'.*--lora-modules"):
        tiny(folder)
