from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


class SpeculativeConfig(BaseModel):
    """The value of --speculative-config. vLLM's names for MTP, `FAMILY_mtp`, all mean `mtp`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Annotated[
        Literal["mtp", "ngram"],
        BeforeValidator(lambda name: "mtp" if str(name).endswith("_mtp") else name),
    ]
    num_speculative_tokens: int = Field(ge=1, le=32)
    prompt_lookup_min: int | None = Field(default=None, ge=1, le=32)
    prompt_lookup_max: int | None = Field(default=None, ge=1, le=32)

    @property
    def match_lengths(self) -> tuple[int, int]:
        """The shortest and longest n-grams to look up."""
        longest = self.prompt_lookup_max or max(5, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(2, longest), longest

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.match_lengths[0] > self.match_lengths[1]:
            raise ValueError("has a prompt_lookup_min above its prompt_lookup_max")
        return self
