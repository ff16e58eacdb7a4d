from collections.abc import Iterable

from core.plugins import ModelEntry, hookimpl


@hookimpl
def core_models() -> Iterable[ModelEntry]:
    for version in ("V2", "V3", "V32"):
        yield ModelEntry(
            f"Deepseek{version}ForCausalLM", f"core_models_deepseek.model:Deepseek{version}"
        )
