"""The per-request parameters of the Python API. The names follow vLLM's."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass


def _not_empty(stops: list[str]) -> list[str]:
    if "" in stops:
        raise ValueError("may not hold an empty string")
    return stops


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
class StructuredOutputsParams:
    """A constraint on the output. Set exactly one of `json`, `json_object`, `regex`, `choice` and
    `grammar`."""

    json: dict[str, Any] | str | None = None
    """JSON that is valid under this schema."""
    json_object: bool | None = None
    """Any JSON object."""
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""
    disable_any_whitespace: bool = False
    """Compact JSON."""
    whitespace_pattern: str | None = None
    """A regular expression for the gaps in JSON. Unset, up to 20 spaces, tabs and newlines."""

    def __post_init__(self) -> None:
        kinds = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("needs exactly one of json, json_object, regex, choice and grammar")


class SamplingParams(BaseModel):
    """The sampling parameters of a request. Those left as None come from generation_config.json."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    n: int = Field(default=1, ge=1, le=1024)
    """How many choices to generate."""

    max_tokens: int | None = Field(default=16, ge=0)
    """The most tokens per choice. None allows as many as the context has room for."""

    min_tokens: int = Field(default=0, ge=0)
    """Nothing stops a choice before it has this many tokens."""

    temperature: float | None = Field(default=None, ge=0, le=1e6)
    """Below 0.00001, decoding is greedy."""

    top_k: int | None = Field(default=None, ge=-1)
    """Keep the k likeliest tokens. 0 and -1 keep all."""

    top_p: float | None = Field(default=None, ge=0, le=1)
    """Keep the fewest likeliest tokens whose probabilities sum to this."""

    min_p: float | None = Field(default=None, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""

    repetition_penalty: float | None = Field(default=None, ge=1e-6, le=1e6)
    """Above 1, discourages every token of the prompt and the output."""

    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    """Subtracted from a token's logit for each time that it is in the output."""

    presence_penalty: float = Field(default=0, ge=-2, le=2)
    """Subtracted from the logit of any token that is in the output."""

    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    """Added to the logits of these token ids."""

    seed: int | None = None
    """Makes the choices repeatable."""

    stop: Annotated[
        list[str], Field(fail_fast=True), BeforeValidator(_as_list), AfterValidator(_not_empty)
    ] = []
    """Strings that end a choice."""

    stop_token_ids: Annotated[list[int], Field(fail_fast=True), BeforeValidator(_as_list)] = []
    """Tokens that end a choice."""

    include_stop_str_in_output: bool = False
    """Keep the stop string or token in the text."""

    ignore_eos: bool = False
    """Go on past the model's end-of-text tokens."""

    skip_special_tokens: bool = True
    """Leave special tokens out of the text, but for those that mark reasoning and tool calls."""

    structured_outputs: StructuredOutputsParams | None = None
    """A JSON schema, regular expression, choice or grammar that the output must follow."""

    logprobs: int | None = Field(default=None, ge=0)
    """Report each token's logprob, and this many of the likeliest alternatives. They are the
    model's own, from before any bias, penalty or temperature."""

    prompt_logprobs: int | None = Field(default=None, ge=0)
    """The same for the prompt's tokens."""
