"""Small seeded checkpoints, written by transformers."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.families import FAMILIES

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 301

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
SHAPES = {"dbrx": {}, "gpt2": {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 512}}


def write(folder, model_type, dtype=torch.float32, shard_size="1GB", **changes):
    """Weights are large enough, and biases and gains random enough, that any slip shows."""
    shape = SHAPES.get(model_type, _LLAMA)
    config = AutoConfig.for_model(model_type, **deepcopy(_COMMON | shape | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        gain = name.endswith("weight") and (tensor.dim() == 1 or name.endswith("_norm.weight"))
        tensor.normal_(1 if gain else 0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_family(folder, family):
    model_type, changes = FAMILIES[family]
    return write(folder, model_type, **changes)


def random_tokens(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (count,), generator=generator).tolist()
