from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BeforeValidator, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from core.errors import StartupError, suggest

Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""For a list, which may be given as its one item."""


def flag(field: str) -> str:
    """A field that would shadow a method of pydantic's begins with `as_`."""
    return "--" + field.removeprefix("as_").replace("_", "-")


def explain(error: Any) -> str:
    """One of pydantic's error records as a phrase, with the value that caused it."""
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "extra_forbidden":
        return "is not an option here"
    phrase = error["msg"].removeprefix("Input ").removeprefix("Field ")
    if error["type"] == "missing":
        return f"is {phrase}"
    shown = ascii(error["input"])
    return f"{phrase}, not {shown if len(shown) <= 80 else shown[:77] + '...'}"


class Settings(BaseSettings):
    """The options of a command. A field's docstring is its help."""

    model_config = SettingsConfigDict(
        env_prefix="CORE_",
        env_ignore_empty=True,
        enable_decoding=False,  # fields parse their own text, from a flag or a variable alike
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    positional: ClassVar[str | None] = None
    """The field that may also be given without its flag."""

    short_flags: ClassVar[dict[str, str]] = {}

    @classmethod
    def create(cls, origins: Mapping[str, str] = {}, /, **values: Any) -> Self:
        """Validate `values` over the environment, raising StartupError for a bad one.

        `origins` says where a value came from, if not from its flag.
        """
        for name in values.keys() - cls.model_fields.keys():
            raise StartupError(f"There is no setting {name!r}.{suggest(name, cls.model_fields)}")
        try:
            return cls(**values)
        except ValidationError as failure:
            problems = []
            for error in failure.errors():
                name = str(error["loc"][0]) if error["loc"] else ""
                given = name in values or error["type"] == "missing"
                source = name and (flag(name) if given else f"CORE_{name.upper()}")
                source = origins.get(name, source)
                key = [f"{step}" for step in error["loc"][1:]]
                problems.append(" ".join([source, *key, explain(error)]).strip())
            raise StartupError("; ".join(problems)) from None


class ReportSettings(Settings):
    as_json: bool = False
    """Print JSON."""
