"""The four verdicts that another engine's flag can get.

A row lists its flags in one string. `name` is a switch, `name=` takes a value, `name=...` takes
several and `name=?` may take one. `name/-x` has the short form `-x`.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from core.errors import StartupError
from core.plugins import ForeignFlag

Settings = Mapping[str, Any]
Translate = Callable[[Any], Settings]

_FLAG = re.compile(r"([\w-]+)(?:/(-\w+))?(=\.\.\.|=\?|=)?")
_TAKES: dict[str | None, Any] = {
    None: "nothing",
    "=": "value",
    "=...": "values",
    "=?": "optional value",
}
_OFF = ("false", "0", "0.0", "", "{}", "[]", "set()", "none", "null")


@dataclass(frozen=True)
class Row:
    """Some flags that share a verdict and its explanation."""

    verdict: Literal["same", "mapped", "accepted", "refused"]
    spelling: str
    text: str = ""
    translate: Translate | None = None
    amends: bool = False
    allowed: tuple[str, ...] = ()
    """The values of a refused flag that ask for what Core does anyway."""

    @property
    def names(self) -> list[str]:
        return [match[1] for match in _FLAG.finditer(self.spelling)]

    def flags(self) -> Iterator[ForeignFlag]:
        for match in _FLAG.finditer(self.spelling):
            if self.translate:
                yield ForeignFlag(
                    match[1].replace("-", "_"),
                    self.translate,
                    takes=_TAKES[match[3]],
                    short=match[2],
                    note="" if self.verdict == "refused" else self.text,
                    amends=self.amends,
                )


def same(flags: str) -> Row:
    """Core has these flags, with the same meaning."""
    return Row("same", flags)


def mapped(flags: str, text: str, to: str | Translate) -> Row:
    """`to` is the setting that takes the value as it is, or a function that gives the settings."""
    return Row("mapped", flags, text, (lambda value: {to: value}) if isinstance(to, str) else to)


def amended(flags: str, text: str, translate: Translate) -> Row:
    """Core has this flag, and some of the other engine's values for it need translating."""
    return Row("mapped", flags, text, translate, amends=True)


def accepted(flags: str, text: str) -> Row:
    """No value of these flags can change an answer here, beyond rounding."""
    return Row("accepted", flags, text, lambda value: {})


def refused(flags: str, text: str, allowed: str = "", *, off: bool = True) -> Row:
    """Refuse all but the `allowed` values and, if `off`, those that turn the feature off."""
    harmless = (*allowed.split(), *(_OFF if off else ()))

    def translate(value: Any) -> Settings:
        if str(value).lower() not in harmless:
            raise StartupError(text)
        return {}

    return Row("refused", flags, text, translate, allowed=tuple(allowed.split()))


def as_object(value: Any) -> dict[str, Any]:
    """The value of a flag that takes a JSON object."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise StartupError(f"It is not valid JSON: {error}.") from None
    if not isinstance(parsed, Mapping):
        raise StartupError(f"It should be a JSON object, not a {type(parsed).__name__}.")
    return dict(parsed)
