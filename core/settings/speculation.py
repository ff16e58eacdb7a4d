from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from core.settings.types import Lowercase, NameOrPath


class SpeculativeConfig(BaseModel):
    """The value of --speculative-config. vLLM's names for MTP, `FAMILY_mtp`, all mean `mtp`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Annotated[
        str | None, BeforeValidator(lambda name: "mtp" if str(name).endswith("_mtp") else name)
    ] = None
    """The name of a drafter. By default it follows from the checkpoint that `model` names."""
    num_speculative_tokens: int = Field(ge=1, le=32)
    prompt_lookup_min: int | None = Field(default=None, ge=1, le=32)
    prompt_lookup_max: int | None = Field(default=None, ge=1, le=32)
    model: NameOrPath | None = None
    """The drafter's checkpoint, named as the target is."""
    revision: str | None = None
    quantization: Annotated[str | None, Lowercase] = None
    """As -q, which applies to the target alone."""

    @property
    def match_lengths(self) -> tuple[int, int]:
        """The shortest and longest n-grams to look up."""
        longest = self.prompt_lookup_max or max(5, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(2, longest), longest

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.match_lengths[0] > self.match_lengths[1]:
            raise ValueError("has a prompt_lookup_min above its prompt_lookup_max")
        if not (self.method or self.model):
            raise ValueError('needs a "method", or a "model" to draft with')
        if (self.revision or self.quantization) and not self.model:
            raise ValueError('has a revision or a quantization, but no "model" that it applies to')
        return self
