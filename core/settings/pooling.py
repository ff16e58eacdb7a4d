"""The value of --pooler-config."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

PoolingMode = Literal["cls", "lasttoken", "mean", "max", "mean_sqrt_len_tokens", "weightedmean"]
"""A way to reduce a prompt's hidden states to one vector, as sentence-transformers names it."""


def _mode(name: Any) -> str:
    if (mode := str(name).lower()) in ("all", "step"):
        raise ValueError(f"is {name}, but a prompt gets one vector here. Use CLS, LAST or MEAN")
    return "lasttoken" if mode == "last" else mode


class PoolerConfig(BaseModel):
    """Changes to the pooling that a checkpoint's own files describe, under vLLM's names."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    pooling_type: Annotated[PoolingMode, BeforeValidator(_mode)] | None = Field(
        default=None, validation_alias=AliasChoices("pooling_type", "seq_pooling_type")
    )
    use_activation: bool | None = Field(
        default=None, validation_alias=AliasChoices("use_activation", "normalize")
    )
    dimensions: int | None = Field(default=None, ge=1)
