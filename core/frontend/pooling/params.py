"""The per-request parameters of `embed`, `score` and `classify`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from core.errors import InvalidRequestError


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("should be at least 1, or -1 for as many as fit")
    return count


class PoolingParams(BaseModel):
    """How texts are tokenised, and what is done to their vectors. None is the model's default."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, use_attribute_docstrings=True
    )

    dimensions: int | None = Field(default=None, ge=1)
    """Keep only so many values of an embedding, before it is normalised."""

    use_activation: bool | None = None
    """Whether to normalise an embedding, or to apply a classifier's sigmoid or softmax."""

    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AfterValidator(_not_zero)] | None = None
    """Shorten the texts until the prompt has at most so many tokens, or with -1 until it fits.
    Special tokens and a template stay. Unset, a prompt that is too long is refused."""

    truncation_side: Literal["left", "right"] = "right"
    """The end of a text that truncation removes."""

    add_special_tokens: bool = True

    prompt_name: str | None = None
    """One of the prompts in config_sentence_transformers.json, such as "query"."""

    instruction: str | None = Field(default=None, max_length=1 << 16)
    """A prompt of the caller's own. It goes before a text or a query, or is a template's system
    message."""

    cache_salt: str = ""
    """Requests share cached prefixes only if their salts are equal."""


def with_truncation(params: PoolingParams | None, tokens: int | None = None) -> PoolingParams:
    """A copy of a caller's parameters, with any `truncate_prompt_tokens` given beside them."""
    if not isinstance(params, PoolingParams | None):
        message = f"pooling_params should be one PoolingParams, not a {type(params).__name__}."
        raise InvalidRequestError(message, "pooling_params")
    params = params.model_copy() if params else PoolingParams()
    if tokens is not None:
        params.truncate_prompt_tokens = tokens
    return params
