"""The lists in a quantization_config that say which modules are stored in which way."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import translate
from typing import Generic, TypeVar

from core.errors import StartupError
from core.weights.checkpoint import Checkpoint
from core.weights.formats import Part

Scheme = TypeVar("Scheme")


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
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


class ModuleRules(Generic[Scheme]):
    """A map from a checkpoint's modules to a format's own description of how they are stored."""

    def __init__(
        self, specific: Sequence[tuple[Iterable[str], Scheme | None]], general: Scheme | None
    ) -> None:
        """`specific` pairs names, globs and `re:` patterns with their scheme, or with None for full
        precision. The first that covers a module wins. `general` is for the other linear layers."""
        self._specific = [(matcher(patterns), scheme) for patterns, scheme in specific]
        self._general = general

    def scheme(self, checkpoint: Checkpoint, part: Part) -> Scheme | None:
        """What the config says of a part. Its lists often omit routers and embeddings, which are
        therefore never covered, and the head, which must be named."""
        if part.role in ("router", "embedding"):
            return None
        modules = [part.module, part.tensor] if part.slab else [part.module]
        names = [alias for module in modules for alias in checkpoint.aliases(module)]
        for covers, scheme in self._specific:
            if any(map(covers, names)):
                return scheme
        return self._general if part.role == "linear" else None

    def schemes(self) -> list[Scheme]:
        """Every scheme in the config, the general one first."""
        return [each for each in (self._general, *(s for _, s in self._specific)) if each]
