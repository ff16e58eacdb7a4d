"""The per-request parameters of the Python API. The names follow vLLM's."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.dataclasses import dataclass

MAX_WORDS = 4096
MAX_WORD_LENGTH = 256
MAX_DRY_SEARCH = 256


def _not_empty(stops: list[str]) -> list[str]:
    if "" in stops:
        raise ValueError("may not hold an empty string")
    return stops


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


_Words = Annotated[
    list[Annotated[str, Field(max_length=MAX_WORD_LENGTH)]],
    Field(max_length=MAX_WORDS, fail_fast=True),
    BeforeValidator(_as_list),
    AfterValidator(_not_empty),
]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
class StructuredOutputsParams:
    """A constraint on the output. Set exactly one of `json`, `json_object`, `regex`, `choice`,
    `grammar` and `structural_tag`."""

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
    structural_tag: str | None = None
    """Free text with constrained parts, as the JSON of one of vLLM's structural tags."""

    def __post_init__(self) -> None:
        kinds = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(kind is not None for kind in (*kinds, self.structural_tag)) != 1:
            names = "json, json_object, regex, choice, grammar and structural_tag"
            raise ValueError(f"needs exactly one of {names}")


class SamplingParams(BaseModel):
    """The sampling parameters of a request. Those left as None come from generation_config.json."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    n: int = Field(default=1, ge=1, le=1024)
    """How many choices to generate."""

    max_tokens: int | None = Field(default=16, ge=0)
    """The most tokens per choice. None is the model's `max_new_tokens` if it has one, and
    otherwise as many as the context has room for."""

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

    allowed_token_ids: Annotated[list[int], Field(min_length=1, fail_fast=True)] | None = None
    """The only tokens that may be generated."""

    bad_words: _Words = []
    """Words that the output may not hold, with or without a space before them. A word's last token
    is banned wherever the output ends with its others."""

    thinking_token_budget: int | None = Field(default=None, ge=0)
    """After this many tokens of reasoning, the marker that ends it is forced."""

    dry_multiplier: float = Field(default=0, ge=0, le=1e6)
    """Above 0, turns on DRY ("don't repeat yourself"). A token that would extend a repeat of n
    tokens loses `dry_multiplier * dry_base ** (n - dry_allowed_length)` from its logit."""

    dry_base: float = Field(default=1.75, ge=0, le=1e6)
    """With DRY on, it must be above 1."""

    dry_allowed_length: int = Field(default=2, ge=0, le=1 << 20)
    """The length of repeat that costs `dry_multiplier`. DRY waits for more tokens than this after a
    breaker."""

    dry_sequence_breakers: _Words = []
    """Strings that no repeat runs through. Each stands for the last token that spells it."""

    dry_sequence_breaker_ids: Annotated[
        list[int], Field(max_length=MAX_WORDS, fail_fast=True), BeforeValidator(_as_list)
    ] = []
    """The same, as token ids."""

    dry_range: int = Field(default=0, ge=0)
    """How many of the latest tokens, the prompt's included, DRY searches. 0 is all."""

    dry_max_ngram: int = Field(default=12, ge=0, le=MAX_DRY_SEARCH)
    """How many tokens before the newest DRY compares."""

    dry_max_occurrences: int = Field(default=8, ge=1, le=MAX_DRY_SEARCH)
    """How many earlier occurrences of the newest token DRY looks at, from the latest back."""

    dry_early_exit_match_len: int = Field(default=8, ge=1, le=1 << 20)
    """DRY looks no further back once it has found a repeat of this length."""

    xtc_probability: float = Field(default=0, ge=0, le=1)
    """The chance that XTC ("exclude top choices") applies to a token. Of the candidates that reach
    `xtc_threshold`, it keeps only the least likely."""

    xtc_threshold: float = Field(default=0.1, ge=0, le=1)
    """A probability after the temperature, `min_p`, `top_k` and `top_p`."""

    extra_args: dict[str, Any] | None = None
    """Parameters for the logits processors of plugins."""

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

    detokenize: bool = True
    """If False, the output has token ids and no text."""

    spaces_between_special_tokens: bool = True
    """Accepted for compatibility. Text is always as the tokenizer decodes it."""

    def clone(self) -> Self:
        """A copy that shares nothing with this one."""
        return self.model_copy(deep=True)

    @model_validator(mode="after")
    def _check_stops_have_text(self) -> Self:
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; use stop_token_ids")
        return self
