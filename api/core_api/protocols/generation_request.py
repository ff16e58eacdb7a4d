"""The request fields that completions and chat completions share."""

from typing import Any, ClassVar

from pydantic import ConfigDict, Field, field_validator

from core import SamplingParams, StructuredOutputsParams
from core.errors import InvalidRequestError
from core_api.protocols.fields import Format, Items, RequestModel
from core_api.service import RequestOptions

# Samplers of Aphrodite and llama.cpp, each with the value that turns it off.
_UNSUPPORTED_SAMPLERS = {
    **dict.fromkeys(("tfs", "tfs_z", "typical_p", "length_penalty"), 1),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "mirostat", "mirostat_mode"), 0),
    **dict.fromkeys(("top_a", "eta_cutoff", "epsilon_cutoff", "nsigma", "skew"), 0),
    **dict.fromkeys(("smoothing_factor", "dynatemp_max", "no_repeat_ngram_size"), 0),
}
_UNSUPPORTED_LISTS = (
    "bad_words",
    "custom_token_bans",
    "documents",
    "functions",
    "logits_processors",
)
_UNSUPPORTED_OTHERS = (
    *("allowed_token_ids", "audio", "chat_template", "grammar", "moderation", "prompt_embeds"),
    *("repetition_detection", "structural_tag", "thinking_token_budget", "truncate_prompt_tokens"),
    *("web_search_options", "guided_whitespace_pattern", "regex", "json_schema", "reasoning"),
    "thinking",
)


class StreamOptions(RequestModel):
    """OpenAI's `stream_options`, with vLLM's `continuous_usage_stats`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(RequestModel, SamplingParams):
    """The base of completion and chat requests: every sampling parameter, and the HTTP options."""

    model_config = ConfigDict(extra="ignore", validate_assignment=False)

    nullable: ClassVar[tuple[str, ...]] = ("max_tokens",)  # null means no limit
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **{name: (off,) for name, off in _UNSUPPORTED_SAMPLERS.items()},
        **dict.fromkeys(_UNSUPPORTED_LISTS, ([],)),
        **dict.fromkeys(_UNSUPPORTED_OTHERS, ()),
        "best_of": (1,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "return_tokens_as_token_ids": (False,),
        "suffix": ("",),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
    }

    model: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str = ""
    return_token_ids: bool = False
    response_format: Format = Format()
    # vLLM's older names for structured_outputs:
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None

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
        named = self.model_fields_set & {"max_tokens", "max_completion_tokens"}
        params = SamplingParams.model_construct(**values | changes)
        return RequestOptions(params, self.priority, self.cache_salt, min(named, default=None))

    def _constraint(self) -> StructuredOutputsParams | None:
        constraints = {
            "response_format": self.response_format.constraint("response_format"),
            "structured_outputs": self.structured_outputs,
        }
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                constraints[f"guided_{kind}"] = StructuredOutputsParams(**{kind: value})
        given = [name for name, constraint in constraints.items() if constraint]
        if len(given) > 1:
            raise InvalidRequestError(f"{' and '.join(given)} conflict. Keep one.", given[-1])
        return constraints[given[0]] if given else None
