"""How a module is stored, and the lists that say which modules a rule covers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import lru_cache
from itertools import combinations
from typing import Literal

from core.errors import StartupError
from core.weights import Packing


@dataclass(frozen=True)
class Scheme:
    """How a quantization_config says that a module is stored."""

    packing: Packing
    per: Literal["tensor", "channel"] | None = None
    """For scales that span whole rows, which kind the config promises. None allows both."""


def covers(patterns: Sequence[str], module: str) -> bool:
    """Whether a name, a glob or a `re:` pattern in the list covers the module.

    A plain name covers what it spells out in whole components: the module, a parent, or a last name
    such as `lm_head`. A glob covers the modules that it matches, and their children.
    """
    return _matcher(tuple(patterns))(module)


@lru_cache(64)
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Lists have thousands of names and models as many matrices, so names go in a set."""
    names, expressions, globs = set(), [], []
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
    glob = re.compile("|".join(globs)) if globs else None

    def matches(module: str) -> bool:
        steps, tensor = module.split("."), f"{module}.weight"
        runs = (".".join(steps[i:j]) for i, j in combinations(range(len(steps) + 1), 2))
        return (
            tensor in names
            or not names.isdisjoint(runs)
            or any(expression.match(module) for expression in expressions)
            or bool(glob and (glob.match(module) or glob.match(tensor)))
        )

    return matches


@dataclass(frozen=True)
class Rules:
    """A quantization_config, whoever wrote it."""

    specific: Sequence[tuple[Sequence[str], Scheme | None]]
    """Patterns with their scheme, or None for full precision. The first that covers wins."""
    general: Scheme | None

    def scheme(self, names: Sequence[str]) -> Scheme | None:
        """The scheme of a module, given every name that the config may use for it."""
        for patterns, scheme in self.specific:
            if patterns and any(map(_matcher(tuple(patterns)), names)):
                return scheme
        return self.general

    def schemes(self) -> list[Scheme]:
        return [each for each in (self.general, *(s for _, s in self.specific)) if each]
