"""The entry module, which declares this plugin's models and output parsers."""

from collections.abc import Iterable

from core.plugins import ModelEntry, OutputParserEntry, hookimpl
from core_models_deepseek.parsers import ENTRIES

CORE_API = 2


@hookimpl
def core_models() -> Iterable[ModelEntry]:
    for version in ("V2", "V3", "V32"):
        yield ModelEntry(
            f"Deepseek{version}ForCausalLM",
            f"core_models_deepseek.model:Deepseek{version}",
            selftest="core_models_deepseek.selftest:CASES",
            prompt_format="core_models_deepseek.prompts.render:v32" if version == "V32" else None,
        )
    yield ModelEntry(
        "DeepseekV4ForCausalLM",
        "core_models_deepseek.v4.model:DeepseekV4",
        selftest="core_models_deepseek.v4.selftest:CASES",
        prompt_format="core_models_deepseek.prompts.render:v4",
    )
    yield ModelEntry(
        "GlmMoeDsaForCausalLM",
        "core_models_deepseek.glm:Glm5",
        selftest="core_models_deepseek.selftest:CASES",
    )


@hookimpl
def core_output_parsers() -> Iterable[OutputParserEntry]:
    return ENTRIES
