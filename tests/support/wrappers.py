"""Small seeded multimodal checkpoints, written by transformers with their vision towers."""

import json
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.checkpoints import VOCABULARY

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "image_size": 28, "patch_size": 14}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 4, 4]}
LLAMA4 = {
    "num_hidden_layers": 4,
    "no_rope_layers": [1, 0, 1, 1],
    "intermediate_size_mlp": 160,
    "interleave_moe_layer_step": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "attention_chunk_size": 24,
    "floor_scale": 5,
    "attn_scale": 0.3,
}
WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

WRAPPERS = {  # the decoder's config, and the tower's
    "llava": ({"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}),
    "idefics3": ({"model_type": "llama"}, VISION),
    "mistral3": ({"model_type": "ministral3"}, VISION | {"model_type": "pixtral"}),
    "gemma3": (WINDOWS, VISION),
    "llama4": (LLAMA4, VISION | {"vision_output_dim": 16, "projector_input_dim": 16}),
    "qwen2_5_vl": ({"rope_parameters": MROPE}, QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": MROPE}, QWEN_VISION),
    "qwen3_vl_moe": (MOE | {"rope_parameters": MROPE}, QWEN_VISION),
}


def write_wrapper(folder, model_type, **text_changes):
    """Save the checkpoint, and return transformers' model of it."""
    text, vision = deepcopy(WRAPPERS[model_type])
    text = TEXT | text | text_changes
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
        for name, tensor in model.state_dict().items():
            tensor.normal_(float(tensor.dim() == 1 and name.endswith("weight")), 0.15)
    model.save_pretrained(folder)
    return model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def rename_tensors(folder, rename):
    path = folder / "model.safetensors"
    save_file({rename(name): each.clone() for name, each in load_file(path).items()}, path)
