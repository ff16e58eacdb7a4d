"""Seeded checkpoints as the hub has them, which is not always as `save_pretrained` writes them."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from tests.configs import SHAPES
from tests.support import quantized
from tests.support.checkpoints import write_family
from tests.support.families import FAMILIES, HYBRIDS
from tests.support.oracle import reference_model

# By model type: what replaces `model.` in the decoder's names, and a tensor of the vision tower.
_NAMES = {
    "gemma3": ("language_model.model.", "vision_tower.vision_model.post_layernorm.weight"),
    "gemma4": ("model.language_model.", "model.embed_vision.embedding_projection.weight"),
    "nemotron_h": ("backbone.", None),
    "qwen3_5": ("model.language_model.", "model.visual.pos_embed.weight"),
    "qwen3_5_moe": ("model.language_model.", "model.visual.pos_embed.weight"),
}
_ONE_TENSOR_FOR_EACH_EXPERT = ("nemotron_h", "qwen3_next")


@cache
def _root():
    return TemporaryDirectory(prefix="core-families-")


@cache
def saved(family):
    """The family's checkpoint from `save_pretrained`. Tests share it, and must not change it."""
    return write_family(Path(_root().name, family), family)


@cache
def oracle(family):
    """That checkpoint in transformers. Tests share it, and must not change it."""
    return reference_model(saved(family))


def weights(family):
    """A copy of its tensors, as transformers holds them in memory: experts are stacked."""
    return {name: tensor.clone() for name, tensor in oracle(family).state_dict().items()}


def unstacked(tensors):
    """With a tensor for each projection of each expert."""
    result = {}
    for name, tensor in tensors.items():
        experts, _, projection = name.rpartition(".")
        if not experts.endswith(".experts"):
            result[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                result[f"{experts}.{expert}.{part}.weight"] = rows.clone()
    return result


def with_mxfp4_experts(tensors):
    """gpt-oss's tensors with the experts packed as OpenAI publishes them."""
    result = {}
    for name, tensor in tensors.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            result[name] = tensor
            continue
        packed = [quantized.mxfp4()(matrix.T.contiguous())[0] for matrix in tensor]
        result[f"{name}_blocks"] = torch.stack([p["weight"] for p in packed]).unflatten(2, (-1, 16))
        result[f"{name}_scales"] = torch.stack([p["weight_scale"] for p in packed])
    return result


def write_as_on_the_hub(folder, family, tensors=None, **changes):
    """Writes the real model's config.json, narrowed, and `tensors` under the real model's names.

    `tensors` default to `weights(family)`, and `changes` replace keys of the decoder's config.
    """
    real, tensors = SHAPES[HYBRIDS[family]], tensors or weights(family)
    sizes = {key: value for key, value in FAMILIES[family][1].items() if key != "distributions"}
    sizes |= {"dtype": "float32"} | changes
    config = real | sizes
    if "text_config" in real:
        config = real | {"text_config": real["text_config"] | sizes, "dtype": "float32"}
    if not any(name.endswith("_blocks") for name in tensors) and "quantization_config" in real:
        del config["quantization_config"]

    if real["model_type"] in _ONE_TENSOR_FOR_EACH_EXPERT:
        tensors = unstacked(tensors)
    prefix, tower = _NAMES.get(real["model_type"], ("model.", None))
    stored = {
        name.replace("model.", prefix, name.startswith("model.")): tensor.contiguous()
        for name, tensor in tensors.items()
        if name != "lm_head.weight" or not real.get("tie_word_embeddings")
    }
    folder.mkdir(exist_ok=True)
    save_file(stored | ({tower: torch.ones(8)} if tower else {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
