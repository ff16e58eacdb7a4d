"""Rebuilds config.json and generation_config.json from a GGUF file's metadata."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gguf import GGMLQuantizationType

from core.errors import StartupError, printable
from core_quant_int.gguf.families import CONFIGS
from core_quant_int.gguf.file import GgufFile, damaged
from core_quant_int.gguf.hyperparameters import Config
from core_quant_int.gguf.tokenizer import stop_ids

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNSUPPORTED = ("attention.temperature_scale", "attention.max_alibi_bias", "rope.scaling.alpha")
"""Settings that change a known architecture's mathematics in a way that its class lacks."""


def write_config(paths: Sequence[Path], folder: Path) -> None:
    file = GgufFile(paths)
    sampling = {
        name: value
        for key, name in _SAMPLING.items()
        if (value := file.get(f"general.sampling.{key}", None)) is not None
    }
    (folder / "config.json").write_text(json.dumps(model_config(file), indent=2))
    generation = sampling | {"eos_token_id": stop_ids(file)}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def model_config(file: GgufFile) -> Config:
    """The model's config.json. Raises StartupError if no native family can serve it."""
    if file.get("general.type", "model") != "model" or not file.setting("attention.causal", True):
        raise StartupError(
            f"{file.path} is an adapter, a projector or an encoder, and not a model that "
            "generates text. Name the model's own file."
        )
    if file.architecture not in CONFIGS:
        raise StartupError(
            f"{file.path} is a {printable(file.architecture)} model, which Core cannot read from "
            f"GGUF; it reads {', '.join(sorted(CONFIGS))}. Use the safetensors checkpoint."
        )
    for key in _UNSUPPORTED:
        if file.setting(key, 0):
            raise StartupError(
                f"{file.path} sets {key}, which Core cannot read from GGUF. Use the safetensors "
                "checkpoint."
            )
    try:
        return _tokens_and_types(file) | CONFIGS[file.architecture](file)
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise damaged(file.path, error) from None


def _tokens_and_types(file: GgufFile) -> Config:
    sizes = Counter[GGMLQuantizationType]()
    for tensor in file.tensors.values():
        sizes[tensor.type] += tensor.rows * tensor.row_bytes
    vocabulary = file.tensor("token_embd.weight").shape[0]
    commonest = sizes.most_common(1)[0][0].name
    # Gemma's activations overflow fp16.
    half = "bfloat16" if file.architecture.startswith("gemma") else "float16"
    return {
        "vocab_size": vocabulary,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id", None),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id", None),
        "pad_token_id": None,
        "dtype": {"F32": "float32", "F16": half}.get(commonest, "bfloat16"),
        "quantization_config": {"quant_method": "gguf", "commonest_type": commonest},
    }
