from collections.abc import Iterable

from core.plugins import ModelEntry, OutputParserEntry, hookimpl
from core_models_common.parsers import ENTRIES

CORE_API = 1

_MODELS = {
    "*": "fallback.model:Fallback",
    "CohereForCausalLM": "cohere:Cohere",
    "DbrxForCausalLM": "dbrx:Dbrx",
    "GPT2LMHeadModel": "gpt2:GPT2",
    "LlamaForCausalLM": "llama:Llama",
    "MistralForCausalLM": "mistral:Mistral",
    "MixtralForCausalLM": "mixtral:Mixtral",
    "Qwen2ForCausalLM": "qwen2:Qwen2",
    "Qwen3ForCausalLM": "qwen3:Qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe:Qwen3Moe",
}


@hookimpl
def core_models() -> Iterable[ModelEntry]:
    return [ModelEntry(name, f"core_models_common.{path}") for name, path in _MODELS.items()]


@hookimpl
def core_output_parsers() -> Iterable[OutputParserEntry]:
    return ENTRIES
