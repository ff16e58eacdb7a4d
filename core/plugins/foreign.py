"""Other engines' flags. Plugins say what each means here, and this module applies that."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from core.errors import StartupError
from core.plugins.declarations import Declaration


@dataclass(frozen=True)
class ForeignFlag(Declaration):
    """A flag of another engine, for command lines, `--config` files and the keywords of `LLM`.

    A setting of the same name comes first, unless this record `amends` it.
    """

    name: str
    """As a keyword, such as `enable_chunked_prefill`."""
    translate: Callable[[Any], Mapping[str, Any]]
    """Given the value, as text or parsed, returns the settings that it stands for, which may be
    none. It refuses by raising `StartupError`, with a sentence that names the alternative."""
    _: KW_ONLY
    takes: Literal["nothing", "value", "values", "optional value"] = "value"
    """A flag that takes nothing is a switch, and also has a `--no-` form."""
    short: str | None = None
    note: str = ""
    """Logged when the flag is accepted, as why it changes nothing or what it became."""
    amends: bool = False
    """Whether it translates the values of Core's own setting of this name."""


@dataclass
class Translation:
    """A set of values in Core's own terms, with what there is to say about the foreign ones."""

    values: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


def translate(
    given: Mapping[str, Any],
    flags: Mapping[str, ForeignFlag],
    own: Collection[str],
    spell: Callable[[str], str],
) -> Translation:
    """Replace the foreign values. `own` has the names of the settings, and `spell` shows a name.

    What a flag stands for is dropped if it is not among `own`, as an access log is for `LLM`.
    """
    foreign = {name: value for name, value in given.items() if name in flags and name not in own}
    result = Translation({name: value for name, value in given.items() if name not in foreign})

    def apply(name: str, value: Any) -> Mapping[str, Any]:
        try:
            settings = flags[name].translate(value)
        except StartupError as refusal:
            result.refusals.append(f"{spell(name)}: {refusal}")
            result.values.pop(name, None)
            return {}
        if flags[name].note and settings != {name: value}:
            result.notes.append(f"{spell(name)}: {flags[name].note}")
        return {key: each for key, each in settings.items() if key in own}

    for name, value in foreign.items():
        for key, each in apply(name, value).items() if value is not None else ():
            result.values[key] = merged(result.values.get(key), each)
    # These come last, since several flags may have added to one object.
    for name, value in list(result.values.items()):
        if name in flags and flags[name].amends and value is not None:
            result.values |= apply(name, value)
    return result


def merged(old: Any, new: Any) -> Any:
    """`new`, except that an object is merged into an object, which may be written as JSON."""
    if isinstance(new, dict) and isinstance(old, str):
        try:
            old = json.loads(old)
        except ValueError:
            return old  # for the setting to refuse
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merged(old.get(key), each) for key, each in new.items()}
