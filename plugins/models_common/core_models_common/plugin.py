"""The entry module, which declares this plugin's models, drafters and output parsers."""

from collections.abc import Iterable, Mapping
from typing import Any

from core.plugins import (
    DrafterEntry,
    InstallHint,
    ModelEntry,
    OutputParserEntry,
    VisionEntry,
    hookimpl,
)
from core_models_common import drafters
from core_models_common.install_hints import HINTS
from core_models_common.parsers import ENTRIES

CORE_API = 2

_MODELS = {
    "*": "fallback.model:Fallback",
    "CohereForCausalLM": "cohere:Cohere",
    "DbrxForCausalLM": "dbrx:Dbrx",
    "Gemma3ForCausalLM": "gemma3:Gemma3",
    "Gemma4ForCausalLM": "gemma4:Gemma4",
    "Gemma4UnifiedForCausalLM": "gemma4:Gemma4",
    "GptOssForCausalLM": "gpt_oss:GptOss",
    "GPT2LMHeadModel": "gpt2:GPT2",
    "LlamaForCausalLM": "llama:Llama",
    "MiniMaxM2ForCausalLM": "minimax_m2:MiniMaxM2",
    "MiniMaxM3VLForCausalLM": "minimax_m3:MiniMaxM3",
    "MistralForCausalLM": "mistral:Mistral",
    "MixtralForCausalLM": "mixtral:Mixtral",
    "NemotronHForCausalLM": "nemotron_h:NemotronH",
    "Qwen2ForCausalLM": "qwen2:Qwen2",
    "Qwen3ForCausalLM": "qwen3:Qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe:Qwen3Moe",
    "Qwen3NextForCausalLM": "qwen3_next:Qwen3Next",
    "Qwen3_5ForCausalLM": "qwen3_5:Qwen35",
    "Qwen3_5MoeForCausalLM": "qwen3_5:Qwen35Moe",
    # A multimodal model is usually found by its decoder's class, which these lack in transformers.
    "Qwen2VLForConditionalGeneration": "qwen2:Qwen2",
    "Qwen2_5_VLForConditionalGeneration": "qwen2:Qwen2",
    "Qwen3VLForConditionalGeneration": "qwen3:Qwen3",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_moe:Qwen3VLMoe",
}
_ENCODER_HEADS = ("Model", "ForMaskedLM", "ForSequenceClassification")


def _up_to_padding_id(config: Mapping[str, Any]) -> int:
    return (config.get("pad_token_id") or 0) + 1


def _encoders() -> Iterable[ModelEntry]:
    for head in _ENCODER_HEADS:
        yield ModelEntry(f"Bert{head}", "core_models_common.bert:Bert", encoder=True)
        for family in ("Roberta", "XLMRoberta", "Camembert"):
            yield ModelEntry(
                family + head,
                "core_models_common.bert:Roberta",
                encoder=True,
                reserved_positions=_up_to_padding_id,
            )


_VISION = {  # by model type: whose image processor, and whose tower
    "gemma3": ("Gemma3", "Gemma3"),
    "gemma4": ("Gemma4", "Gemma4"),
    "gemma4_unified": ("Gemma4", "Gemma4Unified"),
    "idefics3": ("Idefics3", "Idefics3"),
    "qwen3_5": ("Qwen35", "Qwen35"),
    "qwen3_5_moe": ("Qwen35", "Qwen35"),
    "smolvlm": ("Idefics3", "Idefics3"),
}


@hookimpl
def core_models() -> Iterable[ModelEntry]:
    decoders = [
        ModelEntry(name, f"core_models_common.{path}", selftest="core_models_common.selftest:CASES")
        for name, path in _MODELS.items()
    ]
    return [*decoders, *_encoders()]


@hookimpl
def core_vision() -> Iterable[VisionEntry]:
    return [
        VisionEntry(
            model_type,
            processor=f"core_models_common.vision.processors:{processor}Processor",
            tower=f"core_models_common.vision.towers:{tower}Tower",
        )
        for model_type, (processor, tower) in _VISION.items()
    ]


@hookimpl
def core_drafters() -> Iterable[DrafterEntry]:
    return drafters.ENTRIES


@hookimpl
def core_output_parsers() -> Iterable[OutputParserEntry]:
    return ENTRIES


@hookimpl
def core_install_hints() -> Iterable[InstallHint]:
    return HINTS
