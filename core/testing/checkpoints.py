"""Small seeded checkpoints, written by transformers."""

from collections.abc import Mapping
from copy import deepcopy
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 301

_STD = 0.15
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_SHAPES = {"dbrx": {}, "gpt2": {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 512}}


def write_checkpoint(
    folder: str | Path,
    model_type: str,
    dtype: torch.dtype = torch.float32,
    shard_size: str = "1GB",
    *,
    distributions: Mapping[str, tuple[float, float]] = {},
    **config: Any,
) -> Path:
    """Save a seeded model of two narrow layers, with no tokenizer, and return its folder.

    `model_type` is as in config.json, and `config` replaces keys of it. Weights are large enough,
    and biases and gains random enough, that any mistake in a model shows. `distributions` gives
    another mean and standard deviation to the tensors whose names match each glob. For a tensor of
    integers the two are a range, from which each row takes distinct values.
    """
    model = seeded_model(model_type, config, distributions)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def seeded_model(
    model_type: str,
    config: Mapping[str, Any],
    distributions: Mapping[str, tuple[float, float]],
    matrix_std: float = _STD,
    kind: Any = AutoModelForCausalLM,
) -> Any:
    """The transformers model that `write_checkpoint` saves, in fp32."""
    values = deepcopy({**_TOKENS, **_SHAPES.get(model_type, _LLAMA), **config})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = kind.from_config(AutoConfig.for_model(model_type, **values), dtype=torch.float32)
        for name, tensor in model.state_dict().items():
            gain = name.endswith("weight") and (tensor.dim() == 1 or name.endswith("_norm.weight"))
            usual = (1, _STD) if gain else (0, matrix_std if tensor.dim() > 1 else _STD)
            given = (each for glob, each in distributions.items() if fnmatchcase(name, glob))
            if tensor.is_floating_point():
                tensor.normal_(*next(given, usual))
            elif span := next(given, None):
                low, high = map(int, span)
                order = torch.rand(*tensor.shape[:-1], high - low).argsort()
                tensor.copy_(order[..., : tensor.shape[-1]] + low)
    return model


def random_tokens(count: int, seed: int = 0, vocabulary: int = VOCABULARY) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocabulary, (count,), generator=generator).tolist()
