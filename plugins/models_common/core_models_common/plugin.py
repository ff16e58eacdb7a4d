from collections.abc import Iterable

from core.plugins import ModelEntry, hookimpl


@hookimpl
def core_models() -> Iterable[ModelEntry]:
    yield ModelEntry("LlamaForCausalLM", "core_models_common.llama:Llama")
    yield ModelEntry("GPT2LMHeadModel", "core_models_common.gpt2:GPT2")
