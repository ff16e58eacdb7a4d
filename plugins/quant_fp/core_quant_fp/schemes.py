"""How a module is stored, and the lists that say which modules a rule covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from core.errors import StartupError
from core.weights import Packing, Part


@dataclass(frozen=True)
class Scheme:
    packing: Packing
    per: Literal["tensor", "channel"] | None = None
    """For scales that span whole rows, which kind the config promises. None allows both."""


def covers(patterns: Sequence[str], module: str) -> bool:
    """Whether a name, a glob or a `re:` pattern in the list covers the module.

    A plain name covers what it spells out in whole components: the module, a parent, or a last name
    such as `lm_head`.
    """
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                if re.match(pattern[3:], module):
                    return True
            except re.error as error:
                raise StartupError(f"quantization_config has {pattern!r}: {error}.") from None
        elif f".{pattern}." in f".{module}." or any(
            fnmatchcase(name, pattern) for name in (module, f"{module}.weight")
        ):
            return True
    return False


@dataclass(frozen=True)
class Rules:
    """A quantization_config, whoever wrote it."""

    specific: Sequence[tuple[Sequence[str], Scheme | None]]
    """Patterns with their scheme, or None for full precision. The first that covers wins."""
    general: Scheme | None

    def scheme(self, part: Part) -> Scheme | None:
        for patterns, scheme in self.specific:
            if covers(patterns, part.module):
                return scheme
        return self.general

    def schemes(self) -> list[Scheme]:
        return [each for each in (self.general, *(s for _, s in self.specific)) if each]
