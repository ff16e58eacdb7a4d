"""What completions and chat requests have in common."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from core import SamplingParams
from core.errors import InvalidRequestError

T = TypeVar("T")
_INLINE_CHARACTERS = 2000

# Options that would change the answer and that Core lacks, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}


def either(forms: str) -> WrapValidator:
    """For a union, one message in place of one for each member."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {forms}") from None

    return WrapValidator(check)


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationRequest(SamplingParams):
    """Fields that nobody knows are passed over, since clients add their own."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str = ""
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None}
        for name in given.keys() & _UNSUPPORTED.keys():
            if given[name] not in _UNSUPPORTED[name]:
                raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
        # null means "the default", but for max_tokens it means "no limit".
        return given | ({"max_tokens": body["max_tokens"]} if "max_tokens" in body else {})

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def sampling_params(self, **changes: Any) -> SamplingParams:
        values = {name: getattr(self, name) for name in SamplingParams.model_fields}
        values["max_tokens"] = self.limit
        return SamplingParams.model_construct(**values | changes)

    def check_room(self, prompt_len: int, max_model_len: int) -> None:
        """A limit that the request names is a promise, which a short context must not break."""
        named = self.model_fields_set & {"max_tokens", "max_completion_tokens"}
        max_tokens = self.limit
        if named and max_tokens and prompt_len < max_model_len < prompt_len + max_tokens:
            raise InvalidRequestError(
                f"The maximum context length is {max_model_len} tokens, but the prompt has "
                f"{prompt_len} and {min(named)} is {max_tokens}. Shorten the prompt, or ask for at "
                f"most {max_model_len - prompt_len}.",
                min(named),
            )


async def tokenize(work: Callable[[], T], characters: int) -> T:
    """Long texts go to a thread, so that they stall nobody's stream."""
    return work() if characters < _INLINE_CHARACTERS else await asyncio.to_thread(work)
