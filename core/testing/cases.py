"""What a plugin adds to `core selftest`. A `ModelEntry` or `QuantFormatEntry` names its cases."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class ModelCase:
    """A small model that transformers can build, and that Core must serve as transformers does."""

    name: str
    model_type: str
    config: Mapping[str, Any] = field(default_factory=dict)
    """These replace the keys of `write_checkpoint`'s config. Prompts have up to 200 tokens, so keep
    any window or top-k well below that."""
    _: KW_ONLY
    distributions: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The mean and standard deviation of the tensors whose names match each glob."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `core.LLM`."""
    role: Literal["family", "formats", "timing", "embedding"] = "family"
    """A `family` is served unquantised, and left out by --quick. A `formats` model is also served
    in every `FormatCase`, over HTTP and on two ranks; it must store each matrix as a tensor of its
    own. A `timing` model has a real model's size, and is timed on dummy weights. An `embedding`
    model is a family with no head, whose mean hidden states are compared."""


@dataclass(frozen=True)
class FormatCase:
    """A weight format. Transformers is given the same weights, dequantised."""

    name: str
    _: KW_ONLY
    tolerance: float
    """The largest mean difference in logprobs, in 16 bits and with the inputs rounded as well."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `core.LLM`, such as `quantization`."""
    convert: Callable[[Path], None] | None = None
    """Rewrites, in place, a folder with a config.json and an unquantised model.safetensors."""
