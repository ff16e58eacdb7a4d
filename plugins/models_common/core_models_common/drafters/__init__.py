"""The drafters that are trained for one target, and read its hidden states."""

from collections.abc import Mapping
from typing import Any

from core.plugins import DrafterEntry


def _is_dflash(config: Mapping[str, Any]) -> bool:
    if kind := config.get("speculators_model_type"):
        return bool(kind == "dflash")
    return config.get("architectures") == ["DFlashDraftModel"]


def _is_eagle3(config: Mapping[str, Any]) -> bool:
    if kind := config.get("speculators_model_type"):
        return bool(kind == "eagle3")
    named = str(config.get("architectures"))
    # The method's authors published theirs under the name of a plain Llama.
    return "Eagle3" in named or ("LlamaForCausalLM" in named and "draft_vocab_size" in config)


ENTRIES = [
    DrafterEntry(
        "eagle3",
        f"{__name__}.eagle3:Eagle3Drafter",
        has_checkpoint=True,
        load_model=f"{__name__}.eagle3:Eagle3",
        read_config=f"{__name__}.configs:eagle3",
        recognizes=_is_eagle3,
    ),
    DrafterEntry(
        "dflash",
        f"{__name__}.dflash:DFlashDrafter",
        has_checkpoint=True,
        load_model=f"{__name__}.dflash:DFlash",
        read_config=f"{__name__}.configs:dflash",
        recognizes=_is_dflash,
    ),
]
