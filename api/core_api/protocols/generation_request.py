"""The request fields that completions and chat completions share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, ConfigDict, Field, field_validator

from core import SamplingParams, StructuredOutputsParams
from core.errors import InvalidRequestError
from core_api.protocols.fields import Format, Items, RequestModel
from core_api.protocols.kv_transfer import RoutedRequest
from core_api.service import RequestOptions

# Samplers of Aphrodite and llama.cpp, each with the value that turns it off.
_UNSUPPORTED_SAMPLERS = {
    **dict.fromkeys(("tfs", "tfs_z", "typical_p", "length_penalty"), 1),
    **dict.fromkeys(("mirostat", "mirostat_mode"), 0),
    **dict.fromkeys(("top_a", "eta_cutoff", "epsilon_cutoff", "nsigma", "skew"), 0),
    **dict.fromkeys(("smoothing_factor", "dynatemp_max", "no_repeat_ngram_size"), 0),
}
_UNSUPPORTED_LISTS = ("custom_token_bans", "logits_processors")
_UNSUPPORTED_OTHERS = (
    *("audio", "chat_template", "grammar", "moderation", "prompt_embeds", "repetition_detection"),
    *("web_search_options", "guided_whitespace_pattern", "regex", "json_schema"),
)
_DRY_BREAKERS = ["\n", ":", '"', "*"]  # Aphrodite's default over HTTP


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("should be at least 1, or -1 for as many as fit")
    return count


class StreamOptions(RequestModel):
    """OpenAI's `stream_options`, with vLLM's `continuous_usage_stats`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(RoutedRequest, SamplingParams):
    """The base of completion and chat requests: every sampling parameter, and the HTTP options."""

    model_config = ConfigDict(extra="ignore", validate_assignment=False)

    nullable: ClassVar[tuple[str, ...]] = ("max_tokens",)  # null means no limit
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **{name: (off,) for name, off in _UNSUPPORTED_SAMPLERS.items()},
        **dict.fromkeys(_UNSUPPORTED_LISTS, ([],)),
        **dict.fromkeys(_UNSUPPORTED_OTHERS, ()),
        "best_of": (1,),
        "modalities": (["text"],),
        "suffix": ("",),
        "use_beam_search": (False,),
    }

    model: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=0)
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AfterValidator(_not_zero)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    dry_penalty_last_n: int | None = Field(default=None, ge=0)  # Aphrodite's name for dry_range
    vllm_xargs: dict[str, Any] | None = None  # vLLM's name for extra_args
    response_format: Format = Format()
    # vLLM's older names for structured_outputs:
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None
    structural_tag: str | None = None

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _without_nulls(cls, constraint: Any) -> Any:
        if not isinstance(constraint, dict):
            return constraint
        return {name: value for name, value in constraint.items() if value is not None} or None

    def options(self, **changes: Any) -> RequestOptions:
        """`changes` override the request's sampling parameters."""
        values = {name: getattr(self, name) for name in SamplingParams.model_fields}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        values["structured_outputs"] = self._constraint()
        aliases = {"dry_range": self.dry_penalty_last_n, "extra_args": self.vllm_xargs}
        values |= {name: value for name, value in aliases.items() if value is not None}
        values["extra_args"] = self.with_transfer(values["extra_args"])
        breakers = self.model_fields_set & {"dry_sequence_breakers", "dry_sequence_breaker_ids"}
        if self.dry_multiplier and not breakers:
            values["dry_sequence_breakers"] = _DRY_BREAKERS
        named = self.model_fields_set & {"max_tokens", "max_completion_tokens"}
        params = SamplingParams.model_construct(**values | changes)
        return RequestOptions(
            params,
            self.priority,
            self.cache_salt,
            min(named, default=None),
            self.truncate_prompt_tokens,
            self.truncation_side,
            self.returns_prompt,
            model=self.model,
        )

    @property
    def returns_prompt(self) -> bool:
        return self.return_token_ids or self.prompt_logprobs is not None

    def _constraint(self) -> StructuredOutputsParams | None:
        constraints = {
            "response_format": self.response_format.constraint("response_format"),
            "structured_outputs": self.structured_outputs,
        }
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                constraints[f"guided_{kind}"] = StructuredOutputsParams(**{kind: value})
        if (tag := self.structural_tag) is not None:
            constraints["structural_tag"] = StructuredOutputsParams(structural_tag=tag)
        given = [name for name, constraint in constraints.items() if constraint]
        if len(given) > 1:
            raise InvalidRequestError(f"{' and '.join(given)} conflict. Keep one.", given[-1])
        return constraints[given[0]] if given else None
