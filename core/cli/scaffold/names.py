"""The spellings of a new plugin's name, which must be free in every place where it is used."""

import keyword
import re
import sys
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Self

from core.errors import StartupError
from core.plugins import Registry
from core.plugins.environment import find_module

LONGEST = 30  # so that the templates' lines stay within their own limit
_RESERVED = {"auto", "build", "conftest", "dist", "reference", "tests"}
_ANOTHER = "Choose another with --name."


@dataclass(frozen=True)
class Names:
    """A new plugin's name as a distribution, a Python package and an architecture."""

    name: str
    """The name of the distribution, and of the format or platform."""
    package: str
    architecture: str

    @classmethod
    def of(cls, given: str) -> Self:
        if len(given) > LONGEST or not re.fullmatch(r"[a-zA-Z]([-_]?[a-zA-Z0-9])*", given):
            raise StartupError(
                f"{given!r} cannot name a plugin. A name begins with a letter, and has at most "
                f"{LONGEST} letters and digits, with - or _ between words. {_ANOTHER}"
            )
        words = re.split("[-_]", given)
        title = "".join(word[0].upper() + word[1:] for word in words)
        return cls("-".join(words).lower(), "_".join(words).lower(), f"{title}ForCausalLM")

    def check_free(self, kind: str, registry: Registry) -> None:
        if owner := self._python_owner() or self._core_owner(kind, registry):
            raise StartupError(f"The name {self.name} is taken: {owner}. {_ANOTHER}")

    def _python_owner(self) -> str | None:
        if keyword.iskeyword(self.package) or self.package in sys.stdlib_module_names:
            return "it is part of Python"
        module = find_module(self.package)
        if module and module.origin:  # and not just a folder, such as the one to be filled
            return f"a module of that name is at {module.origin}"
        if any(distributions(name=self.name)):
            return "an installed distribution has it"
        return None

    def _core_owner(self, kind: str, registry: Registry) -> str | None:
        if self.name in _RESERVED or self.name == "core" or self.name.startswith("core-llm"):
            return "it is reserved"
        if self.package in (plugin.name for plugin in registry.plugins):
            return "an installed plugin has it"
        if kind == "model" and self.architecture in registry.models:
            return f"{self.architecture} is already provided"
        if kind == "quant" and self.name in registry.quant_formats:
            return "an installed weight format has it"
        providers = {*registry.platforms, *(kernel.provider for kernel in registry.kernels)}
        if kind == "platform" and self.name in providers:
            return "an installed platform or kernel provider has it"
        return None
