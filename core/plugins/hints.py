"""How a plugin tells users which wheel has a model, format or parser that is not installed."""

from dataclasses import dataclass
from typing import Literal

from core.plugins.declarations import Declaration


@dataclass(frozen=True)
class InstallHint(Declaration):
    """The wheel to recommend when no installed plugin provides a name.

    An architecture that has a hint is refused with it, instead of going to the fallback.
    """

    kind: Literal["model", "quant_format", "output_parser", "container"]
    pattern: str
    """A glob for architectures, format names, parser names or containers' suffixes."""
    wheel: str
    unsupported: str = ""
    """For a model that no wheel has, with an empty `wheel`: the sentences that refuse it. A plugin
    that provides the architecture still serves it."""

    @property
    def name(self) -> str:
        return f"{self.kind}={self.pattern}"
