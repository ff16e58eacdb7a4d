"""The settings of LoRA adapters."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from core.settings.base import Settings
from core.settings.types import Count, Listed


def _name_and_path(module: Any) -> str:
    """Turn vLLM's JSON form of an adapter into NAME=PATH."""
    if isinstance(module, str) and module.lstrip().startswith("{"):
        module = json.loads(module)
    if isinstance(module, dict):
        name, path = module.get("name"), module.get("path")
    else:
        name, _, path = str(module).partition("=")
    if not (name and path) or "=" in str(name):
        raise ValueError(f'takes NAME=PATH, or JSON with "name" and "path", not {module!r}')
    return f"{name}={path}"


class LoraSettings(Settings):
    """The part of the engine's settings that is about LoRA adapters."""

    help_groups: ClassVar[dict[str, tuple[str, ...]]] = {
        "LoRA adapters": (
            *("enable_lora", "lora_modules", "max_loras", "max_lora_rank", "max_cpu_loras"),
            *("lora_dtype", "lora_target_modules"),
        )
    }

    enable_lora: bool = False
    """Serve LoRA adapters beside the base model."""

    lora_modules: Annotated[list[Annotated[str, BeforeValidator(_name_and_path)]], Listed] = []
    """Adapters to load at start-up, each NAME=PATH, where PATH is a folder or a hub name."""

    max_loras: Annotated[Count, Field(le=1024)] = 1
    """The most adapters in one batch. A request for another waits until one is idle."""

    max_lora_rank: Annotated[Count, Field(le=1024)] = 16
    """The highest rank that an adapter may have."""

    max_cpu_loras: Count | None = None
    """How many adapters that came with a `LoRARequest` stay in host memory while they are idle.
    Default: --max-loras. Those of --lora-modules and the load route always stay."""

    lora_dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """Precision of adapters' weights. `auto` is the compute dtype on a GPU. On a CPU it is fp16,
    or fp32 under --dtype float32."""

    lora_target_modules: Annotated[list[str], Listed] = []
    """Keep room for adapters only in modules with these names, such as q_proj or experts.
    Default: every module."""

    @model_validator(mode="after")
    def _check_lora_modules(self) -> Self:
        names = [module.partition("=")[0] for module in self.lora_modules]
        if names and not self.enable_lora:
            raise ValueError("--lora-modules needs --enable-lora. Add it.")
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"--lora-modules has two adapters named {repeated!r}. Rename one.")
        return self
