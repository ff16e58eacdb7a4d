"""The base model and field types that every protocol's requests use."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from core import StructuredOutputsParams
from core.errors import InvalidRequestError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first bad item, rather than making an error for each."""

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(min_length=1, max_length=256)]
CHAT_ONLY_FIELDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("structured_outputs", "response_format", "min_tokens", "ignore_eos"), ()),
    "stop": ([],),
    "logit_bias": ({},),
    "repetition_penalty": (1,),
    **dict.fromkeys(("min_p", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("bad_words", "documents"), ([],)),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens"), ()),
    "n": (1,),
}
"""Chat completion fields that the other protocols refuse. See `RequestModel.unsupported`."""


def either(forms: str) -> WrapValidator:
    """Give a union one error message, instead of one for each of its members."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {forms}") from None

    return WrapValidator(check)


def text_as_part(kind: str) -> BeforeValidator:
    """Let a list of content parts be given as a plain string, which becomes its only part."""
    return BeforeValidator(lambda v: [{"type": kind, "text": v}] if isinstance(v, str) else v)


class RequestModel(BaseModel):
    """The base of every request body, and of every object inside one.

    A null means the field's default. Unknown fields are ignored, since clients add their own.
    """

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that would change the output and that Core does not implement, each with its no-op
    values. Any other value is refused."""
    nullable: ClassVar[tuple[str, ...]] = ()
    """Fields for which null has a meaning of its own."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: v for name, v in body.items() if v is not None or name in cls.nullable}
        for name in given.keys() & cls.unsupported.keys():
            if given[name] not in cls.unsupported[name]:
                raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
        return given


class Schema(RequestModel):
    """An object that holds a JSON schema."""

    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class Format(Schema):
    """A response format. Chat nests its schema under `json_schema`; the other protocols do not."""

    model_config = ConfigDict(extra="allow")  # a structural tag has fields of its own

    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    json_schema: Schema | None = None

    def constraint(self, param: str) -> StructuredOutputsParams | None:
        if self.type == "structural_tag":
            return StructuredOutputsParams(structural_tag=json.dumps(self.model_extra))
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type != "text" else None
        if (schema := (self.json_schema or self).definition) is None:
            raise InvalidRequestError(f"{param} has the type json_schema, but no schema.", param)
        return StructuredOutputsParams(json=schema)
