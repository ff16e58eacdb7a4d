"""What the requests of every protocol are made of."""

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
"""A million bad items would otherwise make a million errors."""

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(min_length=1, max_length=256)]
CHAT_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("structured_outputs", "response_format", "min_tokens", "ignore_eos"), ()),
    "stop": ([],),
    "logit_bias": ({},),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "n": (1,),
}
"""What people send to the other protocols out of habit. See `Body.unsupported`."""


def either(forms: str) -> WrapValidator:
    """For a union, one message in place of one for each member."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be {forms}") from None

    return WrapValidator(check)


def or_text(kind: str) -> BeforeValidator:
    """For a list of parts, which may be given as the text of its only one."""
    return BeforeValidator(lambda v: [{"type": kind, "text": v}] if isinstance(v, str) else v)


class Body(BaseModel):
    """null means the default. Fields that nobody knows are passed over: clients add their own."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Options that would change the answer and that Core lacks, with the values that ask for
    nothing."""
    nullable: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: v for name, v in body.items() if v is not None or name in cls.nullable}
        for name in given.keys() & cls.unsupported.keys():
            if given[name] not in cls.unsupported[name]:
                raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
        return given


class Schema(Body):
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class Format(Schema):
    """Chat nests the schema in `json_schema`. The other protocols do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    def demand(self, param: str) -> StructuredOutputsParams | None:
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type != "text" else None
        if (schema := (self.json_schema or self).definition) is None:
            raise InvalidRequestError(f"{param} has the type json_schema, but no schema.", param)
        return StructuredOutputsParams(json=schema)
