"""How a module is stored, and the lists that say which modules a rule covers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import lru_cache
from typing import Literal

from core.errors import StartupError
from core.weights import Packing


@dataclass(frozen=True)
class Scheme:
    """How a quantization_config says that a module is stored."""

    packing: Packing
    per: Literal["tensor", "channel"] | None = None
    """For scales that span whole rows, which kind the config promises. None allows both."""


@lru_cache(64)
def matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """A test of whether a name, a glob or a `re:` pattern in the list covers a module.

    A plain name covers what it spells out in whole components: the module, a parent, or a last name
    such as `lm_head`. A glob covers the modules that it matches, and their children.
    """
    names, expressions, globs = set(), [], []  # a list may have thousands of plain names
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                expressions.append(re.compile(pattern[3:]))
            except re.error as error:
                raise StartupError(f"quantization_config has {pattern!r}: {error}.") from None
        elif set(pattern) & set("*?["):
            globs += [translate(pattern), translate(f"{pattern}.*")]
        else:
            names.add(pattern)
    depths = {name.count(".") + 1 for name in names}
    glob = re.compile("|".join(globs)) if globs else None

    def matches(module: str) -> bool:
        steps, tensor = module.split("."), f"{module}.weight"
        runs = (".".join(steps[i : i + n]) for n in depths for i in range(len(steps) - n + 1))
        return (
            tensor in names
            or not names.isdisjoint(runs)
            or any(expression.match(module) for expression in expressions)
            or bool(glob and (glob.match(module) or glob.match(tensor)))
        )

    return matches


@dataclass(frozen=True)
class Rules:
    """A quantization_config in a form that is the same for every tool's dialect."""

    specific: Sequence[tuple[Sequence[str], Scheme | None]]
    """Patterns with their scheme, or None for full precision. The first that covers wins."""
    general: Scheme | None

    def scheme(self, names: Sequence[str]) -> Scheme | None:
        """The scheme of a module, given every name that the config may use for it."""
        for patterns, scheme in self.specific:
            if patterns and any(map(matcher(tuple(patterns)), names)):
                return scheme
        return self.general

    def schemes(self) -> list[Scheme]:
        return [each for each in (self.general, *(s for _, s in self.specific)) if each]
