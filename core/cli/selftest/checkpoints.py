"""The seeded checkpoints, each written once for all workers, and transformers' view of them."""

import fcntl
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
)
from transformers import __version__ as transformers_version

from core.cli.selftest.messages import Case, Outcome
from core.cli.selftest.session import Session
from core.inspection import inspect_model
from core.plugins.configuration import configure
from core.testing import ModelCase
from core.testing.checkpoints import seeded_model
from core.weights import Window

_WEIGHTS = "model.safetensors"
_MATRIX_STD = 1 / 16  # keeps activations near 1 at a width of 256
_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def unavailable(session: Session, case: Case) -> Outcome | None:
    """A skip, if the installed transformers is older than the case's model."""
    if (model_type := session.models[case.model].model_type) in CONFIG_MAPPING:
        return None
    return Outcome(
        f"transformers {transformers_version} has no {model_type} to compare with", "skip"
    )


def served(session: Session, case: Case) -> Path:
    """The folder that Core serves. That of a timing model has only a config."""
    return _written(session, case) / "served"


def dequantized(session: Session, case: Case) -> Path:
    """The folder that transformers loads, with the values that the served weights stand for."""
    return _written(session, case) / ("dequantized" if case.format else "served")


def _written(session: Session, case: Case) -> Path:
    folder = session.scratch / "models" / case.model / (case.format or "unquantized")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            _write(session, case, folder)
            (folder / "done").touch()
    return folder


def _write(session: Session, case: Case, folder: Path) -> None:
    model = session.models[case.model]
    if model.role == "timing":
        config = AutoConfig.for_model(model.model_type, dtype="bfloat16", **model.config)
        config.save_pretrained(folder / "served")
    elif not case.format:
        _write_seeded(model, folder / "served")
    else:
        plain = served(session, Case(case.name, case.stage, case.check, case.model))
        for name in ("served", "dequantized"):
            shutil.copytree(plain, folder / name, dirs_exist_ok=True)
        weight_format = session.formats[case.format]
        if weight_format.convert:
            weight_format.convert(folder / "served")
        _dequantize(folder / "served", folder / "dequantized", session.settings(case))


def _write_seeded(case: ModelCase, folder: Path) -> None:
    kind = AutoModel if case.role == "embedding" else AutoModelForCausalLM
    model = seeded_model(case.model_type, case.config, case.distributions, _MATRIX_STD, kind)
    model.to(torch.bfloat16).save_pretrained(folder)
    _write_tokenizer(folder)


def _write_tokenizer(folder: Path) -> None:
    """One token for each byte, after the special tokens that the seeded configs name."""
    tokens = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=_CHAT_TEMPLATE, **_SPECIAL_TOKENS
    ).save_pretrained(folder)


def _dequantize(source: Path, plain: Path, keywords: dict[str, Any]) -> None:
    """Replace the matrices in `plain` with those that Core reads from `source`, on the host."""
    inspection = inspect_model(*configure(model=source, **keywords))
    quantized = {part: packing for part, packing in inspection.parts.items() if packing.scale}
    if not quantized:
        raise ValueError("This format quantises none of the model's matrices.")
    tensors = {name: tensor.clone() for name, tensor in load_file(plain / _WEIGHTS).items()}
    for part, packing in quantized.items():
        weight = inspection.format.read(part, packing, Window.of(part))
        tensors[part.tensor] = weight.dequantize(slice(None), torch.float32)
    save_file(tensors, plain / _WEIGHTS, metadata={"format": "pt"})
